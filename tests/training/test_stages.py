import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests import jobs
from tests.paper import load_config
from tests.small import random_params, small_spec, windows
from wc_jax.client.window import memory_block
from wc_jax.data.examples import MemoryWindow
from wc_jax.parallel.mesh import MeshShape
from wc_jax.training.objectives import flow, losses
from wc_jax.world.frames import take


def test_the_loop_learns_a_batch():
    spec = small_spec(2)
    config = dataclasses.replace(load_config(2, "tiny"), steps=80)
    batch = windows(5)
    batch = batch.replace(
        frames=batch.frames.replace(latents=np.broadcast_to(batch.frames.latents[:1, :1], (4, 5, 3, 4, 6)))
    )
    params = jax.jit(spec.init_params)(jax.random.key(0))
    run = jobs.minimise(config, flow.objective(spec, config.loss, None), params, lambda _: batch)
    loss = [metrics["loss"] for metrics in run.metrics]
    assert np.mean(loss[-10:]) < 0.4 * loss[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_memory_window_is_scored_on_its_target_and_reads_the_memory(stage):
    spec = small_spec(stage)
    config = load_config(3, "tiny")
    batch = windows(9)
    batch = batch.replace(frames=batch.frames.replace(players=batch.frames.players.without_path()))
    block = jax.vmap(memory_block)(take(batch.frames, np.s_[::-1, 1:5]), batch.info.slot[::-1])
    params = random_params(spec)

    def loss(latents, memory, params):
        window = batch.replace(frames=batch.frames.replace(latents=latents))
        sample = MemoryWindow(window, block.replace(latents=memory), np.zeros((4, 4, 3, 4), bool))
        return flow.window_loss(
            spec, config.loss, None, params, sample, flow.draw(spec, config.loss, jax.random.key(0), sample)
        )[0]

    gradients = functools.partial(jax.jit(jax.grad(loss, (0, 1))), batch.frames.latents, block.latents)
    assert np.abs(gradients(params)[1]).min((0, 2, 3, 4)).all()
    silent, _ = gradients(jax.tree.map(np.zeros_like, params))  # Now only the loss's targets have a gradient.
    assert np.abs(silent).any((0, 2, 3, 4)).tolist() == [False] * 5 + [True] * 4


def test_timestep_draws_are_uniform_and_cover_the_table_in_each_batch():
    draws = np.asarray(losses.draw_indices(jax.random.key(0), (8, 2000)))
    assert (np.sort(draws // 125, 0) == np.arange(8)[:, None]).all()
    assert draws.mean(1) == pytest.approx(499.5, abs=25)


def test_fresh_weights_are_float32_on_a_mesh_too(monkeypatch):
    monkeypatch.setattr("wc_jax.parallel.devices.cpu_has_bfloat16", lambda: True)
    spec = small_spec(2, generator={"dtype": "bfloat16"})
    with jax.sharding.use_abstract_mesh(MeshShape(1, 4, 1).abstract_mesh):
        assert {x.dtype.name for x in jax.tree.leaves(spec.param_shapes())} == {"float32"}
