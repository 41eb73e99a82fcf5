"""The scene state: banks of generated blocks with their cameras and depth, retrieval from them, and eviction.

A block is identified by its owner and its number in the round. Its latents stay with the owner. A bank has room for E
entries of an owner, and a cell is one pixel of a depth map.
"""

import functools
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from wc_jax.arrays import Array
from wc_jax.game import Game
from wc_jax.world import z_buffers

NOTHING = -1
"""The block number of an empty place."""

DepthShape = tuple[int, int, int]
"""The shape of an entry's depth: [K, rows, columns]."""

_SURFACE_LIMIT = 0.95  # A fraction of the far distance. Anything beyond it is sky.
_RELATIVE_TOLERANCE = 0.05  # A fraction of the depth.
_MIN_TOLERANCE = 0.75  # In body widths.


class Entry(flax.struct.PyTreeNode):
    """What a bank knows of one block: its number, and the camera and depth of each of its latent frames."""

    block: Array
    cameras: Float[Array, "K 4 4"]
    depth: Float[Array, "K rows columns"]


def _empty(places: tuple[int, ...], shape: DepthShape) -> Entry:
    return Entry(jnp.full(places, NOTHING, int), jnp.zeros((*places, shape[0], 4, 4)), jnp.zeros((*places, *shape)))


def has_surface(game: Game, depth: jax.Array) -> jax.Array:
    """Returns which cells of `depth` show a surface, and so are neither empty nor sky."""
    return (depth > 0) & (depth < _SURFACE_LIMIT * game.far)


def tolerance(game: Game, depth: jax.Array) -> jax.Array:
    """Returns how far another depth may be from `depth` and still count as the same surface."""
    return jnp.maximum(_MIN_TOLERANCE * game.body_width, _RELATIVE_TOLERANCE * depth)


def surface(game: Game, depth: jax.Array) -> jax.Array:
    """Returns `depth` with NaN in the cells that show no surface."""
    return jnp.where(has_surface(game, depth), depth, jnp.nan)


def covered(game: Game, depth: jax.Array, buffer: jax.Array) -> jax.Array:
    """Returns which cells of `depth` show a surface that the z-buffer `buffer` also has, within the tolerance."""
    return has_surface(game, depth) & (jnp.abs(buffer - depth) <= tolerance(game, depth))


def reproject(game: Game, cameras: jax.Array, depth: jax.Array, viewers: jax.Array) -> jax.Array:
    """Reprojects the surfaces of frames with `cameras` and `depth` into `viewers`, as z-buffers [K, rows, columns]."""
    return z_buffers.reproject(game, cameras, surface(game, depth), viewers)


