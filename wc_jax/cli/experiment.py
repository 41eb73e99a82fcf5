"""The command line of the scripts in `experiments/`. A `ConfigDict` stops here."""

import argparse
import dataclasses
import difflib
import logging
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags
from flax.traverse_util import flatten_dict
from ml_collections import config_flags

from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.files import parse
from wc_jax.parallel import absent, hosts
from wc_jax.parallel.devices import USABLE_MEMORY
from wc_jax.parallel.topology import Topology
from wc_jax.training.config import DistillConfig, FlowConfig, HeadsRunConfig, StageConfig

_KINDS: dict[int | str, Any] = {4: DistillConfig, "state": HeadsRunConfig}
_OVERRIDE = "--config."
_USAGE = "--config=experiments/configs/FILE.py[:PRESET] --workdir=DIR [--config.KEY=VALUE ...]"


def _read_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the config, and the arguments that are left over."""
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", None, "The config file and preset.", flag_values=values, sys_argv=argv)
    try:
        rest = values(argv, known_only=True)[1:]
        return values.config.to_dict() if values.config else {}, rest
    except OSError:
        raise InputError(f"--config: names no config file; pass {_USAGE}") from None
    except (flags.Error, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1]  # An error inside the config file comes with its traceback.
        raise InputError(f"{cause.removeprefix('ValueError: ').rstrip('.')}; correct it") from None


def read_config(arguments: list[str]) -> StageConfig | HeadsRunConfig:
    """Returns the config that `--config=FILE[:PRESET]` and any `--config.KEY=VALUE` describe."""
    argv = ["", *(arg for arg in arguments if not arg.startswith("--workdir="))]
    overrides = [arg.split("=")[0].removeprefix(_OVERRIDE) for arg in argv if arg.startswith(_OVERRIDE)]
    known = flatten_dict(_read_flags([arg for arg in argv if not arg.startswith(_OVERRIDE)])[0], sep=".")
    for key in overrides:
        if known and key not in known:
            closest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
            raise InputError(f"{_OVERRIDE}{key}: the config has no such key; did you mean {_OVERRIDE}{closest}?")
    settings, rest = _read_flags(argv)
    if rest or not settings:
        raise InputError(f"{rest[0] + ' is not expected' if rest else '--config is missing'}; pass {_USAGE}")
    return parse(settings, _KINDS.get(settings.get("stage", 0), FlowConfig), "config")


def _unless_abandoned_write(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


class _OncePerPlace(logging.Filter):
    """Passes the first message from each line of code, without its traceback."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[tuple[str, int]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = (record.pathname, record.lineno) not in self._seen
        self._seen.add((record.pathname, record.lineno))
        record.exc_info = None
        return is_new


def prepare_process() -> None:
    """Sets a process up for training. Call it before JAX opens a device."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # The same setting under its other name.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))
    # Orbax's warnings are shown, but it repeats that of a failed save for each array, and abandons the other writes.
    logging.getLogger("absl").addFilter(_OncePerPlace())
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    sys.unraisablehook = _unless_abandoned_write
    for name in ("asyncio", "concurrent.futures"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    flags.FLAGS.mark_as_parsed()  # Grain reads flags of its own.


def _presets(stage: int | str) -> str:
    """Describes the presets of the config files beside the running script."""
    lines = []
    for path in sorted(
        (Path(sys.argv[0]).parent / "configs").glob("state_*.py" if stage == "state" else f"stage{stage}*.py")
    ):
        lines += [f"  {f'{path.name}:{name}':26}{text}" for name, text in runpy.run_path(str(path))["PRESETS"].items()]
    return "\n".join(["presets:", *lines])


def _parser(stage: int | str, description: str | None) -> argparse.ArgumentParser:
    parser = process.Parser(
        usage=f"python {sys.argv[0]} {_USAGE}",
        description=description,
        epilog=_presets(stage) if {"-h", "--help"} & set(sys.argv) else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--workdir", metavar="DIR", help="the run's folder, which may be gs://BUCKET/PATH; running again goes on there")
    add("--print_config", action="store_true", help="print every key with its value, and stop")
    add(
        "--compile_for",
        metavar="KIND:COUNT",
        help="build every program of the run for devices that are not there, such as h100:64, v4:64 or v5e:256, and "
        "print what each would cost; it needs no data, weights or folder",
    )
    return parser


def main(train: Callable[[Any], None], *, stage: int | str, description: str | None) -> None:
    """Reads the command line, sets the run up, and calls `train` with its `Job`."""
    options, rest = _parser(stage, description).parse_known_args()
    with process.one_line_errors():
        config = read_config(rest)
        if config.stage != stage:
            raise InputError(f"--config: is for stage {config.stage}, not {stage}; pass one for this script")
        if options.print_config:
            settings = flatten_dict(dataclasses.asdict(config), sep=".")
            print("\n".join(f"{key} = {value!r}" for key, value in settings.items()))
            return
        topology = None if options.compile_for is None else Topology.parse(options.compile_for)
        if not (topology or options.workdir):
            raise InputError(f"--workdir is missing; pass {_USAGE}")
        from wc_jax.cli import training  # Slow to import, so a typing error does not wait for it.

        prepare_process()
        process.start_quickly()
        if topology:
            absent.leave_accelerators_alone()
            training.rehearse(train, config, topology)
        else:
            hosts.connect()
            training.run(train, config, options.workdir)
