"""Sessions that share a scene, with small random models and banks of three entries."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import (
    LATENT_SHAPE,
    assert_close,
    client_weights,
    normal,
    replay,
    small_spec,
    small_state_spec,
)
from wc_jax.client.client import Client
from wc_jax.client.mesh_driver import MeshDriver
from wc_jax.parallel.mesh import client_mesh
from wc_jax.world.bank import NOTHING

SPEC = small_spec(4, sampling={"bank": 3, "opening_blocks": 0})
STATE_SPEC = small_state_spec()
WEIGHTS = client_weights(SPEC, STATE_SPEC)


@functools.cache
def driver(devices=1, predicted=True, scene=True):
    return MeshDriver(
        Client(SPEC, STATE_SPEC, predicts_states=predicted, shares_scene=scene),
        WEIGHTS,
        client_mesh(devices),
    )


def play(driver, source, blocks=None):
    """Each block's result, with the state after it."""
    state = driver.start(source.infos, normal(4, 1, *LATENT_SHAPE), source.at(slice(1)), seed=0)
    for index, feed in enumerate(source.by_block(blocks)):
        state, output = driver.step(state, feed, index)
        yield jax.tree.map(np.array, output), state


@functools.cache
def recorded_run(devices, scene):
    return [output for output, _ in play(driver(devices, False, scene), replay(13))]


def test_a_client_is_shown_the_block_that_its_peer_made_whichever_device_that_is_on():
    blocks = recorded_run(1, True)
    owners = np.array([output.retrieved.owner for output in blocks])
    assert (owners[0] == NOTHING).all()
    assert ((owners[1:] // 2 != np.arange(4) // 2) & (owners[1:] != NOTHING)).any()
    assert_close(recorded_run(2, True), blocks, 1e-3)


def test_only_a_retrieved_block_changes_what_a_client_draws():
    first, second, _ = recorded_run(1, True)
    first_alone, second_alone, _ = recorded_run(1, False)
    assert_close(first.latents, first_alone.latents)
    changed = np.abs(second.latents - second_alone.latents).max((1, 2, 3, 4)) > 1e-2
    assert changed.any()
    np.testing.assert_array_equal(changed, second.retrieved.owner != NOTHING)


@pytest.mark.slow
def test_a_long_session_wraps_every_buffer_without_compiling_or_growing():
    blocks = play(driver(), replay(41), blocks=30)
    _, state = next(blocks)
    size = sum(x.nbytes for x in jax.live_arrays())
    held = np.array(state.scene.local.entries.block)
    made = {}
    with jax.no_tracing():
        for index, (output, state) in enumerate(blocks, 1):
            assert all(owner == NOTHING or block in held[owner] for owner, block in zip(*output.retrieved, strict=True))
            held, copies = (np.array(x.entries.block) for x in (state.scene.local, state.scene.bank))
            assert (np.sort(copies) == np.sort(held)[:, 1:]).all()
            made[index] = output.latents.astype(np.float16)
            stored = np.array(state.scene.blocks.latents)
            for owner, place in np.argwhere(held > 0):
                np.testing.assert_array_equal(stored[owner, place], made[held[owner, place]][owner])
    assert (held.max(1) > 10).all()
    assert not output.restarts.any()
    assert sum(x.nbytes for x in jax.live_arrays()) < 1.01 * size


@pytest.mark.slow
def test_a_block_that_is_not_finite_is_dropped_and_its_client_goes_on():
    source = replay(17)
    buttons = source.inputs.controls.buttons.copy()
    buttons[2, 5:9] = np.inf
    inputs = source.inputs.replace(controls=source.inputs.controls.replace(buttons=buttons))
    shown = []
    for output, state in play(driver(), dataclasses.replace(source, inputs=inputs)):
        shown.append(output.latents[2])
        assert np.isfinite(output.players.states.columns()).all()
        assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state.context.recent, state.loop)))
        assert not (state.scene.bank.entries.block[:, 2] == 1).any()
    assert output.restarts.tolist() == [0, 0, 1, 0]
    assert (shown[1] == shown[0][-1]).all()
    assert np.isfinite(shown).all()
    assert np.abs(shown[2] - shown[1]).mean() > 0.01
    assert sorted(np.array(state.scene.local.entries.block[2])) == [NOTHING, 0, 2, 3]


@pytest.mark.parametrize("clients", [5, 16])
def test_a_crowd_starts_where_the_recorded_players_do_and_plays_other_controls(clients):
    source = replay(41)
    crowd = source.crowded(clients)
    np.testing.assert_array_equal(
        crowd.players.states[0].columns(), source.players.states[0, np.arange(clients) % 4].columns()
    )
    np.testing.assert_array_equal(crowd.players.ticks.columns()[:, :4], source.players.ticks.columns())
    np.testing.assert_array_equal(crowd.inputs.controls.buttons, crowd.players.ticks.buttons.swapaxes(0, 1))
    assert len({column.tobytes() for column in crowd.players.ticks.columns().swapaxes(0, 1)}) == clients


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["own", "least", "recorded"])
def test_the_ablations_of_memory(rule):
    source = replay(9)
    usual = recorded_run(1, True)[1]
    if rule == "recorded":
        source = dataclasses.replace(source, inputs=source.inputs.replace(recorded=normal(4, 9, *LATENT_SHAPE)))
    client = Client(SPEC, STATE_SPEC, shares_scene=True, memory=rule)
    *_, (output, state) = play(MeshDriver(client, WEIGHTS, client_mesh(1)), source)
    owners = output.retrieved.owner
    if rule == "recorded":
        np.testing.assert_array_equal(output.retrieved, usual.retrieved)
        assert_close(state.scene.blocks.latents[:, 0], source.inputs.recorded[:, 1:5], 1e-3)
    elif rule == "own":
        assert ((owners == np.arange(4)) | (owners == NOTHING)).all()
    else:
        assert (owners != NOTHING).all()
        assert (owners != usual.retrieved.owner).any()
