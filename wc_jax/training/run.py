"""A run's folder, and driving a loop in it: logging, saving, and stopping in good order."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from wc_jax.errors import InputError, Preempted
from wc_jax.files import claim
from wc_jax.models.layers import Params
from wc_jax.parallel import hosts
from wc_jax.training import checkpoints
from wc_jax.training.batches import Metrics
from wc_jax.training.config import RunConfig
from wc_jax.training.log import open_log
from wc_jax.weights import tensors

FORMAT = 1
_MAX_SKIPPED_IN_A_ROW, _PROFILED_STEPS = 10, 3

# Inputs are known by their content and not their paths, so a run can move but cannot go on with other data.
_MAY_CHANGE = (
    *("fsdp", "accumulate", "log_every", "checkpoint_every", "sample_every", "keep_steps", "profile_step"),
    *("data", "init", "teacher", "critic", "scoring"),
)


@contextlib.contextmanager
def _watch_for_sigterm() -> Iterator[Callable[[int], bool]]:
    """Yields a function that tells every host, at one and the same step, that any of them is to stop."""
    if jax.distributed.is_initialized():  # JAX has taken the signal.
        yield multihost_utils.reached_preemption_sync_point
        return
    received = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield lambda _: received.is_set()
    finally:
        signal.signal(signal.SIGTERM, before)


class Run:
    def __init__(self, folder: Path, config: RunConfig, inputs: dict[str, str], saver: ocp.CheckpointManager) -> None:
        self.folder, self.config, self._saver = folder, config, saver
        self.start, self.finished = hosts.agreed(saver.latest_step() or 0), hosts.agreed((folder / "model").exists())
        self.provenance = {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed, **inputs}

    def state(self, create: Callable[..., Any], arguments: tuple, shard: Callable[[Any], Any]) -> Any:
        """The last checkpoint, or else `create(*arguments)`, laid out as `shard` says for a tree of its shapes."""
        shapes = jax.eval_shape(create, *arguments)
        if not self.start:
            return jax.jit(create, out_shardings=shard(shapes))(*hosts.place(arguments, shard(arguments)))
        target = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shard(shapes))
        return self._saver.restore(self.start, args=ocp.args.StandardRestore(target))

    def _save(self, step: int, state: Any, wait: bool) -> None:
        try:
            self._saver.save(step, args=ocp.args.StandardSave(state), force=True)
            if wait:
                self._saver.wait_until_finished()
        except (OSError, ValueError) as error:  # Also that of the save before, which ran in the background.
            cause = str(error).split(" [")[0][:300]
            raise InputError(
                f"{self.folder}: a checkpoint could not be saved ({cause}); free space and run again"
            ) from None

    def follow(
        self,
        name: str,
        state: Any,
        steps: Iterator[tuple[Any, Metrics]],
        flops: float = 0.0,
        sample: Callable[[Any, Path], None] | None = None,
        sample_every: int = 0,
    ) -> Any:
        """Drives a loop to its end, and returns the last state. `flops` is the work of a step."""
        config, unread, skipped = self.config, [], 0
        with contextlib.ExitStack() as stack:
            must_stop, profile = stack.enter_context(_watch_for_sigterm()), stack.enter_context(contextlib.ExitStack())
            log = hosts.on_first(
                lambda: stack.enter_context(open_log(self.folder, name, self.start, config.steps, flops))
            )
            for done, (state, metrics) in enumerate(steps, self.start + 1):
                stopping = must_stop(done) and done < config.steps
                to_log, to_save, to_sample = (
                    bool(every) and (done % every == 0 or done == config.steps)
                    for every in (config.log_every, config.checkpoint_every, sample_every)
                )
                to_save |= stopping or done in config.keep_steps
                unread.append(metrics)
                while len(unread) > (not (to_log or to_save)):  # Else it stays one step ahead of the devices.
                    values = {key: float(value) for key, value in unread.pop(0).items()}
                    skipped = 0 if np.isfinite(list(values.values())).all() else skipped + 1
                    if skipped >= _MAX_SKIPPED_IN_A_ROW:
                        raise InputError(f"{self.folder}: diverged by step {done}; start a new run with lower rates")
                    if log:
                        log.add(values)
                if log and (to_log or to_save):
                    log.write(done)
                if sample and to_sample:
                    sample(state, self.folder / "samples" / f"step_{done:06d}.mp4")
                if to_save:
                    self._save(done, state, wait=stopping or done == config.steps)
                if stopping:
                    raise Preempted(f"{self.folder}: saved step {done}; run the same command to go on")
                if config.profile_step and done - config.profile_step in (0, _PROFILED_STEPS):
                    jax.block_until_ready(state)
                    profile.close()
                    if done == config.profile_step:
                        profile.enter_context(jax.profiler.trace(self.folder / "tensorboard"))
        return state

    def keep_template(self, save: Callable[[Path, Params], None]) -> None:
        """A bundle without weights, with which any checkpoint can become one."""
        if hosts.is_first() and not (self.folder / checkpoints.TEMPLATE).exists():
            save(self.folder / checkpoints.TEMPLATE, {})

    def export(self, params: Params, save: Callable[[Path, Params], None]) -> None:
        """Has the first host `save` the run's model, while the others hand it their shards."""
        whole = checkpoints.gathered(params)
        if hosts.is_first():
            save(self.folder / "model", whole)
        else:
            for tensor in tensors.in_file_order(tensors.flat(whole)).values():
                np.asarray(tensor)
        hosts.agreed(True)


@contextlib.contextmanager
def open_run(folder: Path, config: RunConfig, inputs: dict[str, str]) -> Iterator[Run]:
    """Starts or resumes the run in `folder`. `inputs` has a hash of the data and of each starting bundle."""
    job = {"format": FORMAT, **dataclasses.asdict(config), "inputs": inputs}
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(claim(folder, "config.json", job, _MAY_CHANGE)))
        if not (folder / "config.json").exists():
            raise InputError(f"{folder}: is not the folder that the first host sees; use one that all hosts share")
        yield Run(folder, config, inputs, stack.enter_context(checkpoints.manager(folder, config.keep_steps)))
