"""The command line of the training scripts in `experiments/`."""

import contextlib
import dataclasses
import runpy
import sys
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter
from flax.traverse_util import flatten_dict

from wc_jax.cli import process
from wc_jax.cli.options import Unparsed
from wc_jax.errors import InputError
from wc_jax.parallel import absent, launchers
from wc_jax.parallel.topology import Topology
from wc_jax.system.paths import EXPERIMENTS, script_path
from wc_jax.training.config_files import USAGE, read_request
from wc_jax.training.runs import record


def _presets(stage: int | str) -> str:
    """Describes the presets of a stage's config files."""
    lines = ["Presets:"]
    pattern = "state_*.py" if stage == "state" else f"stage{stage}*.py"
    for path in sorted((EXPERIMENTS / "configs").glob(pattern)):
        lines += [f"  {f'{path.name}:{name}':26}{text}" for name, text in runpy.run_path(str(path))["PRESETS"].items()]
    return "\n".join(lines)


def script(stage: int | str) -> dict[str, Callable]:
    """Returns the globals of a stage's script, whose `train` holds the steps and the loop."""
    if str(EXPERIMENTS) not in sys.path:  # As when Python runs the script, which imports the loop beside it.
        sys.path.append(str(EXPERIMENTS))
    return runpy.run_path(str(script_path(stage)))


def main(train: Callable[..., None], *, stage: int | str, description: str | None) -> None:
    """Reads the command line, sets the run up, and calls `train` with its `Job`."""

    def launch(
        *config: Unparsed,
        workdir: str | None = None,
        print_config: Annotated[bool, Parameter(name="--print_config")] = False,
        compile_for: Annotated[str | None, Parameter(name="--compile_for")] = None,
    ) -> None:
        """Trains.

        Args:
            workdir: The run's folder, which may be gs://BUCKET/PATH. Running again goes on there.
            print_config: Print every key with the value that would run, and stop.
            compile_for: Build every program for absent devices, such as h100:64 or v5e:256, and print their costs.
        """
        request = read_request(config)
        if request.config.stage != stage:
            raise InputError(f"--config: is for stage {request.config.stage}, not {stage}; pass one for this script")
        record.require_keep_steps(request.config, request.typed)
        topology = None if compile_for is None else Topology.parse(compile_for)
        if not (topology or workdir or print_config):
            raise InputError(f"--workdir is missing; pass {USAGE}")
        from data_pipeline.prepare import prepare_named  # Slow to import, so a typing error does not wait for these.
        from wc_jax.training.jobs import start

        start.prepare_process()
        if print_config:
            with contextlib.redirect_stdout(sys.stderr):
                final = start.settings(record.resumed(request, workdir) if workdir else request, prepare=prepare_named)
            print(*(f"{k} = {x!r}" for k, x in flatten_dict(dataclasses.asdict(final), sep=".").items()), sep="\n")
        elif topology:
            absent.leave_accelerators_alone()
            start.rehearse(train, request, topology)
        elif workdir:
            launchers.connect()
            start.run(train, record.resumed(request, workdir), workdir, prepare=prepare_named)

    presets = _presets(stage) if {"-h", "--help"} & set(sys.argv) else ""
    process.run_script(launch, f"{description}\n\nIt takes {USAGE}\n\n{presets}")
