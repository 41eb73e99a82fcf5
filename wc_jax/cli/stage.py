"""Wires a training stage together: data, starting weights, the loop, the run's folder and the bundle."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_pipeline import sampling
from data_pipeline.dataset import TrainingSet
from wc_jax.cli import sources
from wc_jax.errors import InputError
from wc_jax.models.conditioner import without_padding
from wc_jax.models.layers import Params
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import shardings, training_mesh
from wc_jax.spec import ModelSpec
from wc_jax.training import cost, distill, flow, inherit, loop, samples
from wc_jax.training.batches import own_rows
from wc_jax.training.config import DistillConfig, FlowConfig, StageConfig
from wc_jax.training.run import open_run
from wc_jax.weights import bundle
from wc_jax.weights.bundle import Bundle

_STARTS_FROM = {1: (1,), 2: (1, 2), 3: (2, 3), 4: (3, 4)}


def _load(config: StageConfig, role: str, stages: tuple[int, ...], data: TrainingSet) -> Bundle:
    name = getattr(config, role)
    if not name:
        raise InputError(f"config.{role}: no bundle is named; pass the `model` folder of a stage-{stages[0]} run")
    found = bundle.load(sources.model(name, stages[-1] if role == "init" and config.stage == 4 else stages[0]))
    inherit.require_stage(name, found, role, stages)
    if found.spec.generator.control_hidden:  # A bare backbone knows no game.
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
        digest.update(np.ascontiguousarray(leaf).view(np.uint8).data)
    return digest.hexdigest()


def train(config: StageConfig, workdir: Path, data: TrainingSet) -> None:
    """Everything is checked before anything is written."""
    latent_shape = data.autoencoder.config.latent_shape
    spec = ModelSpec(**vars(config.model), stage=config.stage, game=data.manifest.game, latent_shape=latent_shape)
    mesh = training_mesh(config.batch_size, config.fsdp, config.accumulate)
    batches = functools.partial(sampling.stage_batches, config, data, own_rows(mesh, config.batch_size))
    shard = functools.partial(shardings, mesh=mesh)

    parents: dict[str, Bundle] = {}
    if config.init or spec.distilled or not spec.generator.from_scratch or spec.generator.text_dim:
        parents["init"] = _load(config, "init", _STARTS_FROM[config.stage], data)
        inherit.require_sizes(config.init, parents["init"], spec)
    inherited, stored = (parents["init"].params, parents["init"].prompt) if parents else ({}, None)
    prompt = without_padding(stored)
    fill = functools.partial(inherit.fill, spec, config.seed)

    create: Callable[..., Any]
    arguments: tuple
    steps: Callable[..., Iterator]
    if isinstance(config, DistillConfig):
        teacher = parents["teacher"] = _load(config, "teacher", (2,), data)
        critic = parents["critic"] = _load(config, "critic", (2,), data) if config.critic else teacher
        create, arguments = (
            lambda s, c: distill.initial_state(config, fill(s), inherit.as_float32(c)),
            (inherited, critic.params),
        )
        steps = functools.partial(
            distill.train,
            config,
            distill.generator_roles(spec, teacher.spec, critic.spec, prompt),
            mesh,
            teacher=hosts.place(teacher.params, shard(teacher.params)),
            student_batches=batches(config.generator_updates),
            critic_batches=batches(config.steps, stream=1),
        )
    else:
        assert isinstance(config, FlowConfig)
        create, arguments = lambda params: loop.initial_state(config, fill(params)), (inherited,)
        loss = flow.objective(spec, config.loss, prompt)
        steps = functools.partial(loop.train, config, loss, mesh, batches=batches(config.steps))

    def sample(state: Any, path: Path) -> None:
        batch = sampling.sample_batch(config, data)
        latents = hosts.gather(samples.sample_windows(spec, state.exported, prompt, batch))
        if hosts.is_first():
            samples.write_comparison(path, data.autoencoder, spec.game.fps, batch.frames.latents, latents)

    inputs = data.hashes | {role: _digest(found) for role, found in parents.items()}
    with open_run(workdir, config, inputs) as run:

        def save(folder: Path, params: Params) -> None:
            bundle.save(
                folder, Bundle(spec, params, data.autoencoder, stored, run.provenance | {"frames": config.last_frames})
            )

        if not run.finished:
            run.keep_template(save)
            state = run.state(create, arguments, shard)
            name = f"Stage {config.stage}"
            flops = cost.step_flops(config, spec)
            state = run.follow(name, state, steps(state, start=run.start), flops, sample, config.sample_every)
            run.export(state.exported, save)
    print(f"Stage {config.stage} is finished: {workdir / 'model'}")
