"""The command line of the scripts in `experiments/`. A `ConfigDict` stops here."""

import difflib
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

from absl import flags
from flax.traverse_util import flatten_dict
from ml_collections import config_flags

from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.parallel import hosts
from wc_jax.paths import local_path
from wc_jax.training.config import DistillConfig, FlowConfig, HeadsRunConfig, StageConfig

_KINDS: dict[int | str, Any] = {4: DistillConfig, "state": HeadsRunConfig}
_OVERRIDE = "--config."
_USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"


def _read_flags(argv: list[str]) -> tuple[dict[str, Any], str | None, list[str]]:
    """The config, the folder, and the arguments that are left over."""
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values)
    try:
        rest = values(argv, known_only=True)[1:]
        return values.config.to_dict() if values.config else {}, values.workdir, rest
    except OSError:
        raise InputError(f"--config: names no config file; pass {_USAGE}") from None
    except (flags.Error, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1]  # An error inside the config file comes with its traceback.
        raise InputError(f"{cause.removeprefix('ValueError: ').rstrip('.')}; correct it") from None


def _settings(argv: list[str]) -> tuple[StageConfig | HeadsRunConfig, str | None]:
    overrides = [arg.split("=")[0].removeprefix(_OVERRIDE) for arg in argv if arg.startswith(_OVERRIDE)]
    known = flatten_dict(_read_flags([arg for arg in argv if not arg.startswith(_OVERRIDE)])[0], sep=".")
    for key in overrides:
        if known and key not in known:
            closest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"{_OVERRIDE}{key}: the config has no such key; did you mean {_OVERRIDE}{closest}?")
    settings, workdir, rest = _read_flags(argv)
    if rest or not settings:
        raise InputError(f"{rest[0] + ' is not expected' if rest else '--config is missing'}; pass {_USAGE}")
    return parse(settings, _KINDS.get(settings.get("stage", 0), FlowConfig), "config"), workdir


def read_config(arguments: list[str]) -> StageConfig | HeadsRunConfig:
    return _settings(["", *arguments])[0]


def parse_arguments(argv: list[str], stage: int | str) -> tuple[StageConfig | HeadsRunConfig, Path]:
    config, workdir = _settings(argv)
    if not workdir:
        raise InputError(f"--workdir is missing; pass {_USAGE}")
    if config.stage != stage:
        raise InputError(f"--config: is for stage {config.stage}, not {stage}; pass one for this script")
    return config, local_path(workdir)


def _unless_abandoned_write(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def prepare_process() -> None:
    """For training."""
    # Orbax logs a failed save once for each array, and abandons the other writes. It also raises the error, which
    # is reported.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    sys.unraisablehook = _unless_abandoned_write
    for name in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    flags.FLAGS.mark_as_parsed()  # Grain reads flags of its own.


def main(stage: int | str, description: str | None) -> None:
    if {"-h", "--help"} & set(sys.argv):
        print(f"{description}\nusage: python {sys.argv[0]} {_USAGE}")
        return
    with process.one_line_errors():
        config, workdir = parse_arguments(sys.argv, stage)
        from wc_jax.cli import training  # Slow to import, so a typing error does not wait for it.

        prepare_process()
        process.start_quickly()
        hosts.connect()
        training.run(config, workdir)
