import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from tests.small import assert_close, replay
from wc_jax.client.replay import generate
from wc_jax.client.session import Session
from wc_jax.parallel.mesh import CLIENT
from wc_jax.weights import bundle, state_bundle


@functools.cache
def session(devices):
    model = bundle.load(bundle.DEFAULT)
    heads = state_bundle.load(state_bundle.DEFAULT, model)
    mesh = Mesh(jax.devices()[:devices], (CLIENT,))
    return Session(model.spec, model.params, None, mesh, (heads.spec, heads.params)), model.autoencoder


def play(source, devices=1):
    latents, _, states = zip(*generate(*session(devices), source, seed=0), strict=True)
    return np.concatenate(latents, 1), np.concatenate(states)


def test_nothing_recorded_after_frame_0_matters_but_the_controls():
    source = replay(13)
    states, path, visible = source.players.states.copy(), source.players.path.copy(), ~source.inputs.visible
    states[1:, :, :5], path[1:] = np.nan, np.nan
    players, inputs = source.players.replace(states=states, path=path), source.inputs.replace(visible=visible)
    assert source.first_frames.shape[1] == 1
    jax.tree.map(
        np.testing.assert_array_equal, play(dataclasses.replace(source, players=players, inputs=inputs)), play(source)
    )


def test_clients_follow_their_controls_and_later_blocks_compile_nothing():
    play(replay(9))
    with jax.no_tracing():
        _, states = play(replay(17))
    recorded = replay(17).players.states
    assert np.abs((states[::4, :, 3] - recorded[..., 3] + 180) % 360 - 180).max() < 0.01
    missed, moved = (np.linalg.norm(x - recorded[..., :3], axis=-1) for x in (states[::4, :, :3], recorded[0, :, :3]))
    assert missed.mean() < 0.5 * moved.mean()


@pytest.mark.slow
def test_a_block_on_four_devices_equals_one_on_a_single_device():
    assert_close(play(replay(5), devices=4), play(replay(5)), 1e-3)