class LocalBank(flax.struct.PyTreeNode):
    """A client's own entries. It has one place more than its bound, to hold the newest entry until one is evicted."""

    entries: Entry  # [E, ...]
    buffers: Float[jax.Array, "E E K rows columns"]  # At [i, j], the z-buffers of entry i in entry j's cameras.

    @classmethod
    def empty(cls, bound: int, shape: DepthShape) -> "LocalBank":
        """Returns an empty bank that keeps up to `bound` entries, with depth of that `shape`."""
        return cls(_empty((bound + 1,), shape), jnp.full((bound + 1, bound + 1, *shape), jnp.inf, float))

    @property
    def free_place(self) -> jax.Array:
        """The index of an empty place. There is always one."""
        return self.entries.block.argmin()

    def covered_fractions(self, game: Game, *, by_older: bool = False) -> jax.Array:
        """Returns the fraction [E] of each entry's surface that the other entries cover, or only the older ones.

        It is 0 for an empty place.
        """
        blocks = self.entries.block
        held = blocks != NOTHING
        depth = self.entries.depth
        others = held[:, None] & (blocks[:, None] < blocks if by_older else ~jnp.eye(len(held), dtype=bool))

        def nearer(union: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return jnp.minimum(union, jnp.where(row[0][:, None, None, None], row[1], jnp.inf)), None

        # On a CPU this is several times as fast as a reduction over the first axis.
        union, _ = jax.lax.scan(nearer, jnp.full_like(depth, jnp.inf), (others, self.buffers), unroll=13)
        surface = jnp.maximum(has_surface(game, depth).sum((1, 2, 3)), 1)
        return held * covered(game, depth, union).sum((1, 2, 3)) / surface

    def store(self, game: Game, new: Entry, *, keeps_first: bool = False) -> "LocalBank":
        """Returns the bank with `new` in its free place, unless `new` shows no surface.

        If that exceeds the bound, it evicts the entry that the others cover best, and of equal ones the oldest. With
        `keeps_first`, only older entries count and the newest of equal ones goes, so a surface's first sight stays.
        """
        place = self.free_place
        new = _if_surface(game, new)
        entries = jax.tree.map(lambda rows, row: rows.at[place].set(row), self.entries, new)
        in_theirs = jax.vmap(lambda entry: reproject(game, new.cameras, new.depth, entry.cameras))(entries)
        in_its_own = jax.vmap(lambda entry: reproject(game, entry.cameras, entry.depth, new.cameras))(entries)
        local = LocalBank(entries, self.buffers.at[place].set(in_theirs).at[:, place].set(in_its_own))
        fractions = local.covered_fractions(game, by_older=keeps_first)
        evicted = jnp.lexsort((-entries.block if keeps_first else entries.block, -fractions))[0]
        blocks = jnp.where((entries.block != NOTHING).all(), entries.block.at[evicted].set(NOTHING), entries.block)
        return local.replace(entries=entries.replace(block=blocks))


def _if_surface(game: Game, entry: Entry) -> Entry:
    """Marks `entry` as empty if it shows no surface."""
    return entry.replace(block=jnp.where(has_surface(game, entry.depth).any(), entry.block, NOTHING))


class Retrieval(NamedTuple):
    """The entry that `MemoryBank.retrieve` chose, and the counts behind the choice."""

    owner: jax.Array  # The owner's index in the bank, or NOTHING if no entry was chosen.
    block: jax.Array
    scores: Int[jax.Array, "owners E"]  # The number of holes that each entry fills.
    missing: jax.Array  # The number of holes.


class MemoryBank(flax.struct.PyTreeNode):
    """A client's copy of every owner's entries, its own among them."""

    entries: Entry  # [owners, E, ...], with a depth of NaN where there is no surface
    order: Int[jax.Array, "owners E"]  # Of equally good entries for one block, the highest wins.
    boxes: Float[jax.Array, "owners E K 2 3"]  # The bounding box of each frame's points.

    @classmethod
    def empty(cls, owners: int, places: int, shape: DepthShape) -> "MemoryBank":
        """Returns an empty bank with `places` entries for each owner, and depth of that `shape`."""
        return cls(
            _empty((owners, places), shape),
            jnp.zeros((owners, places), int),
            jnp.zeros((owners, places, shape[0], 2, 3)),
        )

    def admit(self, game: Game, new: Entry, order: jax.Array) -> "MemoryBank":
        """Stores the entries `new` [owners, ...], one for each owner. Each replaces its owner's oldest if need be."""
        new = jax.vmap(lambda entry: _if_surface(game, entry))(new)
        blocks = self.entries.block
        place = jnp.arange(len(blocks)), jnp.where(new.block != NOTHING, blocks.argmin(1), blocks.shape[1])
        new = new.replace(depth=surface(game, new.depth))
        boxes = jax.vmap(functools.partial(z_buffers.bounds, game))(new.cameras, new.depth)
        return jax.tree.map(lambda rows, row: rows.at[place].set(row, mode="drop"), self, MemoryBank(new, order, boxes))

    def keep_only(self, held: jax.Array) -> "MemoryBank":
        """Drops the entries whose block numbers are not in their owner's list `held` [owners, n]."""
        blocks = self.entries.block
        kept = (blocks[..., None] == held[:, None]).any(-1)
        return self.replace(entries=self.entries.replace(block=jnp.where(kept, blocks, NOTHING)))

    def retrieve(
        self, game: Game, recent_cameras: jax.Array, recent_depth: jax.Array, cameras: jax.Array, *, least: bool = False
    ) -> Retrieval:
        """Returns the entry that fills the most holes in the views of the next block's `cameras`.

        A hole is a cell on which no point of the recent frames lands when they are reprojected. An entry fills it if it
        has a point there that no other entry hides. `least` is an ablation that picks the entry that fills the fewest.
        """
        missing = jnp.isinf(reproject(game, recent_cameras, recent_depth, cameras))
        entries, boxes = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (self.entries, self.boxes))
        held = entries.block != NOTHING

        def culled() -> jax.Array:
            pairs = jax.vmap(functools.partial(z_buffers.may_land, game, boxes), out_axes=-1)(cameras, missing)
            return z_buffers.reproject_pairs(game, entries.cameras, entries.depth, cameras, pairs & held[:, None, None])

        def whole() -> jax.Array:
            buffers = jax.vmap(lambda entry: reproject(game, entry.cameras, entry.depth, cameras))(entries)
            return jnp.where(held[:, None, None, None], buffers, jnp.inf)

        # The culled loop has a dynamic length, so a GPU would wait for its host in every iteration.
        buffers = jax.lax.platform_dependent(cuda=whole, default=culled)
        nearest = buffers.min(0)
        scores = (missing & jnp.isfinite(buffers) & (buffers <= nearest + tolerance(game, nearest))).sum((1, 2, 3))
        merit = held * (1 + missing.size - scores) if least else scores
        best = jnp.lexsort((self.order.ravel(), entries.block, merit))[-1]
        owner, block = jnp.where(
            merit[best] > 0, jnp.stack([best // self.order.shape[1], entries.block[best]]), NOTHING
        )
        return Retrieval(owner, block, scores.reshape(self.order.shape), missing.sum())


def arrival_order(now: jax.Array, slots: jax.Array, own_slot: jax.Array) -> jax.Array:
    """Returns the `MemoryBank.order` of entries that arrive from the players in `slots` before block `now`.

    Later arrivals win, then peers over the client itself, and then higher slots.
    """
    return (now << 8) + jnp.where(slots == own_slot, 0, 1 + slots)
