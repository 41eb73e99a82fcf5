"""The window that a generator is shown: frame 0, a remembered block, the recent frames and the block to generate."""

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Array
from wc_jax.game import BLOCK
from wc_jax.world.frames import Controls, Frames, concatenate, take
from wc_jax.world.table import History, PlayerTable


class Remembered(flax.struct.PyTreeNode):
    """A block as another client needs it: the latents, and what its own player did."""

    latents: Array
    controls: Controls
    cameras: Array
    own: PlayerTable  # [4, ...]: that player's column, without history


def remembered(block: Frames, slot: Array) -> Remembered:
    own = take(block.players.replace(history=None), (slice(None), slot))
    return Remembered(block.latents, block.controls, block.cameras, own)


def memory_frames(first: Frames, slot: Array, block: Remembered) -> Frames:
    """The block as if the client in `slot` had played it, while the others stood unseen where they were in `first`."""
    idle = take(first.players, jnp.zeros(BLOCK, int))
    states, never = block.own.states, jnp.zeros(BLOCK, bool)
    own = block.own.replace(history=History(states[:, 3], states[:, 4], never, 0 * states[:, 0], states[:, :3]))
    players = jax.tree.map(lambda rows, row: rows.at[:, slot].set(row), idle.replace(substeps=0 * idle.substeps), own)
    return Frames(block.latents, block.controls, block.cameras, players, jnp.zeros(players.weapons.shape, bool))


def gather(
    first: Frames, memory: Frames | None, found: Array, recent: Frames, held: Array, target: Frames
) -> tuple[Frames, jax.Array]:
    """The window, and the position of the target in it.

    `memory` counts only if `found`, and only the last `held` frames of `recent` exist yet. The frames that exist come
    first and the padding last, so one shape serves all. Rotary positions and the control history then run over real
    frames only, and no block sees the padding.
    """
    room = len(recent.cameras)
    parts = [(first, True), (memory, found), (recent, jnp.arange(room) >= room - held), (target, True)]
    valid = jnp.concatenate([jnp.full(len(part.cameras), exists) for part, exists in parts if part is not None])
    frames = concatenate(*(part for part, _ in parts if part is not None))
    return take(frames, jnp.argsort(~valid, stable=True)), valid.sum() - BLOCK
