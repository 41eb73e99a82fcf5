"""Logs a run to `metrics.jsonl`, TensorBoard, a progress bar and, if asked, Weights & Biases."""

import contextlib
import dataclasses
import importlib.util
import json
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorboardX import SummaryWriter
from tqdm import tqdm

from wc_jax.errors import InputError
from wc_jax.system.files import atomic_write, read_json, write_json
from wc_jax.training.config import RunConfig

_METRICS = "metrics.jsonl"

Sink = Callable[[int, dict[str, float]], None]
"""A function that records the values of a step."""


class Log:
    """A run's open log. Its file has one line for each step at which anything was logged."""

    def __init__(self, path: Path, rows: list[dict], progress: tqdm, sinks: list[Sink]) -> None:
        self.progress = progress
        self._path = path
        self._rows = rows
        self._sinks = sinks
        self._shown: dict[str, float] = {}

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds `values` to the line of `step`, and passes them on to the sinks and the progress bar."""
        if self._rows and self._rows[-1]["step"] == step:
            self._rows[-1] |= values
            _write_rows(self._path, self._rows)
        else:
            self._rows.append({"step": step, **values})
            with self._path.open("a") as file:
                file.write(json.dumps(self._rows[-1]) + "\n")
        for sink in self._sinks:
            sink(step, values)
        self._shown |= {key: value for key, value in values.items() if key.endswith(("loss", "frechet", "device"))}
        self.progress.set_postfix(self._shown)


def read_rows(folder: Path) -> list[dict]:
    """Returns the lines of a run's log, without one that an interruption has cut short."""
    path = folder / _METRICS
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _write_rows(path: Path, rows: list[dict]) -> None:
    with atomic_write(path) as draft:
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def _tensorboard(folder: Path, start: int) -> Iterator[Sink]:
    with SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1) as board:

        def add(step: int, values: dict[str, float]) -> None:
            for key, value in values.items():
                board.add_scalar(key, value, step)

        yield add


def require_sinks(config: RunConfig) -> None:
    """Refuses a run that asks for Weights & Biases where it is not installed."""
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise InputError('config.wandb: needs Weights & Biases; run `pip install ".[wandb]"` in the clone')


@contextlib.contextmanager
def _wandb(folder: Path, config: RunConfig) -> Iterator[Sink]:
    """Yields a sink that logs to Weights & Biases. A resumed run goes on under the same id."""
    import wandb

    if not (record := folder / "wandb.json").exists():
        write_json(record, {"id": secrets.token_hex(8)})
    entity, _, project = config.wandb.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            name=folder.name,
            id=read_json(record, dict)["id"],
            resume="allow",
            dir=folder,
            config=dataclasses.asdict(config),
        )
    except wandb.Error as error:
        raise InputError(f"config.wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from None
    with run:
        # A custom axis, because W&B's own refuses the steps that a run repeats after an interruption.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})


@contextlib.contextmanager
def open_log(folder: Path, config: RunConfig, name: str, start: int) -> Iterator[Log]:
    """Opens a run's log, and forgets what was logged after step `start`."""
    path = folder / _METRICS
    rows = [row for row in read_rows(folder) if row["step"] <= start]
    _write_rows(path, rows)
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(_tensorboard(folder, start))]
        if config.wandb:
            sinks.append(stack.enter_context(_wandb(folder, config)))
        progress = stack.enter_context(tqdm(desc=name, total=config.steps, initial=start, unit="step"))
        yield Log(path, rows, progress, sinks)
