import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.small import shipped_round
from wc_jax.evaluation.positions import on_floor
from wc_jax.game import DOOM
from wc_jax.world.extrapolation import extrapolate, setting_off

FORWARD = np.tile(np.array([1, 0, 0, 0, 0, 0, 1], np.float32), (64, 1))
SIDE = np.linspace(-400, 400, 81)
NORTH_WALL, EAST_WALL = np.column_stack([SIDE, 0 * SIDE + 100]), np.column_stack([0 * SIDE + 200, SIDE])


@jax.jit
def walk(yaw, walls):
    body = setting_off(DOOM, jnp.zeros(6).at[3].set(yaw), FORWARD[:4])
    return extrapolate(DOOM, body, FORWARD, jnp.full(64, yaw), walls)[1]


def test_dooms_rule_follows_the_engine():
    own = shipped_round().stretch(0, 101).players[0]  # The host, whose input is never late.
    table = pq.read_table(shipped_round().file(0, "ticks.parquet"))
    velocities = np.column_stack([table[f"velocity_{axis}"] for axis in "xyz"])
    rows = np.column_stack([own.substeps[:, 0], own.substep_valid])
    starts = np.arange(390)
    ahead = starts[:, None] + np.arange(1, 5)

    def end(state, velocity, substeps, yaw):
        return extrapolate(DOOM, setting_off(DOOM, state, substeps)._replace(velocity=velocity), substeps, yaw)[1][-1]

    ends = jax.jit(jax.vmap(end))(own.states[starts], velocities[starts], rows[ahead], own.states[ahead, 3])
    errors, distances = (
        np.linalg.norm(x - own.states[starts + 4, :3], axis=-1) for x in (ends, own.states[starts, :3])
    )
    assert np.median(errors) < 0.1 * np.median(distances)  # The mean is larger: the engine has collisions.


def test_top_speed_is_the_engines():
    path = walk(0.0, None)
    assert (path[-1, 0] - path[-2, 0]) * DOOM.tick_rate == pytest.approx(292, abs=1)


@pytest.mark.parametrize("seed", range(8))
def test_a_body_slides_along_a_wall_and_stops_in_a_corner(seed):
    path = np.asarray(walk(np.random.default_rng(seed).uniform(10, 60), np.concatenate([NORTH_WALL, EAST_WALL])))
    assert (path[:, :2] < (195, 95)).all()
    assert np.linalg.norm(path[-1, :2] - (184, 84)) < 15


def test_unused_and_lone_points_stop_nothing():
    np.testing.assert_allclose(
        walk(0.0, np.array([[100, 0], [np.inf, np.inf], [np.inf, np.inf]])), walk(0.0, None), atol=1e-3
    )


def test_floor_is_inside_the_walls_and_outside_the_pillars():
    square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    ring = np.stack([square, np.roll(square, 1, 0)], 1)
    points = np.random.default_rng(0).uniform(-4, 4, (500, 2))
    reach = np.abs(points).max(1)
    np.testing.assert_array_equal(on_floor(np.concatenate([ring, 3 * ring]), points), (reach > 1) & (reach < 3))
