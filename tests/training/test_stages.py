import dataclasses
import functools
import itertools
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from tests.small import assert_close, random_params, small_spec, windows
from wc_jax.client.window import remembered
from wc_jax.files import parse
from wc_jax.game import COUNTER_STRIKE
from wc_jax.parallel import mesh as meshes
from wc_jax.spec import ModelSpec
from wc_jax.training import distill, flow, loop, losses
from wc_jax.training.batches import MemoryWindow
from wc_jax.training.config import DistillConfig, FlowConfig
from wc_jax.world.frames import Controls, Frames, Seat, Window, take
from wc_jax.world.table import PlayerTable, with_history

CONFIGS = Path(__file__).parents[2] / "experiments" / "configs"


def load_config(stage, preset):
    settings = runpy.run_path(str(CONFIGS / f"stage{stage}.py"))["get_config"](preset).to_dict()
    return parse(settings, DistillConfig if stage == 4 else FlowConfig, "config")


@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_loss_and_gradients_equal_one_devices(stage, monkeypatch):
    monkeypatch.setattr(meshes, "_MIN_SHARDED_SIZE", 1)
    spec, config = small_spec(stage), load_config(stage, "tiny")
    step = jax.jit(jax.value_and_grad(functools.partial(flow.window_loss, spec, config.loss, None), has_aux=True))
    params, batch, mesh = random_params(spec), windows(9), meshes.training_mesh(4, fsdp=2)
    want = step(params, batch, jax.random.key(0))
    with jax.set_mesh(mesh):
        params = jax.device_put(params, meshes.shardings(params, mesh))
        got = step(params, jax.device_put(batch, NamedSharding(mesh, meshes.BATCH)), jax.random.key(0))
    assert not params["blocks"]["ffn"]["out"]["kernel"].is_fully_replicated
    assert np.abs(want[1]["state_injector"]["weapon_embedding"]).max() > 0
    assert_close(got, want)


def test_the_loop_learns_a_batch():
    spec, config = small_spec(2), dataclasses.replace(load_config(2, "tiny"), steps=80)
    batch = windows(5)
    batch = batch.replace(
        frames=batch.frames.replace(latents=np.broadcast_to(batch.frames.latents[:1, :1], (4, 5, 3, 4, 6)))
    )
    mesh = Mesh(np.array(jax.devices()[:1]).reshape(1, 1), (meshes.DATA, meshes.FSDP))
    state = jax.jit(lambda: loop.initial_state(config, spec.init_params(jax.random.key(0))))()
    state = jax.device_put(state, meshes.shardings(state, mesh))
    loss_of = functools.partial(flow.window_loss, spec, config.loss, None)
    loss = [float(m["loss"]) for _, m in loop.train(config, loss_of, mesh, state, lambda _: itertools.repeat(batch))]
    assert np.mean(loss[-10:]) < 0.4 * loss[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_memory_window_is_scored_on_its_target_and_reads_the_memory(stage):
    spec, config, batch = small_spec(stage), load_config(3, "tiny"), windows(9)
    batch = batch.replace(frames=batch.frames.replace(players=batch.frames.players.replace(path=None)))
    block = jax.vmap(remembered)(take(batch.frames, np.s_[::-1, 1:5]), batch.seat.slot[::-1])
    params = random_params(spec)

    def loss(latents, memory, params):
        window = batch.replace(frames=batch.frames.replace(latents=latents))
        sample = MemoryWindow(window, block.replace(latents=memory), np.zeros((4, 4, 3, 4), bool))
        return flow.window_loss(spec, config.loss, None, params, sample, jax.random.key(0))[0]

    gradients = functools.partial(jax.jit(jax.grad(loss, (0, 1))), batch.frames.latents, block.latents)
    assert np.abs(gradients(params)[1]).min((0, 2, 3, 4)).all()
    silent, _ = gradients(jax.tree.map(np.zeros_like, params))  # Now only the loss's targets have a gradient.
    assert np.abs(silent).any((0, 2, 3, 4)).tolist() == [False] * 5 + [True] * 4


def test_timestep_draws_are_uniform_and_cover_the_table_in_each_batch():
    draws = np.asarray(losses.draw_indices(jax.random.key(0), (8, 2000)))
    assert (np.sort(draws // 125, 0) == np.arange(8)[:, None]).all()
    assert draws.mean(1) == pytest.approx(499.5, abs=25)


def paper_batch(size, frames):
    def array(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct((size, frames, *shape), dtype)

    controls = Controls(array(4, 11), array(4, 2), array(4, dtype=np.int32), array(5, dtype=np.int32), array(2))
    players = PlayerTable(array(10, 6), array(10, 16, 14), array(10, dtype=np.int32))
    seat = Seat(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in ((size,), (size, 10), (size,))))
    return Window(seat, Frames(array(24, 42, 48), controls, array(4, 4), players, array(10, dtype=bool)))


def with_memory(batch):
    def one(window):
        frames = window.frames.replace(players=with_history(COUNTER_STRIKE, window.frames.players))
        block = remembered(take(frames, slice(1, 5)), 1)
        return MemoryWindow(window.replace(frames=frames), block, jax.numpy.ones((4, 12, 21), bool))

    return jax.vmap(one)(batch)


def paper_spec(config):
    return ModelSpec(**vars(config.model), stage=config.stage, game=COUNTER_STRIKE, latent_shape=(24, 42, 48))


@pytest.mark.parametrize(
    ("stage", "preset"),
    [
        (1, "paper"),
        (1, "paper_long"),
        (2, "paper"),
        ("2s", "paper"),
        (3, "paper"),
        (3, "paper_noscene"),
        (4, "paper"),
        (4, "paper_noscene"),
    ],
)
def test_every_paper_step_traces_at_full_size_and_its_state_is_sharded(stage, preset):
    config = load_config(stage, preset)
    spec, batch = paper_spec(config), paper_batch(config.batch_size, config.frames)
    prompt = np.zeros((1, 512, 4096), np.float32)
    if stage == 4:
        teacher = paper_spec(load_config(2, "paper"))
        state = jax.eval_shape(
            functools.partial(distill.initial_state, config), spec.param_shapes(), teacher.param_shapes()
        )
        update_student, update_critic = distill.updates(config, distill.generator_roles(spec, teacher, teacher, prompt))
        student, _ = jax.eval_shape(update_student, state.student, state.critic.params, state.critic.params, batch, 0)
        critic, _ = jax.eval_shape(update_critic, state.critic, state.student.params, batch, 0)
        after = distill.DistillState(student, critic)
    else:
        state = jax.eval_shape(functools.partial(loop.initial_state, config), spec.param_shapes())
        loss_of = functools.partial(flow.window_loss, spec, config.loss, prompt)
        after, _ = jax.eval_shape(functools.partial(loop.train_step, config, loss_of), state, batch, 0)
        if config.memory.share:
            remembering = jax.eval_shape(with_memory, paper_batch(config.batch_size, config.memory.recent + 5))
            after, _ = jax.eval_shape(functools.partial(loop.train_step, config, loss_of), state, remembering, 0)
    assert after == state

    mesh = jax.sharding.AbstractMesh((1, 64), (meshes.DATA, meshes.FSDP))
    held = jax.tree.map(lambda x, s: np.prod(s.shard_shape(x.shape)), state, meshes.shardings(state, mesh))
    assert sum(jax.tree.leaves(held)) < 1.05 * sum(x.size for x in jax.tree.leaves(state)) / 64
