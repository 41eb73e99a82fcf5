"""Training's rollouts against those of clients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import (
    CLOCK,
    LATENT_SHAPE,
    OTHER_CLOCKS,
    PRIORS,
    assert_close,
    normal,
    random_params,
    replay,
    shipped_model,
    small_spec,
    small_state_spec,
    windows,
)
from wc_jax.client.client import Client, Weights
from wc_jax.client.denoising import block_solver
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.client.rollout import Rollout, as_clients_draw, roll_out
from wc_jax.client.window import memory_block
from wc_jax.data.examples import MemoryWindow
from wc_jax.models import presets, serving
from wc_jax.models.conditions import bind
from wc_jax.parallel.mesh import client_mesh
from wc_jax.training.objectives import self_forcing
from wc_jax.training.runs.samples import sample_windows
from wc_jax.world.bank import NOTHING
from wc_jax.world.frames import stack, take

KEYS = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(4))  # Those of four clients, with seed 0.


def small(spec, prompt=None):
    params = random_params(spec)
    state_spec = small_state_spec(spec.clock)
    weights = Weights(serving.for_clients(spec.generator, params, prompt), prompt, random_params(state_spec))
    return Client(spec, state_spec, shares_scene=True), weights, params, normal(4, 1, *LATENT_SHAPE)


def mini():
    return small(small_spec(4))


def paper():
    """All of the release's settings, at a small size."""
    sizes = {"dim": 48, "heads": 2, "ffn_dim": 96, "layers": 2, "text_dim": 8, "patch": 1, "dtype": "float32"}
    generator = dataclasses.replace(presets.PAPER.generator, **sizes, ray_hidden=16, signal_hidden=8, control_hidden=8)
    return small(dataclasses.replace(small_spec(4), **vars(presets.PAPER) | {"generator": generator}), normal(1, 3, 8))


def doom():
    model = shipped_model()
    client, weights = model.client(states="recorded", scene="on")
    return client, weights, model.bundle.params, replay(5, clock=model.clock).first_latents


def played(client, weights, first, frames):
    """The four players' windows with the latents that clients generate, and the `Choice` of each block's memory."""
    source = replay(frames, clock=client.spec.clock)
    driver = MeshDriver(client, weights, client_mesh(1))
    state = driver.start(source.infos, first, source.at(slice(1)), seed=0)
    retrieve = jax.jit(lambda *rows: jax.lax.map(lambda row: client.retrieve(*row), rows))
    outputs = []
    choices = []
    for index, inputs in enumerate(source.by_block()):
        choices += [jax.device_get(retrieve(state, inputs.own))] if client.shares_scene else []
        state, output = driver.step(state, inputs, index)
        outputs.append(jax.tree.map(np.array, output))
    batch = windows(frames, client.spec.clock)
    latents = np.concatenate([first, *(output.latents for output in outputs)], 1)
    return batch.replace(frames=batch.frames.replace(latents=latents)), choices and stack(choices)


def without_the_answer(batch):
    latents = np.concatenate([batch.frames.latents[:, :1], np.nan * batch.frames.latents[:, 1:]], 1)
    return batch.replace(frames=batch.frames.replace(latents=latents))


def carried():
    """With a longer window, and rays whose anchor must stay."""
    sampling = {"recent": 8, "prefill_every": 3, "retrieval": "first"}
    return small(small_spec(4, sampling=sampling, conditioning={"ray_anchor": "window"}))


@pytest.mark.parametrize(
    ("model", "blocks"), [(mini, 4), (doom, 6), (paper, 8), pytest.param(carried, 6, marks=pytest.mark.slow)]
)
def test_a_rollout_equals_a_clients_past_its_window_and_with_memory(model, blocks):
    client, weights, params, first = model()
    spec = client.spec
    batch, chosen = played(client, weights, first, 1 + 4 * blocks)
    assert 4 * (blocks - 1) > spec.kept_frames
    assert ((chosen.owner != NOTHING) & (chosen.owner != np.arange(4)[:, None])).any()

    @jax.jit
    def trained(batch, keys, memory, has_memory):
        draw = as_clients_draw(keys, spec.latent_shape)
        bound = functools.partial(bind, spec, params, weights.prompt)
        shown = {"memory": lambda n: (take(memory, (n, None)), has_memory[n])}
        return roll_out(spec, bound, block_solver(spec), batch, draw, **shown).latents

    by_player = jax.vmap(memory_block)(batch.frames, np.arange(4))
    for slot in range(0, 4, spec.sampling.prefill_every):  # The others prefill in other blocks.
        owner, block, frame = take(chosen, np.s_[:, slot])
        memory = take(jax.device_get(by_player), (owner, 1 + 4 * block + frame))
        memory = memory.replace(latents=memory.latents.astype(np.float16))
        own = take((without_the_answer(batch), KEYS), slice(slot, slot + 1))
        assert_close(trained(*own, memory, owner[:, 0] != NOTHING)[0], batch.frames.latents[slot], 1e-3)


