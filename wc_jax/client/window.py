"""The window that a generator is shown: frame 0, a memory block, the recent frames and the block to generate."""

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Array
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames, concatenate, take
from wc_jax.world.table import History, PlayerTable


class MemoryBlock(flax.struct.PyTreeNode):
    """A stored block as it is sent to another client: its latents, and what the player who generated it did."""

    latents: Array
    controls: Controls
    cameras: Array
    own: PlayerTable  # [K]: that player's rows of the player table, without history


def memory_block(block: Frames, slot: Array) -> MemoryBlock:
    """Returns what is kept of a `block` that the player in `slot` has made."""
    own = take(block.players.replace(history=None), (slice(None), slot))
    return MemoryBlock(block.latents, block.controls, block.cameras, own)


def memory_frames(first: Frames, slot: Array, block: MemoryBlock) -> Frames:
    """Returns `block` as if the client in `slot` had played it, while the others stood unseen as in frame 0."""
    count = len(block.own.weapons)
    idle = take(first.players, jnp.zeros(count, int))
    idle = idle.replace(ticks=jax.tree.map(jnp.zeros_like, idle.ticks))
    states = block.own.states
    history = History(states.yaw, states.pitch, jnp.zeros(count, bool), jnp.zeros(count), states.position)
    players = jax.tree.map(lambda rows, row: rows.at[:, slot].set(row), idle, block.own.replace(history=history))
    return Frames(block.latents, block.controls, block.cameras, players, jnp.zeros(players.weapons.shape, bool))


def gather(
    first: Frames, memory: Frames | None, recent: Frames, target: Frames, *, has_memory: Array, held: Array
) -> tuple[Frames, jax.Array]:
    """Returns the window, and the position of the target in it.

    `memory` counts only with `has_memory`, and only the last `held` frames of `recent` exist yet. The frames that exist
    come first and the padding last, so one shape serves all. RoPE and the control history then run over real frames
    only, and no block sees the padding.
    """
    room = len(recent.cameras)
    parts = [(first, True), (memory, has_memory), (recent, jnp.arange(room) >= room - held), (target, True)]
    valid = jnp.concatenate([jnp.full(len(part.cameras), exists) for part, exists in parts if part is not None])
    frames = concatenate(*(part for part, _ in parts if part is not None))
    return take(frames, jnp.argsort(~valid, stable=True)), valid.sum() - len(target.cameras)
