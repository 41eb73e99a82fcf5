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
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict, FieldReference, config_flags

from wc_jax.errors import InputError
from wc_jax.models.presets import MODELS
from wc_jax.system.files import parse
from wc_jax.training.config import SYNTHETIC, DistillConfig, FlowConfig, OptimizerConfig, StageConfig, StateRunConfig
from wc_jax.training.inheritance import LEARNT
from wc_jax.weights import release

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"
_OVERRIDE = "--config."
_KINDS: dict[int | str, Any] = {4: DistillConfig, "state": StateRunConfig}


class _Unset(FieldReference):
    """A preset's value of a key of `model`, which notes whether a config file or the command line has replaced it."""

    assignments = 0  # The first is its own.

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.assignments += 1


def _model_of(preset: str) -> ConfigDict:
    values = flatten_dict(dataclasses.asdict(MODELS[preset]), sep=".")
    return ConfigDict(unflatten_dict(values | {key: _Unset(values[key]) for key in LEARNT}, sep="."))


def _is_unset(model: ConfigDict, key: str) -> bool:
    part, _, name = key.rpartition(".")
    return getattr(model[part].get_ref(name), "assignments", 0) == 1


def base_config(stage: int, preset: str, **settings: Any) -> ConfigDict:
    """Returns the full config of a stage: the defaults, overridden by the preset's model and by `settings`."""
    game = "counter-strike" if preset.startswith("paper") else "doom"
    defaults: dict[str, Any] = {"stage": stage, "model": MODELS[preset], "synthetic_game": game}
    config = ConfigDict(dataclasses.asdict(_KINDS.get(stage, FlowConfig)(**defaults | settings)))
    config.model = _model_of(preset)
    return config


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
    config.update(steps=steps, batch_size=4)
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
    config.model = _model_of(preset)
    config.optimizer.update(dataclasses.asdict(optimizer))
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


def _read_flags(argv: list[str]) -> tuple[ConfigDict, list[str]]:
    """Returns the config and the unused arguments. The flags are not global, so a process can read many configs."""
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    try:
        rest = values(argv, known_only=True)[1:]
        return values.config or ConfigDict(), rest
    except OSError:
        raise InputError(f"--config: names no config file; pass {USAGE}") from None
    except (flags.Error, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1]  # An error inside the config file comes with its traceback.
        raise InputError(f"{cause.removeprefix('ValueError: ').rstrip('.')}; correct it") from None


def typed_keys(arguments: Sequence[str]) -> list[str]:
    """Returns the keys that a command line overrides."""
    return [arg.split("=")[0].removeprefix(_OVERRIDE) for arg in arguments if arg.startswith(_OVERRIDE)]


def _require_known_keys(argv: list[str]) -> None:
    """Raises an error that suggests the nearest key, if any override names one that the config lacks."""
    known = flatten_dict(_read_flags([arg for arg in argv if not arg.startswith(_OVERRIDE)])[0].to_dict(), sep=".")
    for key in typed_keys(argv):
        if known and key not in known:
            closest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"{_OVERRIDE}{key}: the config has no such key; did you mean {_OVERRIDE}{closest}?")


def read_config(arguments: Sequence[str]) -> StageConfig | StateRunConfig:
    """Returns the config that `--config=FILE[:PRESET]` and any `--config.KEY=VALUE` describe."""
    argv = ["", *(arg for arg in arguments if not arg.startswith("--workdir="))]
    if "--config" in argv[:-1]:  # The file follows as an argument of its own.
        place = argv.index("--config")
        argv[place : place + 2] = [f"--config={argv[place + 1]}"]
    _require_known_keys(argv)
    config, rest = _read_flags(argv)
    if rest or not config:
        raise InputError(f"{rest[0] + ' is not expected' if rest else '--config is missing'}; pass {USAGE}")
    settings = config.to_dict()
    settings["recipe"] = Path(next(arg for arg in argv if arg.startswith("--config=")).removeprefix("--config=")).name
    if settings.get("data") == SYNTHETIC:  # Measuring a pod is not worth a download, unless one is asked for.
        for role in {"init", "teacher"} & settings.keys() - set(typed_keys(argv)):
            if settings[role].startswith("hf://"):
                settings[role] = ""
    if "inherits" in settings:
        settings["inherits"] = [key for key in LEARNT if _is_unset(config.model, key)]
    return parse(settings, _KINDS.get(settings.get("stage", 0), FlowConfig), "config")


def script(stage: int | str) -> dict[str, Callable]:
    """Returns the globals of a stage's script in `experiments/`, whose `train` holds the steps and the loop."""
    (path,) = EXPERIMENTS.glob("train_state_model.py" if stage == "state" else f"stage{stage}_*.py")
    if str(EXPERIMENTS) not in sys.path:  # As when Python runs the script, which imports the loop beside it.
        sys.path.append(str(EXPERIMENTS))
    return runpy.run_path(str(path))
