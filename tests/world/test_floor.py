"""The floor that a state bundle learns, and movement on it."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from data_pipeline.doom import arena
from tests.small import clearance, shipped_model, states_of
from wc_jax.game import DOOM
from wc_jax.net import dead_reckoning
from wc_jax.training.fitting.floor_fit import fit_floors
from wc_jax.world.extrapolation import Kinematics, extrapolate
from wc_jax.world.frames import take
from wc_jax.world.players import TickInput

FRAMES = 175


@pytest.fixture(scope="module")
def floor():
    return jax.device_put(take(shipped_model().state_model.floors, 0))


@jax.jit
@jax.vmap
def walk(floor, start, buttons, yaw, correction):
    body = Kinematics(jnp.append(start, 0), jnp.zeros(3), jnp.zeros((), int), jnp.zeros((), int), correction)
    ticks = TickInput(buttons, jnp.zeros((FRAMES, 2)), jnp.ones(FRAMES, bool))
    return jnp.concatenate([start[None], extrapolate(DOOM, body, ticks, yaw, walls=floor)[1][:, :2]])


def walks(floor, buttons, yaw, correction, seed=0):
    rng = np.random.default_rng(seed)
    starts = np.float32([arena.free_point(rng) for _ in buttons])
    floors = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(starts), *x.shape)), floor)
    return np.asarray(walk(floors, starts, np.float32(buttons), np.float32(yaw), np.float32(correction)))


@pytest.mark.parametrize("hold", [4, FRAMES])
def test_no_keys_and_no_correction_lead_through_a_wall_or_make_a_long_step(floor, hold):
    rng = np.random.default_rng(hold)
    buttons, yaw = (
        x.repeat(hold, 1)[:, :FRAMES] for x in (rng.random((64, 44, 4)) < 0.4, rng.uniform(0, 360, (64, 44)))
    )
    paths = walks(floor, buttons, yaw, rng.normal(0, 300, (64, 3)))
    assert 8 < clearance(paths).min() < 17
    assert 20 < np.linalg.norm(np.diff(paths, axis=1), axis=-1).max() <= 30


def test_a_correction_moves_nobody_who_stands_and_is_used_up_by_one_who_walks(floor):
    buttons = np.zeros((64, FRAMES, 4))
    yaw = np.tile(np.arange(FRAMES) * 40.0, (64, 1))
    assert np.ptp(walks(floor, buttons, yaw, np.full((64, 3), 50)), axis=1).max() == 0
    buttons[..., 0] = 1  # In a small circle.
    moved = walks(floor, buttons, yaw, np.tile([10, 0, 0], (64, 1))) - walks(floor, buttons, yaw, np.zeros((64, 3)))
    np.testing.assert_allclose(np.median(moved[:, -1], 0), (10, 0), atol=0.1)


def test_a_peer_that_was_guessed_wrongly_glides_to_its_path_around_a_pillar(floor):
    path = np.tile(np.float32([215, 120, 0]), (12, 1))
    drawn = np.asarray(jax.jit(dead_reckoning._glide, static_argnums=0)(DOOM, floor, jnp.array([130.0, 80, 0]), path))
    assert clearance(drawn[:, :2]).min() > 8
    assert np.linalg.norm(np.diff(drawn, axis=0), axis=-1).max() <= 30
    np.testing.assert_array_equal(drawn[-1], path[-1])


def split_of(steps):
    """Clips of four players who walk at random in the arena."""
    rng = np.random.default_rng(0)
    clips = []
    for _ in range(steps):
        path = np.stack([arena.free_point(rng) for _ in range(4)]) + rng.normal(0, 12, (41, 4, 2)).cumsum(0)
        alive = np.minimum.accumulate(clearance(path) >= 16)
        states = states_of(np.concatenate([path, np.zeros((41, 4, 3)), alive[..., None]], -1))
        frames = types.SimpleNamespace(players=types.SimpleNamespace(states=states))
        clips.append(types.SimpleNamespace(info=types.SimpleNamespace(map_id=0), frames=frames))
    return types.SimpleNamespace(clips=clips, index=types.SimpleNamespace(moment=np.arange(steps)))


def test_the_floor_is_where_players_have_stood_and_is_withheld_if_they_have_not_covered_it():
    assert fit_floors(DOOM, split_of(6)) is None
    found = jax.device_put(take(fit_floors(DOOM, split_of(600)), 0))
    points = np.random.default_rng(1).uniform(-340, 340, (2000, 2))
    on_floor = np.asarray(jax.vmap(found.at)(points)) > 0
    assert on_floor[clearance(points) > 24].mean() > 0.995
    assert not on_floor[clearance(points) < 6].any()
