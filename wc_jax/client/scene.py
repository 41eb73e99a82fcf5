"""A client's share of the scene state: what it keeps, tells its peers, asks them for and serves them."""

from typing import Literal

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Array
from wc_jax.client.block import Client
from wc_jax.client.depths import Depths
from wc_jax.client.window import Remembered, remembered
from wc_jax.game import BLOCK, Game
from wc_jax.geometry import round_float16
from wc_jax.world import bank
from wc_jax.world.bank import NOTHING, Bank, Entry, Shelf

MemoryRule = Literal["on", "own", "least", "recorded"]
"""The last three are ablations: only own entries; the entry that covers least; recorded latents in the entries."""


class Scene(flax.struct.PyTreeNode):
    shelf: Shelf
    blocks: Remembered  # [E, ...], in the shelf's places
    bank: Bank


class Notice(flax.struct.PyTreeNode):
    """What a client publishes after a block."""

    entry: Entry  # Its block number is NOTHING if peers are not to use it.
    held: Array  # [E]: the numbers of the blocks that it can serve


def packed(client: Client) -> Remembered:
    block = remembered(client.latest, client.seat.slot)
    return block.replace(latents=block.latents.astype(jnp.float16))


def start(client: Client, owners: int, bound: int, grid: tuple[int, int]) -> Scene:
    blocks = jax.tree.map(lambda x: jnp.zeros((bound + 1, *x.shape), x.dtype), packed(client))
    return Scene(Shelf.empty(bound, grid), blocks, Bank.empty(owners, bound, grid))


def _kept(game: Game, depth: jax.Array) -> jax.Array:
    """Of each latent frame's last picture, as messages hold it: in float16, and 0 where there is no surface."""
    depth = round_float16(depth[:, -1])
    return jnp.where(bank.has_surface(game, depth), depth, 0)


def request(
    game: Game, scene: Scene, client: Client, depths: Depths, cameras: jax.Array, least: bool
) -> bank.Retrieval:
    """Which block to fetch, for the next block's `cameras`."""
    frames = len(depths.recent)
    return scene.bank.retrieve(game, client.recent.cameras[-frames:], _kept(game, depths.alone(frames)), cameras, least)


def place_of(held: jax.Array, block: jax.Array) -> jax.Array:
    """Where the owner of the entries `held` keeps a block that is asked for."""
    return (held == block).argmax()


def store(game: Game, scene: Scene, client: Client, depths: Depths, good: jax.Array) -> tuple[Scene, Notice]:
    """Shelves the client's latest block, if it is `good`."""
    entry = Entry(jnp.where(good, client.blocks - 1, NOTHING), client.latest.cameras, _kept(game, depths.alone(BLOCK)))
    blocks = jax.tree.map(lambda rows, row: rows.at[scene.shelf.free_place].set(row), scene.blocks, packed(client))
    shelf = scene.shelf.store(game, entry)
    return Scene(shelf, blocks, scene.bank), Notice(entry, shelf.entries.block)


def receive(game: Game, scene: Scene, client: Client, slots: jax.Array, notices: Notice) -> Scene:
    """Takes in the `notices` [owners, ...] of the players in `slots`, its own among them."""
    entry, own = notices.entry, client.seat.slot
    usable = (client.latest.players.alive[:, slots].all(0) | (slots == own)) & (
        entry.block[:, None] == notices.held
    ).any(1)
    copy = scene.bank.follow(notices.held, jnp.full(len(slots), client.blocks))
    entry = entry.replace(block=jnp.where(usable, entry.block, NOTHING))
    return scene.replace(bank=copy.admit(game, entry, bank.arrival_order(client.blocks, slots, own)))
