import jax
import numpy as np
import pytest

from wc_jax.bench.retrieval import plain_scores, points_of
from wc_jax.bench.workload import full_bank, room_views
from wc_jax.data.made_up import walks
from wc_jax.game import COUNTER_STRIKE as GAME
from wc_jax.world import z_buffers
from wc_jax.world.bank import MemoryBank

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
