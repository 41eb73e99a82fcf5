"""The window that a generator is shown: frame 0, a memory block, the recent frames and the block to generate."""

import dataclasses
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Float

from wc_jax.arrays import Array
from wc_jax.models.spec import ModelConfig
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames, Window, concatenate, take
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


def gather(*parts: tuple[Frames, Array | bool]) -> tuple[Frames, jax.Array]:
    """Joins `parts`, each with flags for which of its frames exist. Returns them with those first, and their number."""
    exists = jnp.concatenate([jnp.full(len(part.latents), flags) for part, flags in parts])
    return take(concatenate(*(part for part, _ in parts)), jnp.argsort(~exists, stable=True)), exists.sum()


Memory = tuple[MemoryBlock, Array | bool]
"""A retrieved block, and whether there was one to retrieve."""


class Noise(NamedTuple):
    """The random draws of one block: for its denoising steps, and for each part of its context."""

    steps: Float[jax.Array, "steps K H W C"]
    first: Float[jax.Array, "1 H W C"] | None  # With None, frame 0 stays clean.
    memory: Float[jax.Array, "K H W C"] | None
    recent: Float[jax.Array, "room H W C"]


class Shown(NamedTuple):
    """A window as the generator is shown it. The frames that exist come first, and the padding last.

    So one shape serves every block, RoPE and the control history run over real frames only, and no block sees padding.
    """

    window: Window  # The context's latents are noised.
    timesteps: Float[jax.Array, " G"]  # Of the G frames that are context in a full window.
    position: jax.Array  # The index of the block's first frame.
    anchor: jax.Array  # The index of the frame to whose camera the rays are relative.


@dataclasses.dataclass(frozen=True)
class SlidingWindow:
    """The rule by which a block is shown frame 0, any memory block and the last `room` frames, all freshly noised."""

    model: ModelConfig
    room: int

    def noise(self, key: jax.Array, number: jax.Array, shape: tuple[int, ...]) -> Noise:
        """Returns the draws of block `number`, for latent frames of `shape`."""
        context_key, step_key = jax.random.split(jax.random.fold_in(key, number))
        block = self.model.block
        keys = step_key, *jax.random.split(self._context_key(key, context_key), 3)
        frames = (len(self.model.schedule.steps), block), (1,), (block,), (self.room,)
        return Noise._make(jax.random.normal(key, (*n, *shape)) for key, n in zip(keys, frames, strict=True))

    def _context_key(self, of_round: jax.Array, of_block: jax.Array) -> jax.Array:
        return of_block

    def _noised(self, frames: Frames, noise: jax.Array | None) -> Frames:
        level = self.model.sampling.context_level
        if noise is None or not level:
            return frames
        return frames.replace(latents=self.model.schedule.add_noise(frames.latents, noise, level))

    def show(
        self, first: Window, recent: Frames, target: Frames, held: jax.Array, noise: Noise, memory: Memory | None
    ) -> Shown:
        """Returns the window of the block `target`. Only the last `held` frames of `recent` exist yet."""
        # The context is noised before it is gathered, so that a memory block changes no other frame's noise.
        parts: list[tuple[Frames, Array | bool]] = [(self._noised(first.frames, noise.first), True)]
        if memory is not None:
            block, has_memory = memory
            block = block.replace(latents=block.latents.astype(jnp.float32))
            parts.append((self._noised(memory_frames(first.frames, first.info.slot, block), noise.memory), has_memory))
        parts += [(self._noised(recent, noise.recent), jnp.arange(self.room) >= self.room - held), (target, True)]

        frames, count = gather(*parts)
        position = count - self.model.block
        timestep = self.model.schedule.model_timestep(self.model.sampling.context_level)
        timesteps = jnp.full(len(frames.latents) - self.model.block, timestep)
        if noise.first is None:
            timesteps = timesteps.at[0].set(0)
        return Shown(first.replace(frames=frames), timesteps, position, anchor=position)
