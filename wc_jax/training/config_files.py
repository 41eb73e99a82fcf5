"""Provides the defaults of the files in `experiments/configs/`, and reads such a file into a frozen dataclass.

No `ConfigDict` gets past this module into the rest of the library.
"""

import contextlib
import dataclasses
import difflib
import runpy
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from absl import flags
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict, FieldReference, config_flags

from wc_jax.errors import InputError
from wc_jax.models.presets import MODELS
from wc_jax.system.files import parse
from wc_jax.training.config import DistillConfig, FlowConfig, StageConfig, StateRunConfig
from wc_jax.training.inheritance import LEARNT, Request
from wc_jax.weights import release

USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"
_OVERRIDE = "--config."
_MISTAKES = OSError, flags.Error, AttributeError, KeyError, SyntaxError, TypeError, ValueError
_KINDS: dict[int | str, Any] = {4: DistillConfig, "state": StateRunConfig}


class _Unset(FieldReference):
    """A preset's value of a key of `model`, which notes whether a config file or the command line has replaced it."""

    assignments = 0  # The first is its own.

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.assignments += 1


def model_of(preset: str) -> ConfigDict:
    """Returns a preset's `model`. A key that nobody then sets may still be decided by a parent or by the data."""
    values = flatten_dict(dataclasses.asdict(MODELS[preset]), sep=".")
    return ConfigDict(unflatten_dict(values | {key: _Unset(values[key]) for key in LEARNT}, sep="."))


def _is_unset(model: ConfigDict, key: str) -> bool:
    part, _, name = key.rpartition(".")
    return getattr(model[part].get_ref(name), "assignments", 0) == 1


def base_config(stage: int, preset: str, **settings: Any) -> ConfigDict:
    """Returns the full config of a stage: the defaults, overridden by the preset's model and by `settings`."""
    game = "counter-strike" if preset.startswith("paper") else "doom"
    defaults: dict = {"stage": stage, "model": MODELS[preset], "synthetic_game": game}
    config = ConfigDict(dataclasses.asdict(_KINDS.get(stage, FlowConfig)(**defaults | settings)))
    config.model = model_of(preset)
    return config


def require(preset: str, *known: str) -> None:
    """Raises an error unless `preset` is one of those that are `known`."""
    if preset not in known:
        raise ValueError(f"--config: there is no preset {preset!r}, only {', '.join(known)}")


def beside(file: str | Path, name: str) -> SimpleNamespace:
    """Returns all that `name`.py defines, which is relative to `file`."""
    return SimpleNamespace(**runpy.run_path(str(Path(file).parent / f"{name}.py")))


def load(file: str | Path, name: str, preset: str) -> ConfigDict:
    """Returns the config in `name`.py, which is relative to `file`."""
    return beside(file, name).get_config(preset)


def published(stage: str) -> str:
    """Returns the address of the authors' weights of a `stage`, such as "2s"."""
    return f"hf://{release.REPO}/{release.GENERATORS[stage]}"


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


def _parse_flags(argv: list[str]) -> tuple[ConfigDict, list[str]]:
    """Returns the config and the unused arguments. The flags are not global, so a process can read many configs."""
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    rest = values(argv, known_only=True)[1:]
    return values.config or ConfigDict(), rest


def _explained(error: Exception, argv: list[str], typed: Sequence[str]) -> InputError:
    """Returns one line for a command line that could not be parsed. For an unknown key it suggests the nearest."""
    if isinstance(error, OSError):
        return InputError(f"--config: names no config file; pass {USAGE}")
    with contextlib.suppress(*_MISTAKES):
        known = flatten_dict(_parse_flags([x for x in argv if not x.startswith(_OVERRIDE)])[0].to_dict(), sep=".")
        for key in (key for key in typed if known and key not in known):
            closest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            return InputError(f"{_OVERRIDE}{key}: the config has no such key; did you mean {_OVERRIDE}{closest}?")
    cause = str(error).strip().splitlines()[-1]  # An error inside the config file comes with its traceback.
    return InputError(f"{cause.removeprefix('ValueError: ').rstrip('.')}; correct it")


def read_request(arguments: Sequence[str]) -> Request:
    """Returns what `--config=FILE[:PRESET]` and any `--config.KEY=VALUE` ask for."""
    argv = ["", *(arg for arg in arguments if not arg.startswith("--workdir="))]
    if "--config" in argv[:-1]:  # The file follows as an argument of its own.
        place = argv.index("--config")
        argv[place : place + 2] = [f"--config={argv[place + 1]}"]
    typed = tuple(arg.split("=")[0].removeprefix(_OVERRIDE) for arg in argv if arg.startswith(_OVERRIDE))
    try:
        config, rest = _parse_flags(argv)
    except _MISTAKES as error:
        raise _explained(error, argv, typed) from None
    if rest or not config:
        raise InputError(f"{rest[0] + ' is not expected' if rest else '--config is missing'}; pass {USAGE}")
    recipe = Path(next(arg for arg in argv if arg.startswith("--config=")).removeprefix("--config=")).name
    parsed = parse(config.to_dict() | {"recipe": recipe}, _KINDS.get(config.get("stage"), FlowConfig), "config")
    is_stage = isinstance(parsed, StageConfig)
    return Request(parsed, typed, tuple(key for key in LEARNT if is_stage and _is_unset(config.model, key)))


def read_config(arguments: Sequence[str]) -> StageConfig | StateRunConfig:
    """Returns the config of `read_request`, before any parent or data have had their say."""
    return read_request(arguments).config
