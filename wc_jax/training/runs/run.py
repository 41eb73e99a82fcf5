"""A run and its folder, which give a training loop its steps, logging, checkpoints and an orderly stop."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from wc_jax.arrays import Params, tree_bytes
from wc_jax.errors import InputError, Preempted
from wc_jax.parallel import hosts, launchers
from wc_jax.parallel.devices import peak_flops
from wc_jax.parallel.pod import Pod
from wc_jax.system.files import Record, read_json, require_space
from wc_jax.system.paths import local_path
from wc_jax.training.config import RunConfig
from wc_jax.training.feeding.batches import Batches, BatchSource, Metrics
from wc_jax.training.runs import record
from wc_jax.training.runs.checkpoints import LATEST_KEPT, TEMPLATE, Checkpoints, finished_steps
from wc_jax.training.runs.health import Meter
from wc_jax.training.runs.log import Log, open_log, require_sinks
from wc_jax.weights import tensors

MODEL = "model"
_PROFILED_STEPS = 3
_SAVE_SECONDS = 900  # Between checkpoints, if `checkpoint_every` is 0.


@contextlib.contextmanager
def _watch_for_sigterm() -> Iterator[Callable[[int], bool]]:
    """Yields a function of the step that turns true on all hosts at the same step, once any has had a SIGTERM."""
    if jax.distributed.is_initialized():
        launchers.catch_sigterm()
        yield multihost_utils.reached_preemption_sync_point
        return
    received = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield lambda _: received.is_set()
    finally:
        signal.signal(signal.SIGTERM, before)


class Run:
    """A run that logs and saves nothing. `SavedRun` adds the folder, and `Rehearsal` leaves out most steps."""

    def __init__(self, config: RunConfig, pod: Pod) -> None:
        self.config = config
        self.pod = pod
        self.start = 0  # The number of steps that were done before.
        self.finished = False
        self.folder_to_write: Path | None = None  # Only the first host has one.
        self.inputs: dict[str, str] = {}  # A hash of the data and of each starting bundle.
        self.step_flops = 0.0  # The FLOPs of a step, or 0 if they are not known.
        self.model_bytes = 0  # The size of the model that it will export.
        self._streams: list[Batches] = []

    @property
    def provenance(self) -> Record:
        """What a bundle says about the run that made it."""
        config = self.config
        return {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed, **self.inputs}

    def training_batches(self, source: BatchSource, *, every: int = 1, new_shapes: Iterable[int] = (0,)) -> Batches:
        """Returns the run's batches, one per `every` steps. `new_shapes` lists the first batch of each shape."""
        self._streams.append(Batches(self.pod, source, self.config.batch_size, every=every, new_shapes=new_shapes))
        return self._streams[-1]

    def state(self, create: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Returns the sharded state to train from. At the start of a run that is `create(*arguments)`."""
        return self.pod.jit(create, layout=None)(*self.pod.place(arguments))

    def steps(self) -> Iterator[int]:
        """Yields the number of each step that is still to do, counting from 0."""
        yield from range(self.start, self.config.steps)

    def is_due(self, step: int, every: int) -> bool:
        """Returns whether something that is done `every` so many steps, and at the end, is due after `step` steps."""
        return bool(every) and (step % every == 0 or step == self.config.steps)

    def log(self, step: int, metrics: Metrics) -> None:
        """Takes the metrics of the update that completed `step` steps. It waits for them only when a line is due."""

    def log_validation(self, step: int, scores: Metrics) -> None:
        """Adds `scores` to the line of `step`."""

    def save_if_due(self, step: int, state: PyTree) -> None:
        """Saves a checkpoint if one is due after `step` steps. After a SIGTERM it saves one and raises `Preempted`."""

    def keep_template(self, save: Callable[[Path, Params], None]) -> None:
        """Writes a bundle without the trained weights, from which any checkpoint can later be made into a bundle."""
        if self.folder_to_write and not (self.folder_to_write / TEMPLATE).exists():
            save(self.folder_to_write / TEMPLATE, {})

    def export(self, params: Params, save: Callable[[Path, Params], None]) -> None:
        """Has the first host `save` the model, while the others hand it their shards, one tensor at a time."""
        wide = np.dtype(np.float32)
        whole = jax.tree.map(lambda x: tensors.Lazy(x.shape, wide, functools.partial(self.pod.gather, x)), params)
        if self.folder_to_write:
            save(self.folder_to_write / MODEL, whole)
        else:
            for tensor in tensors.in_file_order(tensors.flat(whole)).values():
                np.asarray(tensor)
        hosts.broadcast(True)


class Rehearsal(Run):
    """A run that takes only the steps whose batches have a new shape, and which therefore compile a program."""

    def steps(self) -> Iterator[int]:
        yield from sorted({step for stream in self._streams for step in stream.steps_with_new_shapes})


class SavedRun(Run):
    """A run in a folder, from which it goes on after an interruption."""

    def __init__(
        self, config: RunConfig, pod: Pod, folder: Path, checkpoints: Checkpoints, stack: contextlib.ExitStack
    ) -> None:
        super().__init__(config, pod)
        self.finished = hosts.broadcast((folder / MODEL).exists())
        self.folder_to_write = folder if hosts.is_first() else None
        self._folder = folder
        self._checkpoints = checkpoints
        self._stack = stack
        self._stopping = False
        self._saved_at = time.monotonic()
        self._save_is_overdue = False
        self._log: Log | None = None
        self._meter = Meter()
        self._unread: list[Metrics] = []
        self._last_line = self._clocks()

    @functools.cached_property
    def _must_stop(self) -> Callable[[int], bool]:
        """Until a step is done there is nothing to save, so SIGTERM ends the process as usual."""
        return self._stack.enter_context(_watch_for_sigterm())

    def _require_space(self, shapes: PyTree) -> None:
        """Raises an error unless the disk can hold the checkpoints that will exist at one time, and the model."""
        config = self.config
        saves = math.ceil(config.steps / (config.checkpoint_every or config.log_every))
        count = min(saves, LATEST_KEPT + 1) + len(config.keep_steps) - len(finished_steps(str(self._folder)))
        require_space({self._folder: max(count, 1) * tree_bytes(shapes) + self.model_bytes})

    def state(self, create: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        shapes = jax.eval_shape(create, *arguments)
        hosts.on_first(functools.partial(self._require_space, shapes))
        self.start, state = self._checkpoints.restore(shapes, self.pod.shardings(shapes))
        log = open_log(self._folder, self.config, self.config.title, self.start)
        self._log = hosts.on_first(lambda: self._stack.enter_context(log))
        return state if self.start else super().state(create, *arguments)

    def steps(self) -> Iterator[int]:
        first_profiled = self.config.profile_step
        with contextlib.ExitStack() as profile:
            for step in super().steps():
                if first_profiled and step == first_profiled:
                    profile.enter_context(jax.profiler.trace(self._folder / "tensorboard"))
                if step == first_profiled + _PROFILED_STEPS:
                    profile.close()
                if not (self._unread or self._meter.steps):  # This leaves saving and validation out of the timing.
                    self._last_line = self._clocks()
                yield step

    def _clocks(self) -> np.ndarray:
        """Returns the seconds so far that were not spent compiling, those spent waiting for data, and all cores'."""
        waited = sum(stream.waited for stream in self._streams)
        busy = time.process_time() * jax.process_count()  # Every host has as much to do as this one.
        return np.array([time.perf_counter() - self.pod.compile_seconds, waited, busy])

    def _save_is_due(self, step: int) -> bool:
        config = self.config
        is_planned = self.is_due(step, config.checkpoint_every) or step in (*config.keep_steps, config.steps)
        return is_planned or self._stopping or self._save_is_overdue

    def log(self, step: int, metrics: Metrics) -> None:
        config = self.config
        self._stopping = self._must_stop(step) and step < config.steps
        if not config.checkpoint_every and self.is_due(step, config.log_every):
            self._save_is_overdue = hosts.broadcast(time.monotonic() - self._saved_at > _SAVE_SECONDS)
        periods = config.log_every, config.validate_every, getattr(config, "sample_every", 0)
        line_is_due = self._save_is_due(step) or any(self.is_due(step, every) for every in periods)
        profile_turns = bool(config.profile_step) and step - config.profile_step in (0, _PROFILED_STEPS)
        self._unread.append(metrics)
        ahead = 0 if line_is_due or profile_turns else 1  # The host stays this many steps ahead of the devices.
        while len(self._unread) > ahead:
            self._meter.add({key: float(value) for key, value in self.pod.fetch(self._unread.pop(0)).items()})
            if self._log:
                self._log.progress.update()
        if key := self._meter.diverged():
            raise InputError(
                f"{self._folder}: {key} has stopped being finite by step {step}; check the data and the starting "
                "weights, or start a new run with lower rates"
            )
        if line_is_due:
            self._write_line(step)

    def _write_line(self, step: int) -> None:
        step_seconds, data_seconds, core_seconds = (self._clocks() - self._last_line) / self._meter.steps
        values = self._meter.take_means()
        values |= {"step_seconds": step_seconds, "data_seconds": data_seconds, "core_seconds": core_seconds}
        if self.step_flops:
            rate = self.step_flops / step_seconds / self.pod.mesh.size
            values["tflops_per_device"] = rate / 1e12
            if peak := peak_flops(jax.local_devices()[0].device_kind):
                values["utilisation"] = rate / peak
        if self._log:
            self._log.write(step, values)

    def log_validation(self, step: int, scores: Metrics) -> None:
        if self._log:
            self._log.write(step, {key: float(value) for key, value in scores.items() if np.isfinite(value)})

    def save_if_due(self, step: int, state: PyTree) -> None:
        if not self._save_is_due(step):
            return
        if not self.start and (key := self._meter.never_finite()):
            raise InputError(
                f"{self._folder}: {key} was never finite, so nothing was learnt; check the data and the "
                "starting weights"
            )
        began = time.monotonic()
        self._checkpoints.save(step, state, wait=self._stopping or step == self.config.steps)
        self._saved_at = time.monotonic()
        self._save_is_overdue = False
        if self._log:
            self._log.write(step, {"save_seconds": self._saved_at - began})
        if self._stopping:
            raise Preempted(f"{self._folder}: saved step {step}; run the same command to go on")

    def export(self, params: Params, save: Callable[[Path, Params], None]) -> None:
        super().export(params, save)
        if self._log:
            self._log.progress.close()


@contextlib.contextmanager
def open_run(
    workdir: str | None, config: RunConfig, pod: Pod, hash_inputs: Callable[[], dict[str, str]]
) -> Iterator[Run]:
    """Starts or resumes the run in `workdir`, or without one yields a rehearsal.

    Only the first host calls `hash_inputs`, which may read all weights.
    """
    if workdir is None:
        yield Rehearsal(config, pod)
        return
    folder = local_path(workdir)
    require_sinks(config)
    with contextlib.ExitStack() as stack:
        inputs = hosts.on_first(hash_inputs) or {}
        hosts.on_first(lambda: stack.enter_context(record.lock(folder, config, inputs)))
        if not hosts.on_all((folder / record.FILE).exists()):
            raise InputError(f"{folder}: is not the same folder on every host; use one that all hosts share")
        launchers.share_compilation_cache(str(folder / "compiled"))
        stack.callback(launchers.share_compilation_cache, None)
        kept = hosts.broadcast_list(read_json(folder / record.FILE, dict)["keep_steps"] if hosts.is_first() else [])
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(workdir, keep=kept)))
        run = SavedRun(config, pod, folder, checkpoints, stack)
        run.inputs = inputs
        yield run
