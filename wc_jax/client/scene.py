"""A client's part of the scene state: the blocks that it stores, and the bank updates that it sends and receives."""

from typing import Literal

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Int

from wc_jax.arrays import Array
from wc_jax.client.block import Context
from wc_jax.client.depths import DepthCache
from wc_jax.client.window import MemoryBlock, memory_block
from wc_jax.game import Game
from wc_jax.world import bank
from wc_jax.world.bank import NOTHING, Entry, LocalBank, MemoryBank
from wc_jax.world.geometry import round_float16
from wc_jax.world.retrieval import Query

MemoryRule = Literal["on", "first", "holes", "own", "least", "recorded"]
"""How memory is stored and retrieved. `on` is the model's own rule, which is `first` or the paper's `holes`.

The others are ablations. `own` uses only the client's own entries, `least` retrieves the entry that fills the fewest
holes, and `recorded` stores the recording's latents in place of the generated ones.
"""


class SceneState(flax.struct.PyTreeNode):
    """A client's own entries with their latents, and its copy of everyone's cameras and depth."""

    local: LocalBank
    blocks: MemoryBlock  # [E, ...], in the places of `local`
    bank: MemoryBank


class BankUpdate(flax.struct.PyTreeNode):
    """What a client tells its peers about its local bank after a block."""

    entry: Entry  # Its block number is NOTHING if peers are not to use it.
    held: Int[Array, " E"]  # The numbers of the blocks that it can serve.


def latest_block(context: Context) -> MemoryBlock:
    """Returns the client's last block as it is stored and sent, with latents in float16."""
    block = memory_block(context.latest, context.info.slot)
    return block.replace(latents=block.latents.astype(jnp.float16))


def start(context: Context, *, owners: int, bound: int, grid: tuple[int, int]) -> SceneState:
    """Returns an empty scene state for `owners` clients, who each keep `bound` entries with depth on `grid`."""
    blocks = jax.tree.map(lambda x: jnp.zeros((bound + 1, *x.shape), x.dtype), latest_block(context))
    shape = len(context.latest.cameras), *grid
    return SceneState(LocalBank.empty(bound, shape), blocks, MemoryBank.empty(owners, bound, shape))


def _stored_depth(game: Game, depth: jax.Array) -> jax.Array:
    """Returns the depth [F, rows, columns] of each latent frame's last video frame, rounded to float16, 0 for sky."""
    depth = round_float16(depth[:, -1])
    return jnp.where(bank.has_surface(game, depth), depth, 0)


def query(game: Game, context: Context, depths: DepthCache, cameras: jax.Array) -> Query:
    """Returns what a rule of retrieval is told, given the next block's `cameras` [K, 4, 4]."""
    frames = len(depths.recent)
    return Query(context.recent.cameras[-frames:], _stored_depth(game, depths.alone(frames)), cameras)


def place_of(held: jax.Array, block: jax.Array) -> jax.Array:
    """Returns the index of the block number `block` in `held`, the numbers of the blocks in a local bank."""
    return (held == block).argmax()


def store(
    game: Game, scene: SceneState, context: Context, depths: DepthCache, *, keep: jax.Array, keeps_first: bool
) -> tuple[SceneState, BankUpdate]:
    """Stores the client's latest block if it is to `keep` it. Returns the new scene state and the bank update."""
    number = jnp.where(keep, context.blocks - 1, NOTHING)
    cameras = context.latest.cameras
    entry = Entry(number, cameras, _stored_depth(game, depths.alone(len(cameras))))
    place = scene.local.free_place
    blocks = jax.tree.map(lambda rows, row: rows.at[place].set(row), scene.blocks, latest_block(context))
    local = scene.local.store(game, entry, keeps_first=keeps_first)
    return SceneState(local, blocks, scene.bank), BankUpdate(entry, local.entries.block)


def receive(game: Game, scene: SceneState, context: Context, slots: jax.Array, updates: BankUpdate) -> SceneState:
    """Applies the bank `updates` [owners, ...] of the players in `slots`, the client's own among them.

    A peer's new entry is admitted only if that peer was alive throughout the block.
    """
    own = context.info.slot
    entry = updates.entry
    was_alive = context.latest.players.states.alive[:, slots].all(0) | (slots == own)
    is_held = (entry.block[:, None] == updates.held).any(1)
    entry = entry.replace(block=jnp.where(was_alive & is_held, entry.block, NOTHING))
    order = bank.arrival_order(context.blocks, slots, own)
    return scene.replace(bank=scene.bank.keep_only(updates.held).admit(game, entry, order))
