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
    return ConfigDict(dataclasses.asdict(kind(**{"stage": stage, "model": MODELS[preset], **settings})))


def require(preset: str, *known: str) -> None:
    if preset not in known:
        raise ValueError(f"--config: there is no preset {preset!r}, only {', '.join(known)}")


def load(beside: str | Path, name: str, preset: str) -> ConfigDict:
    """The config in the file `name`.py, relative to the file `beside`."""
    return runpy.run_path(str(Path(beside).parent / f"{name}.py"))["get_config"](preset)
