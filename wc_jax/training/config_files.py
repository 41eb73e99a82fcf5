"""Provides the defaults of the files in `experiments/configs/`, and reads such a file into a frozen dataclass.

No `ConfigDict` gets past this module into the rest of the library.
"""

import dataclasses
import difflib
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, config_flags

from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.presets import MODELS
from wc_jax.training.config import SYNTHETIC, DistillConfig, FlowConfig, OptimizerConfig, StageConfig, StateRunConfig
from wc_jax.training.inheritance import LEARNT
from wc_jax.weights import release

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"
_OVERRIDE = "--config."
_PRESET = "model_preset"  # The key under which a config remembers the defaults that it began with.
_KINDS: dict[int | str, Any] = {4: DistillConfig, "state": StateRunConfig}


def base_config(stage: int, preset: str, **settings: Any) -> ConfigDict:
    """Returns the full config of a stage: the defaults, overridden by the preset's model and by `settings`."""
    game = "counter-strike" if preset.startswith("paper") else "doom"
    defaults: dict[str, Any] = {"stage": stage, "model": MODELS[preset], "synthetic_game": game}
    return ConfigDict(dataclasses.asdict(_KINDS.get(stage, FlowConfig)(**defaults | settings)) | {_PRESET: preset})


def require(preset: str, *known: str) -> None:
    """Raises an error unless `preset` is one of those that are `known`."""
    if preset not in known:
        raise ValueError(f"--config: there is no preset {preset!r}, only {', '.join(known)}")


def load(beside: str | Path, name: str, preset: str) -> ConfigDict:
    """Returns the config in the file `name`.py, which is relative to the file `beside`."""
    return runpy.run_path(str(Path(beside).parent / f"{name}.py"))["get_config"](preset)


def published(stage: str) -> str:
    """Returns the address of the authors' weights of a `stage`, such as "2s"."""
    return f"hf://{release.REPO}/{release.GENERATORS[stage]}"


def with_lora(config: ConfigDict, *, steps: int) -> ConfigDict:
    """Turns a paper's config into one that trains adapters on one GPU, in place, and returns it."""
    config.lora.update(rank=32, also_trains=("state_injector",))
    config.update(steps=steps, batch_size=4, accumulate=4, checkpoint_every=100)
    config.optimizer.update(lr=1e-4, b1=0.9, warmup_steps=20, clip="global")
    config.optimizer.module_lrs.update(dict.fromkeys(config.optimizer.module_lrs, 0.0))
    config.ema.update(decay=0.99, start=50)
    return config


def in_miniature(config: ConfigDict, preset: str, *, steps: int, rate: float = 1.0) -> ConfigDict:
    """Turns a paper's config into that of a `mini` preset, in place, and returns it.

    The losses and the share of memory windows stay the paper's. The model, the windows' length and the optimizer
    change, and the optimizer's learning rates are multiplied by `rate`. `mini_gpu` takes ten times the `steps`.
    """
    model = MODELS[preset]
    is_large = preset == "mini_gpu"
    rate *= 0.3 if is_large else 1
    optimizer = OptimizerConfig(3e-3 * rate, muon_lr=1e-2 * rate, b1=0.9, b2=0.99, warmup_steps=100, decay_share=0.5)
    optimizer = dataclasses.replace(optimizer, muon_modules=("blocks", "ray_embedding"))  # The rays' MLP holds the map.
    config.update({_PRESET: preset, "model": dataclasses.asdict(model), "optimizer": dataclasses.asdict(optimizer)})
    # A window is far shorter than a round, so its frame 0 is often an earlier one, as it is for a client.
    config.update(frames=1 + model.sampling.recent + model.block, detach_first=0.5)
    config.update(steps=steps * (10 if is_large else 1), batch_size=32, keep_steps=())
    config.accumulate = 16 if is_large else 4  # For a card of 24 GB. A CPU is fastest on eight windows at a time.
    config.update(log_every=20, validate_every=500, val_batches=4, checkpoint_every=100, sample_every=2000)
    config.update(synthetic_game="deathmatch-320" if is_large else "deathmatch")
    config.update(init="", data="")
    if "memory" in config:
        config.memory.recent = model.sampling.recent
        config.ema.decay = 0.0  # The rates fall to zero, which leaves nothing to average.
    return config


