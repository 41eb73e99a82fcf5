"""Opens a run's devices and data, and hands a training script its job."""

import contextlib
import dataclasses
import functools
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
from absl import flags

from wc_jax.data.clips import MemorySearch
from wc_jax.data.dataset import MANIFEST, TRAIN, TrainingSet
from wc_jax.errors import InputError
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.random_weights import random_params
from wc_jax.parallel import absent, hosts
from wc_jax.parallel.pod import Pod
from wc_jax.parallel.topology import Topology
from wc_jax.training import inheritance
from wc_jax.training.config import SYNTHETIC, DistillConfig, StageConfig, StateRunConfig
from wc_jax.training.feeding import stand_ins
from wc_jax.training.feeding.synthetic import SyntheticSet
from wc_jax.training.inheritance import Request
from wc_jax.training.jobs import stage_job, state_job
from wc_jax.training.jobs.job import Job
from wc_jax.training.jobs.parents import load_parent
from wc_jax.training.planning import report
from wc_jax.training.planning.plan import Plan
from wc_jax.training.runs.run import MODEL
from wc_jax.weights import bundle, hub, release, shipped
from wc_jax.weights.bundle import Bundle

Config = StageConfig | StateRunConfig
Train = Callable[[Job], None]
"""The `train` function of a script in `experiments/`, which holds its update steps and its loop."""

Prepare = Callable[..., None]
"""A function that takes the name of some recordings, a folder and any `autoencoder`, and makes a training set there."""


