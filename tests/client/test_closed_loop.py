"""The shipped model, as the demo runs it."""

import dataclasses
import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import wc_jax
from tests import small
from tests.small import CLOCK, SHIPPED_CLOCK, clearance, shipped_model
from wc_jax.evaluation import pictures

OLD_WEIGHTS = Path(__file__).parents[1] / "formats" / "shipped"
replay = functools.partial(small.replay, clock=SHIPPED_CLOCK)


def play(source, seed=0, model=None):
    steps = list((model or shipped_model()).replay(source, seed=seed).play_back())
    return np.concatenate([s.latents for s in steps], 1), np.concatenate([s.states.columns() for s in steps])


@pytest.mark.slow
def test_nothing_recorded_after_frame_0_matters_but_the_controls():
    source = replay(13)
    players = jax.tree.map(np.copy, source.players)
    for recorded in players.states.position, players.states.yaw, players.states.pitch, players.path:
        recorded[1:] = np.nan
    blind = dataclasses.replace(source, players=players, inputs=source.inputs.replace(visible=~source.inputs.visible))
    want = play(source)
    jax.tree.map(np.testing.assert_array_equal, play(blind), want)
    players.ticks.buttons[1:] = 1 - players.ticks.buttons[1:]
    assert np.abs(play(blind)[1] - want[1]).max() > 20


@pytest.mark.slow
def test_the_seed_decides_the_latents():
    first, again, other = (play(replay(9), seed)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).mean() > 0.01


def test_clients_follow_their_controls():
    states = play(replay(65))[1]
    recorded = replay(65).players.states
    assert np.abs((states[:, :, 3] - recorded.yaw + 180) % 360 - 180).max() < 0.01
    missed, moved = (np.linalg.norm(x - recorded.position, axis=-1) for x in (states[:, :, :3], recorded.position[0]))
    assert missed.mean() < 0.5 * moved.mean()


@pytest.mark.slow
def test_idle_players_stay_where_they_are_and_their_views_do_not_drift():
    session = shipped_model().session()
    steps = [session.step([wc_jax.Action()] * 3 + [wc_jax.Action(yaw=20)]) for _ in range(60)]
    assert np.abs(steps[-1].poses[..., :3] - session.first.poses[..., :3]).max() < 1
    errors = pictures.frame_error(steps[-1].frames[:3], steps[8].frames[:3])
    assert np.median(pictures.psnr(errors)) > 28
    assert (session._state.context.kept == np.array([1, 1, 1, 60])).sum() > 1  # Unless it sees the one who turns.


def test_a_view_that_hardly_moves_does_not_feed_on_itself():
    session = shipped_model().session()
    steps = [session.step([wc_jax.Action(yaw=yaw)] * 4) for yaw in (2, -2) * 12]
    assert (session._state.context.kept == 24).all()
    likeness = pictures.psnr(pictures.frame_error(steps[-1].frames, steps[1].frames))
    assert likeness.min() > 30


@pytest.mark.slow
def test_random_keys_lead_nobody_through_a_wall():
    rng = np.random.default_rng(0)
    session = shipped_model().session()
    buttons = shipped_model().game.buttons
    keys = rng.integers(4, size=(8, 4)).repeat(5, 0)
    steps = [session.step([wc_jax.Action([buttons[k]], yaw=rng.uniform(-9, 9)) for k in row]) for row in keys]
    paths = np.concatenate([step.poses[..., :2] for step in steps], 1)
    assert 8 < clearance(paths).min() < 17
    assert np.linalg.norm(np.diff(paths, axis=1), axis=-1).max() <= 30


@pytest.mark.slow
def test_the_bundles_that_version_1_shipped_give_the_first_block_that_they_gave(version_1):
    shutil.copytree(OLD_WEIGHTS, version_1 / "shipped", dirs_exist_ok=True)
    model = wc_jax.load(version_1 / "shipped/stage4", state_model=version_1 / "shipped/state", tracking="plain")
    latents, states = play(replay(5, clock=CLOCK, model=model), model=model)
    want = np.load(version_1 / "expected/shipped.npz")
    np.testing.assert_allclose(latents, want["latents"], atol=1e-3)
    np.testing.assert_allclose(states.swapaxes(0, 1), want["states"], atol=1e-3)
