"""Wires a training stage together: data, starting weights, the loop, the run's folder and the bundle."""

import functools
import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_pipeline import dataset, layout, loader
from data_pipeline.clips import CLIP_FRAMES
from data_pipeline.dataset import TrainingSet
from data_pipeline.prepare import prepare
from data_pipeline.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.game import BLOCK
from wc_jax.parallel.mesh import shardings, training_mesh
from wc_jax.spec import ModelSpec
from wc_jax.training import distill, flow, inherit, samples
from wc_jax.training.batches import BatchSource
from wc_jax.training.config import DistillConfig, FlowConfig, RunConfig
from wc_jax.training.run import open_run
from wc_jax.weights import bundle
from wc_jax.weights.bundle import Bundle
from wc_jax.world.frames import Window

_STARTS_FROM = {1: (1,), 2: (1, 2), 3: (2, 3), 4: (3, 4)}
_SAMPLES = 4


def _open_data(name: str, scratch: Path) -> TrainingSet:
    if not name:
        raise InputError("config.data: no training set is named; make one with `wc-jax prepare` and pass its folder")
    root = bundle.locate(name)
    if root.is_relative_to(bundle.SHIPPED) and (root / layout.GAME).exists():  # Small enough to prepare each time.
        prepare(Recordings.open(root), scratch, bundle.load(bundle.DEFAULT).autoencoder)
        root = scratch
    return TrainingSet.open(root)


def _load(config: RunConfig, role: str, stages: tuple[int, ...], data: TrainingSet) -> Bundle:
    name = getattr(config, role)
    if not name:
        raise InputError(f"config.{role}: no bundle is named; pass the `model` folder of a stage-{stages[0]} run")
    found = bundle.load(name)
    inherit.require_stage(name, found, role, stages)
    found.require_game(f"config.{role}: {name}", data.manifest.game, config.data)
    if found.autoencoder.fingerprint != data.manifest.autoencoder_hash:
        raise InputError(
            f"config.{role}: {name} has another autoencoder than {config.data}; "
            f"prepare the data with `--autoencoder {name}`, or name a bundle that was trained on it"
        )
    return found


def _digest(found: Bundle) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(found.params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _batches(config: RunConfig, data: TrainingSet, count: int, stream: int = 0) -> BatchSource:
    """`count` batches: short windows first, then full ones."""
    clips, switch = data.clips(dataset.TRAIN), round(config.short_share * count)
    read = functools.partial(loader.batches, clips, 2 * config.seed + stream, config.batch_size)
    phases = (BLOCK + 1, 0.0, 0, switch), (config.frames, config.detach_first, switch, count)
    return lambda start: itertools.chain.from_iterable(
        read(frames, detach, max(start, first), stop)
        for frames, detach, first, stop in phases
        if max(start, first) < stop
    )


def _sample_batch(config: RunConfig, data: TrainingSet) -> Window:
    split = dataset.HELD_OUT if data.manifest.parts[dataset.HELD_OUT] else dataset.TRAIN
    return next(loader.batches(data.clips(split), 0, _SAMPLES, config.frames, 0.0, 0, 1))


def _train(config: RunConfig, workdir: Path, data: TrainingSet) -> None:
    if config.frames > CLIP_FRAMES:
        raise InputError(f"config.frames: a training set's clips have {CLIP_FRAMES} frames; choose no more than that")
    latent_shape = data.autoencoder.config.latent_shape
    spec = ModelSpec(**vars(config.model), stage=config.stage, game=data.manifest.game, latent_shape=latent_shape)
    mesh = training_mesh(config.batch_size, config.fsdp)
    shard = functools.partial(shardings, mesh=mesh)

    parents: dict[str, Bundle] = {}
    if config.init or spec.distilled or not spec.generator.from_scratch or spec.generator.text_dim:
        parents["init"] = _load(config, "init", _STARTS_FROM[config.stage], data)
        inherit.require_sizes(config.init, parents["init"], spec)
    inherited, prompt = (parents["init"].params, parents["init"].prompt) if parents else ({}, None)
    fill = functools.partial(inherit.fill, spec, config.seed)

    create: Callable[..., Any]
    arguments: tuple
    loop: Callable[..., Iterator]
    if isinstance(config, DistillConfig):
        teacher = parents["teacher"] = _load(config, "teacher", (2,), data)
        critic = parents["critic"] = _load(config, "critic", (2,), data) if config.critic else teacher
        create, arguments = lambda s, c: distill.initial_state(config, fill(s), c), (inherited, critic.params)
        loop = functools.partial(
            distill.train,
            config,
            distill.generator_roles(spec, teacher.spec, critic.spec, prompt),
            mesh,
            teacher=jax.device_put(teacher.params, shard(teacher.params)),
            student_batches=_batches(config, data, config.generator_updates),
            critic_batches=_batches(config, data, config.steps, stream=1),
        )
    else:
        assert isinstance(config, FlowConfig)
        create, arguments = lambda params: flow.initial_state(config, fill(params)), (inherited,)
        loop = functools.partial(
            flow.train, spec, config, mesh, prompt=prompt, batches=_batches(config, data, config.steps)
        )

    def sample(state: Any, path: Path) -> None:
        batch = _sample_batch(config, data)
        latents = jax.device_get(samples.sample_windows(spec, state.exported, prompt, batch))
        samples.write_comparison(path, data.autoencoder, spec.game.fps, batch.frames.latents, latents)

    inputs = {"recordings": data.manifest.recordings_hash, "autoencoder": data.manifest.autoencoder_hash}
    inputs |= {role: _digest(found) for role, found in parents.items()}
    with open_run(workdir, config, inputs) as run:
        if not (workdir / "model").exists():
            state = run.state(create, arguments, shard)
            state = run.follow(state, loop(state, start=run.start), sample)
            provenance = {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed, **inputs}
            bundle.save(workdir / "model", Bundle(spec, state.exported, data.autoencoder, prompt, provenance))
    print(f"Stage {config.stage} is finished: {workdir / 'model'}")


def run_stage(config: RunConfig, workdir: Path) -> None:
    """Trains into `workdir`, or goes on from its last checkpoint. Everything is checked before anything is written."""
    with tempfile.TemporaryDirectory() as scratch:
        _train(config, workdir, _open_data(config.data, Path(scratch)))
