"""The `wc-jax` command."""

from wc_jax.cli import model_commands as running
from wc_jax.cli import process
from wc_jax.cli import training_commands as training

app = process.new_app("wc-jax", "WorldCast, a multiplayer video world model, in JAX.")
_GROUPS: dict[str, list] = {
    "Running a model": [running.demo, running.play, running.rollout, running.client, running.keys, running.evaluate],
    "Data": [training.record, training.fetch, training.check, training.prepare],
    "Weights and training": [training.convert, training.plan, training.ablate],
    "Speed": [running.bench],
}
for group, functions in _GROUPS.items():
    for function in functions:
        app.command(function, group=group)


def main(argv: list[str] | None = None) -> None:
    """Runs the command in `argv`, which by default is the process's own."""
    process.run(app, argv, without_jax=(training.record,))


if __name__ == "__main__":
    main()
