import functools

import jax
import numpy as np
import pytest

from wc_jax.bench.retrieval import plain_scores, points_of
from wc_jax.bench.workload import full_bank, room_views
from wc_jax.data.made_up import ROOM, walks
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.world import retrieval, z_buffers
from wc_jax.world.bank import NOTHING, Entry, LocalBank, MemoryBank
from wc_jax.world.players import PlayerState
from wc_jax.world.retrieval import Query

GRID = 6, 10


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_culled_retrieval_scores_as_the_plain_rule_does(seed):
    bank = full_bank(GAME, 16, 4, (4, *GRID))
    states = walks(16, 16, seed=seed)[seed]
    states.yaw[-4:] += 60 + 30 * seed  # It turns in a room that has an entry.
    cameras, depth = jax.device_get(room_views(GAME, states, GRID))
    held = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), bank.entries)
    points = [points_of(GAME, *entry) for entry in zip(held.cameras, held.depth, strict=True)]
    want = plain_scores(GAME, points, points_of(GAME, cameras[:12], depth[:12]), cameras[12:], GRID)
    found = jax.jit(MemoryBank.retrieve, static_argnums=1)(bank, GAME, cameras[:12], depth[:12], cameras[12:])
    assert want.any()
    np.testing.assert_array_equal(found.scores.ravel(), want)


def test_no_frame_is_culled_that_lands_on_a_wanted_cell():
    rng = np.random.default_rng(0)
    states = walks(300, 1, seed=0)[:, 0].replace(pitch=rng.uniform(-60, 60, 300))
    cameras, depth = room_views(GAME, states, GRID)
    wanted = rng.random((40, *GRID)) < rng.choice([0.02, 0.05, 1], (40, 1, 1))

    @jax.jit
    def test(cameras, depth):
        boxes = z_buffers.bounds(GAME, cameras, depth)
        kept = jax.vmap(lambda *view: z_buffers.may_land(GAME, boxes, *view), out_axes=1)(cameras[:40], wanted)
        return kept, jax.vmap(lambda c, d: z_buffers.reproject(GAME, c[None], d[None], cameras[:40]))(cameras, depth)

    kept, buffers = jax.device_get(test(cameras, depth))
    lands = (np.isfinite(buffers) & wanted).any((2, 3))
    assert kept[lands].all()
    assert lands.any()
    assert kept.mean() < 0.4


def views(*poses):
    """Four frames from each of some x, y and yaw in one box room."""
    columns = np.array([[[x, y, 0, yaw, 0, 1]] * 4 for x, y, yaw in poses], np.float32)
    return room_views(GAME, PlayerState.from_columns(columns), (12, 16))


def bank_of(*rounds):
    """Each round has a block number and a pose for each of two owners."""
    bank = MemoryBank.empty(2, 4, (4, 12, 16))
    for blocks, poses in rounds:
        bank = jax.jit(MemoryBank.admit, static_argnums=1)(
            bank, GAME, Entry(np.array(blocks), *views(*poses)), np.zeros(2, int)
        )
    return bank


def chosen(bank, pose):
    """For a client who has just looked the other way."""
    cameras, depth = views((*pose[:2], pose[2] + 180), pose)
    found = jax.jit(retrieval.first_sights, static_argnums=0)(GAME, bank, Query(cameras[0], depth[0], cameras[1]))
    return np.transpose(found).tolist()


X, Y = ROOM[:2] / 2


@pytest.mark.parametrize("seed", range(5))
def test_from_anywhere_a_wall_is_first_read_from_the_oldest_view_of_it(seed):
    """Two owners saw it at once from afar, and later from just where the client now stands."""
    rng = np.random.default_rng(seed)
    here = X * rng.uniform(1, 1.6), Y * rng.uniform(0.7, 1.3), rng.uniform(-20, 20)
    bank = bank_of(([3, 3], [(X / 2, Y, 0), (X / 2, 1.1 * Y, 0)]), ([7, 9], [here, here]))
    assert chosen(bank, here)[0] == [0, 3, 0]


def test_a_memory_joins_the_first_sights_of_several_owners_with_the_oldest_in_front():
    bank = bank_of(([5, 2], [(X, Y, 55), (X, Y, -55)]), ([6, 6], [(X, Y, 180), (X, Y, 55)]))
    assert chosen(bank, (X, Y, 0)) == [[1, 2, 0], [0, 5, 0], [0, 5, 1], [0, 5, 2]]


def test_there_is_no_memory_of_what_nobody_has_seen():
    assert {row[0] for row in chosen(bank_of(([1, 1], [(X, Y, 180)] * 2)), (X, Y, 0))} == {NOTHING}


@pytest.mark.parametrize(("keeps_first", "kept"), [(True, {0, 1, 6}), (False, {5, 6, 7})])
def test_a_full_bank_can_keep_its_first_sights(keeps_first, kept):
    cameras, depth = views(*[(X, Y, yaw) for yaw in (0, 120, 0, 120, 0, 120, 240, 0)])
    local = LocalBank.empty(3, (4, 12, 16))
    store = jax.jit(functools.partial(LocalBank.store, keeps_first=keeps_first), static_argnums=1)
    for number in range(8):
        local = store(local, GAME, Entry(number, cameras[number], depth[number]))
    assert set(local.entries.block.tolist()) - {NOTHING} == kept
