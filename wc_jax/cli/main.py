"""The `wc-jax` command."""

import sys
from collections.abc import Callable

import cyclopts

from wc_jax.cli import model_commands as running
from wc_jax.cli import process
from wc_jax.cli import training_commands as training

app = cyclopts.App(
    name="wc-jax",
    help="WorldCast, a multiplayer video world model, in JAX.",
    help_format="plaintext",
    version_flags=[],
    default_parameter=cyclopts.Parameter(negative=()),
)
_GROUPS: dict[str, list[Callable]] = {
    "Running a model": [running.demo, running.play, running.rollout, running.client, running.keys, running.evaluate],
    "Data": [training.record, training.fetch, training.check, training.prepare],
    "Weights and training": [training.convert, training.plan, training.ablate],
}
for group, functions in _GROUPS.items():
    for function in functions:
        app.command(function, group=group)
app.command(running.bench, group="Running a model", help_flags=[])  # It has a parser of its own.


def main(argv: list[str] | None = None) -> None:
    """Runs the command in `argv`, which by default is the process's own."""
    with process.one_line_errors():
        try:
            command, arguments, _ = app.parse_args(argv, print_error=False, exit_on_error=False)
        except cyclopts.CycloptsError as error:
            help_command = " ".join(["wc-jax", *(error.command_chain or ()), "--help"])
            print(f"error: {' '.join(str(error).split())} See `{help_command}`.", file=sys.stderr)
            sys.exit(2)
        if command.__module__.startswith("wc_jax") and command not in (training.record, running.bench):
            process.start_quickly()
        command(*arguments.args, **arguments.kwargs)


if __name__ == "__main__":
    main()
