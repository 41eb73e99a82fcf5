import numpy as np
import pytest

from tests.small import first_window, shipped_round
from wc_jax import geometry
from wc_jax.evaluation.detector import body_boxes
from wc_jax.game import DOOM
from wc_jax.models.conditioner import read_plan
from wc_jax.world import details
from wc_jax.world.field import FieldConfig
from wc_jax.world.frames import Seat, state_cameras, take

GRID, RANK = (24, 32), -1


def standing(states):
    """One frame of `states` [P, 6], seen from slot 0."""
    frames = take(first_window(5).frames, (0, slice(1)))
    players = frames.players.replace(states=np.float32(states)[None], history=None)
    return frames.replace(players=players, visible=np.ones((1, 4), bool), cameras=state_cameras(DOOM, states[:1]))


def bodies(frames):
    return np.asarray(details.body_details(DOOM, FieldConfig(), frames, Seat(0, np.array([2, 2, 3, 3]), 0), GRID))[0]


def test_early_states_are_those_of_the_first_video_frames():
    stretch = shipped_round().stretch(0, 41)
    early, late, true = np.asarray(details.early_states(stretch.table)), stretch.table.states, stretch.states[1::4]
    np.testing.assert_array_equal(early[0], late[0])
    assert np.abs(geometry.wrap_degrees(early[1:, :, 3] - true[..., 3])).max() < 0.01
    guessed, unmoved = (np.linalg.norm(x[1:, :, :3] - true[..., :3], axis=-1).mean() for x in (early, late))
    assert guessed < 0.25 * unmoved


def test_a_block_has_the_same_early_states_wherever_it_stands_in_a_window():
    table = shipped_round().stretch(0, 13).table
    alone = details.early_states(take(table, np.array([0, 9, 10, 11, 12])))
    np.testing.assert_array_equal(alone[1:], details.early_states(table)[9:])


@pytest.mark.parametrize("seed", range(5))
def test_a_body_marks_the_tokens_that_its_box_touches(seed):
    rng = np.random.default_rng(seed)
    states = np.array([[0, 0, 0, rng.uniform(-20, 20), 0, 1]] + [[-99, 0, 0, 0, 0, 1]] * 3)
    states[1, :2] = rng.uniform(60, 300), rng.uniform(-30, 30)
    left, top, right, bottom = body_boxes(DOOM, states[None], 0, GRID)[0, 1]
    (rows, columns), found = np.indices(GRID), bodies(standing(states))
    touched = (columns < right) & (left < columns + 1) & (rows < bottom) & (top < rows + 1)
    np.testing.assert_array_equal(found[..., 0, RANK] != 0, touched)
    assert not found[..., 1, :].any()


def test_the_nearer_of_two_bodies_comes_first_and_a_hidden_one_not_at_all():
    frames = standing(np.array([[x, 0, 0, 0, 0, 1.0] for x in (0, 200, 100, -100)]))
    team = np.s_[GRID[0] // 2, GRID[1] // 2, :, -2]
    assert bodies(frames)[team].tolist() == [1, -1]
    assert bodies(frames.replace(visible=np.array([[True, True, False, True]])))[team].tolist() == [-1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_ray_reads_the_plan_along_its_own_track(seed):
    """Each cell of this plan holds its own coordinates."""
    rng, anchor = np.random.default_rng(seed), np.eye(4, dtype=np.float32)
    frames = standing(np.tile([*rng.uniform(-99, 99, 2), 0, rng.uniform(-180, 180), rng.uniform(-30, 30), 1], (4, 1)))
    rays = geometry.plucker_rays(frames.cameras, frames.controls.tans, anchor, (3, 4), 160)
    rays = np.concatenate([rays, details.ray_details(DOOM, frames, 0, anchor, (3, 4), 160)], -1)
    plan = np.stack(np.meshgrid(*[np.linspace(-3, 3, 7)] * 2, indexing="ij"), -1)
    points = np.asarray(read_plan(plan, rays)).reshape(12, -1, 2)[:, :10] - frames.cameras[0, :2, 3] / 160
    distances = points / rays.reshape(12, 1, -1)[..., :2]
    np.testing.assert_allclose(distances, np.broadcast_to(np.median(distances, (0, 2))[:, None], distances.shape), 0.02)
    assert (np.diff(distances, axis=1) > 0).all()
