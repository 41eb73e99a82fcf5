"""A client's share of the scene state: what it keeps, tells its peers, asks them for and serves them."""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.client.block import Client
from wc_jax.client.window import Remembered, remembered
from wc_jax.game import BLOCK, Game
from wc_jax.geometry import round_float16
from wc_jax.world import bank
from wc_jax.world.bank import NOTHING, Bank, Entry, Shelf

DepthOf = Callable[[jax.Array], jax.Array]
"""The depth [F, 4, rows, columns] of consecutive latent frames."""


class Scene(flax.struct.PyTreeNode):
    shelf: Shelf
    blocks: Remembered  # [E, ...], in the shelf's places
    bank: Bank
    recent_depth: jax.Array  # [F, rows, columns]


class Notice(flax.struct.PyTreeNode):
    """What a client publishes after a block."""

    entry: Entry  # Its block number is NOTHING if peers are not to use it.
    held: jax.Array  # [E]: the numbers of the blocks that it can serve


def _packed(client: Client) -> Remembered:
    block = remembered(client.latest, client.seat.slot)
    return block.replace(latents=block.latents.astype(jnp.float16))


def start(client: Client, owners: int, bound: int, recent: int, grid: tuple[int, int]) -> Scene:
    blocks = jax.tree.map(lambda x: jnp.zeros((bound + 1, *x.shape), x.dtype), _packed(client))
    return Scene(Shelf.empty(bound, grid), blocks, Bank.empty(owners, bound, grid), jnp.zeros((recent, *grid)))


def request(game: Game, scene: Scene, client: Client, cameras: jax.Array) -> bank.Retrieval:
    """Which block to fetch, for the next block's `cameras`."""
    return scene.bank.retrieve(game, client.recent.cameras[-len(scene.recent_depth) :], scene.recent_depth, cameras)


def place_of(held: jax.Array, block: jax.Array) -> jax.Array:
    """Where the owner of the entries `held` keeps a block that is asked for."""
    return (held == block).argmax()


def store(game: Game, depth_of: DepthOf, scene: Scene, client: Client, good: jax.Array) -> tuple[Scene, Notice]:
    """Shelves the client's latest block, if it is `good`."""

    def last_depth(latents: jax.Array) -> jax.Array:
        return round_float16(depth_of(latents)[:, -1])

    block, recent = client.latest, len(scene.recent_depth)
    depth = last_depth(block.latents)
    # The head sees each frame's neighbours, so a longer run gives other depths than its blocks do.
    recent_depth = depth if recent == BLOCK else last_depth(client.recent.latents[-recent:])
    entry = Entry(jnp.where(good, client.blocks - 1, NOTHING), block.cameras, depth)
    blocks = jax.tree.map(lambda rows, row: rows.at[scene.shelf.free_place].set(row), scene.blocks, _packed(client))
    shelf = scene.shelf.store(game, entry)
    return Scene(shelf, blocks, scene.bank, recent_depth), Notice(entry, shelf.entries.block)


def receive(game: Game, scene: Scene, client: Client, slots: jax.Array, notices: Notice) -> Scene:
    """Takes in the `notices` [owners, ...] of the players in `slots`, its own among them."""
    entry, own = notices.entry, client.seat.slot
    usable = (client.latest.players.alive[:, slots].all(0) | (slots == own)) & (
        entry.block[:, None] == notices.held
    ).any(1)
    copy = scene.bank.follow(notices.held, jnp.full(len(slots), client.blocks))
    entry = entry.replace(block=jnp.where(usable, entry.block, NOTHING))
    return scene.replace(bank=copy.admit(game, entry, bank.arrival_order(client.blocks, slots, own)))
