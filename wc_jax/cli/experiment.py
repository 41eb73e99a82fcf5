"""The command line of the training scripts in `experiments/`."""

import argparse
import dataclasses
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from wc_jax.cli import process
from wc_jax.errors import InputError
from wc_jax.parallel import absent, launchers
from wc_jax.parallel.topology import Topology
from wc_jax.training.config_files import USAGE, read_config, typed_keys
from wc_jax.training.runs import record


def _presets(stage: int | str) -> str:
    """Describes the presets of the config files beside the running script."""
    lines = ["presets:"]
    pattern = "state_*.py" if stage == "state" else f"stage{stage}*.py"
    for path in sorted((Path(sys.argv[0]).parent / "configs").glob(pattern)):
        lines += [f"  {f'{path.name}:{name}':26}{text}" for name, text in runpy.run_path(str(path))["PRESETS"].items()]
    return "\n".join(lines)


def _parser(stage: int | str, description: str | None) -> argparse.ArgumentParser:
    parser = process.Parser(
        usage=f"python {sys.argv[0]} {USAGE}",
        description=description,
        epilog=_presets(stage) if {"-h", "--help"} & set(sys.argv) else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--workdir", metavar="DIR", help="the run's folder, which may be gs://BUCKET/PATH; running again goes on there")
    add("--print_config", action="store_true", help="print every key with its value, and stop")
    text = "build every program for absent devices, such as h100:64, v4:64 or v5e:256, and print what each would cost"
    add("--compile_for", metavar="KIND:COUNT", help=text)
    return parser


def main(train: Callable[[Any], None], *, stage: int | str, description: str | None) -> None:
    """Reads the command line, sets the run up, and calls `train` with its `Job`."""
    options, rest = _parser(stage, description).parse_known_args()
    with process.one_line_errors():
        config = read_config(rest)
        if config.stage != stage:
            raise InputError(f"--config: is for stage {config.stage}, not {stage}; pass one for this script")
        record.require_keep_steps(config, typed_keys(rest))
        if options.print_config:
            for key, value in flatten_dict(dataclasses.asdict(config), sep=".").items():
                print(f"{key} = {value!r}")
            return
        topology = None if options.compile_for is None else Topology.parse(options.compile_for)
        if not (topology or options.workdir):
            raise InputError(f"--workdir is missing; pass {USAGE}")
        from data_pipeline.prepare import prepare_named  # Slow to import, so a typing error does not wait for these.
        from wc_jax.training.jobs import start

        start.prepare_process()
        process.start_quickly()
        if topology:
            absent.leave_accelerators_alone()
            start.rehearse(train, config, topology)
        else:
            launchers.connect()
            config = record.resumed(config, options.workdir, typed_keys(rest))
            start.run(train, config, options.workdir, prepare=prepare_named)
