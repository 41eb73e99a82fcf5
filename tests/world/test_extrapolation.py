import jax
import jax.numpy as jnp
import numpy as np
import pytest

from data_pipeline.doom import arena
from tests.small import extrapolation_errors, shipped_model, states_of
from wc_jax.data import raycast
from wc_jax.evaluation.positions import on_floor
from wc_jax.game import DOOM
from wc_jax.world.extrapolation import extrapolate, initial_kinematics
from wc_jax.world.players import PlayerState, TickInput
from wc_jax.world.walls import Walls, observe

FORWARD = TickInput.from_columns(np.tile(np.array([1, 0, 0, 0, 0, 0, 1], np.float32), (64, 1)))


@jax.jit
def walk(yaw, walls, others=None):
    body = initial_kinematics(DOOM, PlayerState(jnp.zeros(3), jnp.asarray(yaw), 0.0, True), FORWARD)
    return extrapolate(DOOM, body, FORWARD, jnp.full(64, yaw), walls=walls, others=others)[1]


def looked_around(x, y):
    """The cameras and true depth of a full turn in the arena."""
    cameras = states_of([[x, y, 0, yaw, 0, 1] for yaw in range(0, 360, 30)]).camera(DOOM)
    mesh = arena.mesh()
    return cameras, raycast.map_depth(DOOM, raycast.Mesh(mesh.vertices, mesh.faces), cameras, (12, 16))


@pytest.fixture(scope="module")
def walls():
    found = Walls.unseen(64)
    for place in (0, 0), (250, 0), (0, 250), (250, 250):
        found = jax.jit(observe, static_argnums=0)(DOOM, found, *looked_around(*place))
    return found


def test_dooms_rule_follows_the_engine_on_open_floor_and_along_walls():
    recordings = shipped_model().open_recordings()
    rounds = map(recordings.round, recordings.split(held_out=True) + recordings.split(held_out=False))
    # In these rounds, only slot 0's keys were never applied late.
    errors, gaps = np.concatenate([extrapolation_errors(game_round, 0, 4) for game_round in rounds], 1)
    assert np.quantile(errors[gaps > 30], 0.9) < 0.1
    assert np.quantile(errors[gaps < 17], 0.75) < 1


def test_top_speed_is_the_engines():
    path = walk(0.0, None)
    assert (path[-1, 0] - path[-2, 0]) * DOOM.tick_rate == pytest.approx(292, abs=1)


@pytest.mark.parametrize("seed", range(8))
def test_a_body_slides_along_the_walls_it_has_seen_and_stops_in_the_corner(walls, seed):
    path = np.asarray(walk(np.random.default_rng(seed).uniform(25, 65), walls))
    assert (path[:, :2] < arena.HALF - 8).all()
    assert np.abs(path[:, :2] - (144, 144)).max(1).min() > arena.PILLAR_HALF
    assert np.linalg.norm(path[-1] - path[-2]) < 8


def test_open_floor_and_unseen_walls_stop_nothing(walls):
    np.testing.assert_allclose(walk(0.0, walls)[:18], walk(0.0, None)[:18], atol=1e-3)
    np.testing.assert_allclose(walk(0.0, Walls.unseen(64)), walk(0.0, None), atol=1e-3)


def test_looking_again_removes_a_wall_that_was_imagined():
    cameras, depth = looked_around(0, 0)
    imagined = observe(DOOM, Walls.unseen(64), cameras[:1], np.full_like(depth[:1], 100))
    assert walk(0.0, imagined)[20, 0] < 100
    assert walk(0.0, observe(DOOM, imagined, cameras[np.zeros(4, int)], depth[np.zeros(4, int)]))[20, 0] > 150


def test_a_body_goes_around_another_player():
    path = np.asarray(walk(8.0, None, np.tile([[150, 25, 0], [np.inf] * 3], (64, 1, 1))))
    assert np.linalg.norm(path - (150, 25, 0), axis=1).min() >= DOOM.body_width
    assert path[-1, 0] > 300


def test_floor_is_inside_the_walls_and_outside_the_pillars():
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    ring = np.stack([square, np.roll(square, 1, 0)], 1)
    points = np.random.default_rng(0).uniform(-4, 4, (500, 2))
    reach = np.abs(points).max(1)
    np.testing.assert_array_equal(on_floor(np.concatenate([ring, 3 * ring]), points), (reach > 1) & (reach < 3))
