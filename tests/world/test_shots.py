import functools

import jax
import numpy as np
import pytest

from tests.small import clearance, shipped_model, states_of
from wc_jax.game import DEATHMATCH
from wc_jax.game.combat import NOBODY
from wc_jax.world import shots
from wc_jax.world.frames import take
from wc_jax.world.walls import Walls

OTHERS = np.array([[False, True, True]])
ENEMY = np.array([[False, False, True]])
AWAY = [0, 0, -1e5, 0, 0, 1]


@jax.jit
def victim(walls, now, before=None):
    """Whom slot 0 hits. Slot 1 is its teammate, and slot 2 its enemy."""
    feet = jax.numpy.stack([(now if before is None else before).position, now.position])
    return shots.victims(DEATHMATCH, walls, 0, now[:1].camera(DEATHMATCH), feet, others=OTHERS, targets=ENEMY)[0]


@pytest.mark.parametrize(
    ("aim", "teammate", "enemy", "want"),
    [
        ((0, 0), AWAY, (200, 15), 2),
        ((0, 0), AWAY, (200, 17), NOBODY),
        ((45, 0), AWAY, (100, 131), 2),  # A box is wider across its corners.
        ((180, 0), AWAY, (200, 0), NOBODY),
        ((0, -10), AWAY, (200, 0), NOBODY),
        ((0, 10), AWAY, (200, 0), 2),
        ((0, 0), [100, 0, 0, 0, 0, 1], (200, 0), NOBODY),
        ((0, 0), [300, 0, 0, 0, 0, 1], (200, 0), 2),
    ],
)
def test_a_shot_stops_at_the_first_body_and_hurts_only_an_enemy(aim, teammate, enemy, want):
    assert victim(Walls.unseen(64), states_of([[0, 0, 0, *aim, 1], teammate, [*enemy, 0, 0, 0, 1]])) == want


def test_a_shot_finds_a_runner_where_it_was_half_a_frame_ago_and_one_who_has_respawned_where_it_is():
    def at(y):
        return states_of([[0, 0, 0, 0, 0, 1], AWAY, [200, y, 0, 0, 0, 1]])

    hits = [victim(Walls.unseen(64), at(now), at(before)) for before, now in ((6, 22), (26, 10), (-300, 0))]
    assert hits == [2, NOBODY, 2]


def test_a_wall_from_depth_stops_a_shot():
    open_floor = Walls.unseen(64)
    states = states_of([[0, 0, 0, 0, 0, 1], AWAY, [200, 0, 0, 0, 0, 1]])
    assert victim(open_floor._replace(clearance=open_floor.clearance.at[6:9].set(-1)), states) == NOBODY


def test_no_shot_passes_through_a_pillar_and_few_are_stopped_beside_one():
    places = np.random.default_rng(0).uniform(-300, 300, (6000, 2, 2))
    places = places[(clearance(places) > 16).all(1) & (np.ptp(places, axis=1).max(1) > 32)]
    x, y = (places[:, 1] - places[:, 0]).T
    columns = np.tile(np.float32(AWAY), (len(places), 3, 1))
    columns[:, ::2, :3] = np.insert(places, 2, 0, -1)
    columns[:, 0, 3] = np.degrees(np.arctan2(y, x))
    floor = jax.device_put(take(shipped_model().state_model.floors, 0))
    hits = np.asarray(jax.vmap(functools.partial(victim, floor))(states_of(columns))) == 2
    room = clearance(np.linspace(places[:, 0], places[:, 1], 500)).min(0)
    assert 0.3 < hits.mean() < 0.9
    assert room[hits].min() > 0
    assert room[~hits].max() < 8
