"""The shipped model, as the demo runs it."""

import dataclasses
import functools

import jax
import numpy as np

from tests.small import replay, shipped_model
from wc_jax.cli.models import open_program
from wc_jax.client.replay import generate
from wc_jax.client.session import Session
from wc_jax.parallel.mesh import client_mesh


@functools.cache
def session():
    return Session(*open_program(shipped_model(), None, "predicted", "on"), client_mesh(1))


def play(source, seed=0):
    blocks = list(generate(session(), shipped_model().autoencoder, source, seed))
    return np.concatenate([b.latents for b in blocks], 1), np.concatenate([b.states for b in blocks])


def test_nothing_recorded_after_frame_0_matters_but_the_controls():
    source = replay(13)
    states, path, visible = source.players.states.copy(), source.players.path.copy(), ~source.inputs.visible
    states[1:, :, :5], path[1:] = np.nan, np.nan
    players, inputs = source.players.replace(states=states, path=path), source.inputs.replace(visible=visible)
    assert source.first_latents.shape[1] == 1  # There is no other video to change.
    jax.tree.map(
        np.testing.assert_array_equal, play(dataclasses.replace(source, players=players, inputs=inputs)), play(source)
    )


def test_the_seed_decides_the_latents():
    first, again, other = (play(replay(9), seed)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).mean() > 0.01


def test_clients_follow_their_controls():
    states, recorded = play(replay(17))[1], replay(17).players.states
    assert np.abs((states[::4, :, 3] - recorded[..., 3] + 180) % 360 - 180).max() < 0.01
    missed, moved = (np.linalg.norm(x - recorded[..., :3], axis=-1) for x in (states[::4, :, :3], recorded[0, :, :3]))
    assert missed.mean() < 0.5 * moved.mean()


def test_no_stripes_grow_while_the_players_stand_still():
    source = replay(5)
    controls, substeps = source.inputs.controls, source.players.substeps.copy()
    substeps[..., :-1] = 0
    inputs = source.inputs.replace(controls=controls.replace(buttons=0 * controls.buttons, turns=0 * controls.turns))
    still = dataclasses.replace(source, inputs=inputs, players=source.players.replace(substeps=substeps))
    _, first, *_, last = generate(session(), shipped_model().autoencoder, still, 0, blocks=20)
    before, after = (np.abs(np.diff(block.video.astype(int), axis=3)).mean() for block in (first, last))
    assert after < 1.3 * before
