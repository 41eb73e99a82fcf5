"""The rules that choose a client's memory: the K stored frames that it is shown beside its recent ones."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.world import bank, geometry, z_buffers
from wc_jax.world.bank import NOTHING, MemoryBank

_HIDDEN = 0.8  # A frame does not show a point if its own depth there is less than this fraction of the point's.
_NEVER = np.iinfo(np.int32).max


class Query(NamedTuple):
    """What a client has just seen, and where it is about to look."""

    recent_cameras: Float[jax.Array, "F 4 4"]
    recent_depth: Float[jax.Array, "F rows columns"]
    cameras: Float[jax.Array, "K 4 4"]


class Choice(NamedTuple):
    """Where each frame of a memory comes from. If there is no memory, `owner` and `block` are all `NOTHING`."""

    owner: Int[Array, " K"]  # An index into the bank's owners.
    block: Int[Array, " K"]  # The number of one of that owner's entries.
    frame: Int[Array, " K"]  # A frame of that entry.


Rule = Callable[[Game, MemoryBank, Query], Choice]
"""Chooses a memory. It runs under `jax.jit`."""


def most_holes(game: Game, memory: MemoryBank, query: Query, *, least: bool = False) -> Choice:
    """Chooses the whole block that shows the most of what the recent frames do not. That is the paper's rule."""
    found = memory.retrieve(game, *query, least=least)
    frames = len(query.cameras)
    return Choice(jnp.full(frames, found.owner), jnp.full(frames, found.block), jnp.arange(frames))


def _expected_depth(game: Game, query: Query, cameras: jax.Array, depth: jax.Array) -> jax.Array:
    """Returns the depth of the next block's last view, or NaN where nobody has seen anything.

    Where the recent frames leave a hole, it is the harmonic mean over the stored frames with `cameras` and `depth`. The
    nearest of so many predicted depths would be a stray point.
    """
    viewer = query.cameras[-1:]
    recent = bank.reproject(game, query.recent_cameras, query.recent_depth, viewer)[0]
    reproject = jax.vmap(functools.partial(z_buffers.reproject, game, viewers=viewer))
    stored = reproject(cameras[:, None], depth[:, None])[:, 0]
    return jnp.where(jnp.isfinite(recent), recent, jnp.isfinite(stored).sum(0) / (1 / stored).sum(0))


def _shows(game: Game, cameras: jax.Array, depth: jax.Array, points: jax.Array) -> jax.Array:
    """Returns whether each of the frames with `cameras` and `depth` shows each of `points` [n, 3], as [frames, n]."""
    projected = geometry.project(cameras[:, None], points, game.tan_half_fov)
    column, row = (x.astype(int) for x in projected.pixel(depth.shape[1:]))
    own = jnp.take_along_axis(jax.lax.collapse(depth, 1), row * depth.shape[2] + column, 1, mode="clip")
    return projected.in_view & (own > _HIDDEN * projected.depth - game.body_width)


def first_sights(game: Game, memory: MemoryBank, query: Query) -> Choice:
    """Chooses the frames in which the surfaces of the next view were first seen, with the oldest in front.

    Every patch of surface votes, with its area, for the oldest entry whose first frame shows it. Of equally old ones it
    takes the first owner's. So all clients who look at a surface are shown the same picture of it, wherever they stand.
    If fewer than K entries have a vote, the last of them gives further frames.
    """
    entries = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), memory.entries)
    cameras = entries.cameras[:, 0]
    depth = jnp.where(entries.block[:, None, None] == NOTHING, jnp.nan, entries.depth[:, 0])
    expected = _expected_depth(game, query, cameras, depth)
    points = z_buffers.back_project(query.cameras[-1], expected, np.array(game.tan_half_fov, np.float32))
    shows = _shows(game, cameras, depth, points.reshape(-1, 3))
    oldest = jnp.where(shows, entries.block[:, None], _NEVER).argmin(0)
    area = jnp.where(shows.any(0), jnp.square(expected.ravel()), 0)
    frames = len(query.cameras)
    votes, chosen = jax.lax.top_k(jax.ops.segment_sum(area, oldest, max(len(depth), frames)), frames)

    chosen = chosen[jnp.lexsort((chosen, entries.block[chosen], votes == 0))]
    rank = jnp.minimum(jnp.arange(frames), jnp.maximum((votes > 0).sum() - 1, 0))
    found = jnp.stack([chosen[rank] // memory.entries.block.shape[1], entries.block[chosen[rank]]])
    owner, block = jnp.where(votes[0] > 0, found, NOTHING)
    return Choice(owner, block, jnp.arange(frames) - rank)


RULES: dict[str, Rule] = {
    "holes": most_holes,
    "first": first_sights,
    "least": functools.partial(most_holes, least=True),
}
