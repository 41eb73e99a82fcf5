"""Opens a run's devices and data, and hands a training script its job."""

import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from absl import flags

from wc_jax.data.clips import MemorySearch
from wc_jax.data.dataset import MANIFEST, TrainingSet
from wc_jax.errors import InputError
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.random_weights import random_params
from wc_jax.parallel import absent, hosts
from wc_jax.parallel.devices import USABLE_MEMORY
from wc_jax.parallel.pod import Pod
from wc_jax.parallel.topology import Topology
from wc_jax.training import inheritance, report, stage_job, stand_ins, state_job
from wc_jax.training.config import SYNTHETIC, DistillConfig, FlowConfig, StageConfig, StateRunConfig
from wc_jax.training.job import Job
from wc_jax.training.launch import Launch
from wc_jax.training.plan import Plan
from wc_jax.training.run import MODEL
from wc_jax.training.synthetic import SyntheticSet
from wc_jax.weights import bundle, hub, shipped

Config = StageConfig | StateRunConfig
Train = Callable[[Job], None]
"""The `train` function of a script in `experiments/`, which holds its update steps and its loop."""

Prepare = Callable[[str, Path], None]
"""A function that takes the name of some recordings and a folder, and makes a training set of them there."""


def _unless_abandoned_write(unraisable: Any) -> None:
    """Reports an unraisable exception, unless it comes from a write that Orbax abandoned."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


class _OncePerPlace(logging.Filter):
    """A filter that passes only the first message from each line of code, without its traceback."""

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


def _synthetic(config: Config, *, rehearsal: bool) -> TrainingSet:
    """Returns a training set of noise for the starting bundle's game and autoencoder, or for `synthetic_game`."""
    game, usual = stand_ins.GAMES[config.synthetic_game]
    if not rehearsal and isinstance(config, StageConfig) and config.init:
        init = stage_job.load_parent(config, "init")
        game = init.spec.game
        autoencoder = init.autoencoder
    else:
        shapes = usual.param_shapes()
        autoencoder = Autoencoder(usual, shapes if rehearsal else random_params(shapes))
    search = MemorySearch.of(config.model) if isinstance(config, StageConfig) else MemorySearch(recent=0, patch=1)
    if isinstance(config, FlowConfig):
        search = dataclasses.replace(search, recent=config.memory.recent)
    return SyntheticSet.of(game, autoencoder, search)


@contextlib.contextmanager
def _open_data(config: Config, prepare: Prepare) -> Iterator[TrainingSet]:
    name = config.data
    if name == SYNTHETIC:
        yield _synthetic(config, rehearsal=False)
    elif shipped.is_rounds(name) or hub.is_address(name):  # A few rounds, which are quick to prepare each time.
        with tempfile.TemporaryDirectory() as scratch:
            prepare(name, Path(scratch))
            yield TrainingSet.open(Path(scratch))
    else:
        yield TrainingSet.open(bundle.locate(name))


def _open_job(config: Config, launch: Launch, data: TrainingSet) -> contextlib.AbstractContextManager[Job]:
    if isinstance(config, StateRunConfig):
        return state_job.open_job(config, launch, data)
    return stage_job.open_job(config, launch, data)


def run(train: Train, config: Config, workdir: str, *, prepare: Prepare) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint."""
    if not config.data:  # Before a parent is downloaded.
        raise InputError(
            f"config.data: no training set is named; make one with `wc-jax prepare` and pass its folder, or {SYNTHETIC}"
        )
    if isinstance(config, StageConfig) and config.init:
        config, changed = inheritance.inherit(config, stage_job.load_parent(config, "init").spec)
        for key, value in changed.items():
            hosts.say(f"model.{key} is {value!r}, as in {config.init}.")
    pod = Pod.of_devices(jax.devices(), config.mesh_shape(jax.device_count()), deterministic=config.deterministic)
    with _open_data(config, prepare) as data, _open_job(config, Launch(pod, workdir), data) as job:
        if not job.run.finished:
            hosts.say(f"Training on {report.layout_line(pod.shape, jax.local_devices()[0].device_kind)}.")
            job.run.keep_template(job.save_bundle)
            train(job)
    hosts.say(f"{config.title} is finished: {workdir.rstrip('/')}/{MODEL}")


def rehearse(train: Train, config: Config, topology: Topology) -> None:
    """Builds every program of the run for `topology`, by running `train` on shapes, and prints what they cost."""
    trips = config.rollout_steps if isinstance(config, DistillConfig) else 1
    shape = config.mesh_shape(topology.count)
    pod = absent.AbsentPod(topology, shape, deterministic=config.deterministic, trips=trips)
    if (folder := Path(config.data).expanduser()).joinpath(MANIFEST).is_file():
        data = TrainingSet.open(folder)
    else:
        print(f"Rehearsing with the shapes of {config.synthetic_game}'s data.")
        data = _synthetic(config, rehearsal=True)
    with absent.without_cudnn(), _open_job(config, Launch(pod, None), data) as job:
        train(job)
    plan = Plan.of(config, job.spec, topology.count, pod.memory) if isinstance(config, StageConfig) else None
    print(*report.rehearsal_lines(pod, job.spec.param_shapes(), plan), sep="\n")
    report.require_compiled_fit(pod)