def without_priors(config: ConfigDict) -> ConfigDict:
    """Gives a small preset the paper's generator, in place, and returns `config`.

    The player state field is then all that places the players. The DiT must carry the noise and learn the map itself,
    so it is larger, and its rays have Fourier features.
    """
    generator = config.model.generator
    if not generator.map_cells:
        return config
    generator.update(map_cells=0, recall_hidden=0, body_image=False, prior_skip=False, spread_hidden=0)
    generator.update(ray_features=64, ray_hidden=4 * generator.ray_hidden)
    generator.injector_hidden *= 4
    if generator.unroll:
        generator.update(dim=128, heads=4, ffn_dim=384, layers=4)
    return config


def _read_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the config and the unused arguments. The flags are not global, so a process can read many configs."""
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    try:
        rest = values(argv, known_only=True)[1:]
        return values.config.to_dict() if values.config else {}, rest
    except OSError:
        raise InputError(f"--config: names no config file; pass {USAGE}") from None
    except (flags.Error, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1]  # An error inside the config file comes with its traceback.
        raise InputError(f"{cause.removeprefix('ValueError: ').rstrip('.')}; correct it") from None


def _require_known_keys(argv: list[str]) -> None:
    """Raises an error that suggests the nearest key, if any override names one that the config lacks."""
    known = flatten_dict(_read_flags([arg for arg in argv if not arg.startswith(_OVERRIDE)])[0], sep=".")
    for key in (arg.split("=")[0].removeprefix(_OVERRIDE) for arg in argv if arg.startswith(_OVERRIDE)):
        if known and key not in known:
            closest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"{_OVERRIDE}{key}: the config has no such key; did you mean {_OVERRIDE}{closest}?")


def read_config(arguments: Sequence[str]) -> StageConfig | StateRunConfig:
    """Returns the config that `--config=FILE[:PRESET]` and any `--config.KEY=VALUE` describe."""
    argv = ["", *(arg for arg in arguments if not arg.startswith("--workdir="))]
    _require_known_keys(argv)
    settings, rest = _read_flags(argv)
    if rest or not settings:
        raise InputError(f"{rest[0] + ' is not expected' if rest else '--config is missing'}; pass {USAGE}")
    if settings.get("data") == SYNTHETIC:  # Measuring a pod is not worth a download, unless one is asked for.
        for role in {"init", "teacher"} & settings.keys():
            if settings[role].startswith("hf://") and not any(arg.startswith(_OVERRIDE + role) for arg in argv):
                settings[role] = ""
    if preset := MODELS.get(settings.pop(_PRESET, "")):
        typed = {arg.split("=")[0].removeprefix(f"{_OVERRIDE}model.") for arg in argv}
        usual, own = (flatten_dict(model, sep=".") for model in (dataclasses.asdict(preset), settings["model"]))
        settings["inherits"] = [key for key in LEARNT if key not in typed and own[key] == usual[key]]
    return parse(settings, _KINDS.get(settings.get("stage", 0), FlowConfig), "config")


def script(stage: int | str) -> dict[str, Callable]:
    """Returns the globals of a stage's script in `experiments/`, whose `train` holds the steps and the loop."""
    (path,) = EXPERIMENTS.glob("train_state_model.py" if stage == "state" else f"stage{stage}_*.py")
    if str(EXPERIMENTS) not in sys.path:  # As when Python runs the script, which imports the loop beside it.
        sys.path.append(str(EXPERIMENTS))
    return runpy.run_path(str(path))