def _unless_abandoned_write(unraisable: "sys.UnraisableHookArgs") -> None:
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
    """Sets a process up for training."""
    # Orbax's warnings are shown, but it repeats that of a failed save for each array, and abandons the other writes.
    logging.getLogger("absl").addFilter(_OncePerPlace())
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    sys.unraisablehook = _unless_abandoned_write
    for name in ("asyncio", "concurrent.futures"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    flags.FLAGS.mark_as_parsed()  # Grain reads flags of its own.


def _synthetic(config: Config, init: Bundle | None, *, shapes_only: bool = False) -> TrainingSet:
    """Returns a training set of noise for the starting bundle's game and autoencoder, or for `synthetic_game`."""
    game, usual = stand_ins.GAMES[config.synthetic_game]
    if init:
        game = init.spec.game
        autoencoder = init.autoencoder
    else:
        shapes = usual.param_shapes()
        autoencoder = Autoencoder(usual, shapes if shapes_only else random_params(shapes))
    search = MemorySearch.of(config.model) if isinstance(config, StageConfig) else MemorySearch(recent=0, patch=1)
    if isinstance(config, StageConfig):
        search = dataclasses.replace(search, recent=config.memory.recent)
    return SyntheticSet.of(game, autoencoder, search)


@contextlib.contextmanager
def _open_data(config: Config, init: Bundle | None, prepare: Prepare) -> Iterator[TrainingSet]:
    name = config.data
    if name == SYNTHETIC:
        yield _synthetic(config, init)
    elif (model := shipped.model_of_rounds(name)) or hub.is_address(name):  # A few rounds are quick to prepare.
        autoencoder = (getattr(config, "init", "") or model) if model else None
        with tempfile.TemporaryDirectory() as scratch:
            prepare(name, Path(scratch), autoencoder=autoencoder)
            yield TrainingSet.open(Path(scratch))
    else:
        yield TrainingSet.open(bundle.locate(name))


def _without_downloads(request: Request) -> Config:
    """Returns the config without the parents on the Hub that its preset names, if it is only to measure a pod."""
    config = request.config
    roles = (role for role in ("init", "teacher") if config.data == SYNTHETIC and role not in request.typed)
    changes: dict = {role: "" for role in roles if hub.is_address(getattr(config, role, ""))}
    return dataclasses.replace(config, **changes)


def _inherited(config: Config, open_keys: Sequence[str], init: Bundle | None) -> Config:
    return inheritance.from_parent(config, open_keys, init.spec) if init and isinstance(config, StageConfig) else config


def _fitted(config: Config, open_keys: Sequence[str], init: Bundle | None, data: TrainingSet) -> Config:
    if isinstance(config, StateRunConfig):
        return config
    parent = init.spec if init else None
    return inheritance.from_data(config, open_keys, parent, data.manifest.game, data.split(TRAIN).index)


def _open_job(
    config: Config, pod: Pod, workdir: str | None, data: TrainingSet, init: Bundle | None
) -> contextlib.AbstractContextManager[Job]:
    if isinstance(config, StateRunConfig):
        return state_job.open_job(config, pod, workdir, data)
    return stage_job.open_job(config, pod, workdir, data, init)


def _require_fit(config: StageConfig, pod: Pod, stored: int) -> None:
    """Raises an error before a parent of `stored` bytes is downloaded, if it has the paper's size and would not fit."""
    if stored >= release.GENERATOR_BYTES:
        Plan.of(config, stand_ins.assumed_spec(config), pod.mesh.size, pod.memory).require_fit()


def _local_parent(config: Config) -> Bundle | None:
    is_local = isinstance(config, StageConfig) and bundle.is_bundle(config.init)
    return load_parent(config, "init") if is_local else None  # type: ignore[arg-type]


def settings(request: Request, *, prepare: Prepare) -> Config:
    """Returns the config that `run` would train with. A parent or data on the Hub are not fetched, and have no say."""
    config = _without_downloads(request)
    init = _local_parent(config)
    config = _inherited(config, request.open, init)
    if config.data in ("", SYNTHETIC) or hub.is_address(config.data):
        return config
    with _open_data(config, init, prepare) as data:
        return _fitted(config, request.open, init, data)


def run(train: Train, request: Request, workdir: str, *, prepare: Prepare) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint."""
    config = _without_downloads(request)
    if not config.data:  # Before a parent is downloaded.
        raise InputError(
            f"config.data: no training set is named; make one with `wc-jax prepare` and pass its folder, or {SYNTHETIC}"
        )
    pod = Pod.of_devices(jax.devices(), config.mesh_shape(jax.device_count()), deterministic=config.deterministic)
    init = None
    if isinstance(config, StageConfig) and config.init:
        init = load_parent(config, "init", before_download=functools.partial(_require_fit, config, pod))
    config = _inherited(config, request.open, init)
    with (
        _open_data(config, init, prepare) as data,
        _open_job(_fitted(config, request.open, init, data), pod, workdir, data, init) as job,
    ):
        if not job.run.finished:
            parts = f", in {job.config.accumulate} microbatches" if job.config.accumulate > 1 else ""
            hosts.say(f"Training on {report.layout_line(pod.shape, jax.local_devices()[0].device_kind)}{parts}.")
            job.run.keep_template(job.save_bundle)
            train(job)
    hosts.say(f"{config.title} is finished: {workdir.rstrip('/')}/{MODEL}")


def rehearse(train: Train, request: Request, topology: Topology) -> None:
    """Builds every program of the run for `topology`, by running `train` on shapes, and prints what they cost."""
    config = _without_downloads(request)
    init = _local_parent(config)
    config = _inherited(config, request.open, init)
    trips = config.rollout_steps if isinstance(config, DistillConfig) else 1
    shape = config.mesh_shape(topology.count)
    pod = absent.AbsentPod(topology, shape, deterministic=config.deterministic, trips=trips)
    if (folder := Path(config.data).expanduser()).joinpath(MANIFEST).is_file():
        data = TrainingSet.open(folder)
    else:
        print(f"Rehearsing with the shapes of {config.synthetic_game}'s data.")
        data = _synthetic(config, None, shapes_only=True)
    with absent.without_cudnn(), _open_job(_fitted(config, request.open, init, data), pod, None, data, init) as job:
        train(job)
    plan = Plan.of(job.config, job.spec, topology.count, pod.memory) if isinstance(config, StageConfig) else None
    print(*report.rehearsal_lines(pod, job.spec.param_shapes(), plan), sep="\n")
    report.require_compiled_fit(pod)
