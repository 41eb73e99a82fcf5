"""Opens a run's devices and data, and hands a script its job."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from data_pipeline.dataset import MANIFEST, TrainingSet
from data_pipeline.memory import Search
from data_pipeline.synthetic import SyntheticSet
from wc_jax.bench.workload import random_params
from wc_jax.cli import heads, sources, stage
from wc_jax.cli.launch import Launch
from wc_jax.cli.prepare import prepare
from wc_jax.errors import InputError
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.parallel import absent, hosts
from wc_jax.parallel.pod import Pod
from wc_jax.parallel.topology import Topology
from wc_jax.training import report, stand_ins
from wc_jax.training.config import SYNTHETIC, DistillConfig, FlowConfig, HeadsRunConfig, StageConfig
from wc_jax.training.job import Job
from wc_jax.training.plan import Plan
from wc_jax.training.run import MODEL
from wc_jax.weights import bundle

Config = StageConfig | HeadsRunConfig
Train = Callable[[Job], None]
"""The function of a script in `experiments/` that has its steps and its loop."""


def _synthetic(config: Config, *, rehearsal: bool) -> TrainingSet:
    """Returns noise for the game and autoencoder of the starting bundle, or else of `config.synthetic_game`."""
    game, codec = stand_ins.GAMES[config.synthetic_game]
    if not rehearsal and isinstance(config, StageConfig) and config.init:
        init = stage.load_parent(config, "init")
        game, autoencoder = init.spec.game, init.autoencoder
    else:
        shapes = codec.param_shapes()
        autoencoder = Autoencoder(codec, shapes if rehearsal else random_params(shapes))
    search = Search.of(config.model) if isinstance(config, StageConfig) else Search(recent=0, patch=1)
    if isinstance(config, FlowConfig):
        search = Search(config.memory.recent, search.patch)
    return SyntheticSet.of(game, autoencoder, search)


@contextlib.contextmanager
def _open_data(config: Config) -> Iterator[TrainingSet]:
    name = config.data
    if not name:
        raise InputError(
            f"config.data: no training set is named; make one with `wc-jax prepare` and pass its folder, or {SYNTHETIC}"
        )
    if name == SYNTHETIC:
        yield _synthetic(config, rehearsal=False)
    elif name == bundle.ROUNDS or sources.on_hub(name):  # A few rounds, which are quick to prepare each time.
        with tempfile.TemporaryDirectory() as scratch:
            prepare(name, Path(scratch))
            yield TrainingSet.open(Path(scratch))
    else:
        yield TrainingSet.open(bundle.locate(name))


def _open_job(config: Config, launch: Launch, data: TrainingSet) -> contextlib.AbstractContextManager[Job]:
    if isinstance(config, HeadsRunConfig):
        return heads.open_job(config, launch, data)
    return stage.open_job(config, launch, data)


def run(train: Train, config: Config, workdir: str) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint."""
    pod = Pod.of_devices(jax.devices(), config.mesh_shape(jax.device_count()), deterministic=config.deterministic)
    with _open_data(config) as data, _open_job(config, Launch(pod, workdir), data) as job:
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