@pytest.mark.parametrize(("layers", "alike"), [(1, 5), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_a_carried_cache_equals_a_new_one_while_its_keys_have_the_same_context(layers, alike):
    """A first layer's keys depend on their own frame alone. A later one's also depend on frames that have left."""
    sampling = {"recent": 8, "context_level": 0.0, "prefill_every": 64}
    spec = small_spec(4, sampling=sampling, generator={"layers": layers, "control_history": 1})
    _, weights, _, first = small(spec)
    got, want = (played(Client(x), weights, first, 21)[0].frames.latents for x in (spec, spec.sampled(prefill_every=1)))
    assert_close(got[:, : 1 + 4 * alike], want[:, : 1 + 4 * alike], 1e-3)
    assert alike == 5 or np.abs(got - want).max() > 0.01


@pytest.mark.slow
def test_clients_take_turns_to_prefill_and_an_hour_later_do_the_same():
    spec = small_spec(4, generator={"layers": 1}, sampling={"prefill_every": 4, "context_level": 0.0})
    _, weights, _, first = small(spec)
    client = Client(spec)
    source = replay(25)
    driver = MeshDriver(client, weights, client_mesh(2))

    def play(hour):
        state = driver.start(source.infos, first, source.at(slice(1)), seed=0)
        state = state._replace(context=state.context.replace(kept=state.context.kept + 4 + hour))
        for index, inputs in enumerate(source.by_block()):
            due = np.array(jax.vmap(client.prefill_is_due)(state))
            state, output = driver.step(state, inputs, index)
            yield due, np.array(output.latents)

    (due, early), (_, late) = (stack(play(hour)) for hour in (0, 16_000))
    assert due.sum(1).tolist() == [4, 1, 1, 1, 1, 1]
    np.testing.assert_array_equal(early, late)


@pytest.mark.slow
def test_validation_and_both_passes_of_self_forcing_give_what_clients_do():
    client, weights, params, first = small(small_spec(4, OTHER_CLOCKS[0], generator=PRIORS))
    spec = client.spec
    batch, _ = played(Client(spec), weights, first, 13)
    keys = jax.random.key_data(KEYS)
    draws = self_forcing.draw(jax.random.key(1), spec.schedule, batch.frames.latents.shape, random_exit=False)

    @jax.jit
    def in_training(batch):
        student = functools.partial(bind, spec, params, None)
        forcing = self_forcing.SelfForcing(spec, batch, draws._replace(keys=keys))
        done = forcing.roll_out(student)
        return sample_windows(spec, params, None, batch, keys), done.latents, forcing.sample(student, done)

    assert_close(in_training(without_the_answer(batch)), (batch.frames.latents,) * 3, 1e-3)

    @jax.jit
    def after_two_blocks(batch):
        student = functools.partial(bind, spec, params, None)
        shorter = draws._replace(keys=keys, score_noise=draws.score_noise[:, :5], lead_blocks=jnp.full(4, 2))
        forcing = self_forcing.LongSelfForcing(spec, batch, shorter)
        return forcing.sample(student, forcing.roll_out(student)), forcing.scored.frames.cameras

    window = take(batch.frames, np.s_[:, [0, 9, 10, 11, 12]])
    assert_close(after_two_blocks(without_the_answer(batch)), (window.latents, window.cameras), 1e-3)


@pytest.mark.parametrize("every", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_gradient_of_self_forcing_reaches_the_memory_block(every):
    spec = small_spec(4, generator={"layers": 2}, schedule={"steps": (1000,)}, sampling={"prefill_every": every})
    student = functools.partial(bind, spec, random_params(spec), None)
    batch = windows(9)
    block = jax.vmap(memory_block)(take(batch.frames, np.s_[::-1, 1:5]), batch.info.slot[::-1])
    draws = self_forcing.draw(jax.random.key(1), spec.schedule, batch.frames.latents.shape)

    def last_block(memory):
        forcing = self_forcing.SelfForcing(spec, MemoryWindow(batch, block.replace(latents=memory), None), draws)
        return jnp.square(forcing.sample(student, Rollout(None, batch.frames.latents))[:, 5:]).sum()

    assert np.abs(jax.jit(jax.grad(last_block))(block.latents)).max((2, 3, 4)).all()


@pytest.mark.parametrize("clock", [CLOCK, OTHER_CLOCKS[1]], ids=["blocks of 4", "stride 2 and blocks of 1"])
def test_the_releases_growing_cache_equals_a_clients_opening_blocks(clock):
    """Its frame 0 is clean, as a client's is only without noise on the context."""
    sampling = {"opening_blocks": 3, "context_level": 0.0}
    client, weights, params, first = small(
        small_spec(4, clock, sampling=sampling, conditioning={"ray_anchor": "window"})
    )
    spec = client.spec
    batch, _ = played(Client(spec), weights, first, 1 + 3 * clock.block)
    draw = as_clients_draw(KEYS, LATENT_SHAPE)
    draws = self_forcing.draw(jax.random.key(1), spec.schedule, batch.frames.latents.shape, random_exit=False)
    draws = draws._replace(step_noise=jnp.concatenate([draw(client.window, n).steps for n in range(3)], 2))

    @jax.jit
    def both_passes(batch):
        student = functools.partial(bind, spec, params, None)
        forcing = self_forcing.GrowingCache(spec, batch, draws)
        done = forcing.roll_out(student)
        return done.latents[:, 1:], forcing.sample(student, done)[:, 1:]

    assert_close(both_passes(without_the_answer(batch)), (batch.frames.latents[:, 1:],) * 2, 1e-3)
