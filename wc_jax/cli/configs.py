"""What the files in `experiments/configs/` start from."""

import dataclasses
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from wc_jax.presets import MODELS
from wc_jax.training.config import DistillConfig, FlowConfig


def base_config(stage: int, preset: str, **settings: Any) -> ConfigDict:
    """Every key of a run, with `settings` and the preset's model over the defaults."""
    kind = DistillConfig if stage == 4 else FlowConfig
    game = "counter-strike" if preset.startswith("paper") else "doom"
    defaults: dict[str, Any] = {"stage": stage, "model": MODELS[preset], "synthetic_game": game}
    return ConfigDict(dataclasses.asdict(kind(**defaults | settings)))


def require(preset: str, *known: str) -> None:
    if preset not in known:
        raise ValueError(f"--config: there is no preset {preset!r}, only {', '.join(known)}")


def load(beside: str | Path, name: str, preset: str) -> ConfigDict:
    """The config in the file `name`.py, relative to the file `beside`."""
    return runpy.run_path(str(Path(beside).parent / f"{name}.py"))["get_config"](preset)


def plain(config: ConfigDict) -> ConfigDict:
    """Without what the small presets add for a sharper picture, so that the paper's field alone places players."""
    config.model.generator.update(ray_details=False, ray_plan=0, body_hidden=0)
    if config.model.generator.from_scratch:
        config.strips, config.optimizer.module_lrs.ray_embedding = 1, 0.0
    return config
