"""A run's folder: checkpoints, `metrics.jsonl`, TensorBoard events and progress."""

import collections
import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboardX import SummaryWriter
from tqdm import tqdm

from wc_jax.errors import InputError
from wc_jax.files import claim, staged
from wc_jax.training.batches import Metrics
from wc_jax.training.config import RunConfig

FORMAT = 1
_KEPT_CHECKPOINTS = 2

# Inputs are known by their content and not their paths, so a run can move but cannot go on with other data.
_MAY_CHANGE = ("fsdp", "log_every", "checkpoint_every", "sample_every", "data", "init", "teacher", "critic")


class Run:
    def __init__(
        self, folder: Path, config: RunConfig, inputs: dict[str, str], checkpoints: ocp.CheckpointManager
    ) -> None:
        self.folder, self.config, self._checkpoints = folder, config, checkpoints
        self.start = checkpoints.latest_step() or 0
        self.provenance = {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed, **inputs}

    def state(self, create: Callable[..., Any], arguments: tuple, shard: Callable[[Any], Any]) -> Any:
        """The last checkpoint, or else `create(*arguments)`, laid out as `shard` says for a tree of its shapes."""
        shapes = jax.eval_shape(create, *arguments)
        if not self.start:
            return jax.jit(create, out_shardings=shard(shapes))(*jax.device_put(arguments, shard(arguments)))
        target = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shard(shapes))
        return self._checkpoints.restore(self.start, args=ocp.args.StandardRestore(target))

    def _forget_unsaved_steps(self, log: Path) -> None:
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        with staged(log) as draft:
            draft.write_text("".join(x for x in lines if x.endswith("\n") and json.loads(x)["step"] <= self.start))

    def follow(
        self,
        name: str,
        state: Any,
        steps: Iterator[tuple[Any, Metrics]],
        sample: Callable[[Any, Path], None] | None = None,
        sample_every: int = 0,
    ) -> Any:
        """Drives a loop to its end, logging, saving and sampling on the way. Returns the last state."""
        config, log = self.config, self.folder / "metrics.jsonl"
        self._forget_unsaved_steps(log)
        pending: dict[str, list[jax.Array]] = collections.defaultdict(list)
        with (
            SummaryWriter(str(self.folder / "tensorboard"), purge_step=self.start + 1) as board,
            tqdm(desc=name, total=config.steps, initial=self.start, unit="step") as progress,
        ):
            logged, clock, previous = self.start, time.perf_counter(), None
            for done, (state, metrics) in enumerate(steps, self.start + 1):
                jax.block_until_ready(previous)  # Stays one step ahead of the devices, so the progress is true.
                previous = metrics
                progress.update()
                for key, value in metrics.items():
                    pending[key].append(value)
                to_log, to_save, to_sample = (
                    every and (done % every == 0 or done == config.steps)
                    for every in (config.log_every, config.checkpoint_every, sample_every)
                )
                if not (to_log or to_save or to_sample):
                    continue
                means = {key: float(np.mean(values)) for key, values in jax.device_get(dict(pending)).items()}
                if not np.isfinite(list(means.values())).all():
                    raise InputError(f"{self.folder}: diverged by step {done}; start a new run with lower rates")
                progress.set_postfix({key: value for key, value in means.items() if key.endswith("loss")})
                means["step_seconds"] = (time.perf_counter() - clock) / (done - logged)
                with log.open("a") as file:
                    file.write(json.dumps({"step": done, **means}) + "\n")
                for key, mean in means.items():
                    board.add_scalar(key, mean, done)
                if to_save:
                    self._checkpoints.save(done, args=ocp.args.StandardSave(state))
                if sample and to_sample:
                    sample(state, self.folder / "samples" / f"step_{done:06d}.mp4")
                pending.clear()
                logged, clock = done, time.perf_counter()
        return state


@contextlib.contextmanager
def open_run(folder: Path, config: RunConfig, inputs: dict[str, str]) -> Iterator[Run]:
    """Starts or resumes the run in `folder`. `inputs` has a hash of the data and of each starting bundle."""
    job = {"format": FORMAT, **dataclasses.asdict(config), "inputs": inputs}
    with claim(folder, "config.json", job, _MAY_CHANGE):
        options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT_CHECKPOINTS, cleanup_tmp_directories=True)
        with ocp.CheckpointManager((folder / "checkpoints").resolve(), options=options) as checkpoints:
            yield Run(folder, config, inputs, checkpoints)
