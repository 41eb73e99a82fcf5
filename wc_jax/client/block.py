"""The frames that a client keeps, as a pytree of fixed shapes, and the pure function that generates its next block."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Array
from wc_jax.client import window
from wc_jax.diffusion import samplers
from wc_jax.diffusion.unipc import Flow
from wc_jax.models.conditions import FieldMode, bind
from wc_jax.models.generator import Generator, KVCache
from wc_jax.models.layers import Params
from wc_jax.models.spec import ModelSpec
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames, PlayerInfo, Window, concatenate, take
from wc_jax.world.table import PlayerTable, with_history


class Context(flax.struct.PyTreeNode):
    """What a client carries from one block to the next for its generator."""

    info: PlayerInfo
    key: Array
    blocks: Array  # The next block's number on the session's clock.
    kept: Array  # The number of blocks that it has generated and kept.
    restarts: Array  # The number of blocks that were dropped because they were not finite.
    first: Frames  # Frame 0.
    recent: Frames  # Oldest first. Copies of frame 0 fill the room that is not used yet.
    latest: Frames  # The last block, as it was published and shown.


class PlayerInputs(flax.struct.PyTreeNode):
    """A client's inputs for its own next frames."""

    controls: Controls
    visible: Array  # [F, P]. The closed loop ignores it, and judges visibility from depth.
    recorded: Array = None  # The recording's latents, which only the ablation with recorded memory is given.


class Prefill(NamedTuple):
    """The part of a block's work that is kept if the block is generated again with other controls."""

    cache: KVCache
    anchor: jax.Array  # [4, 4]: the camera to which the cached frames' rays are relative


def block_solver(spec: ModelSpec) -> samplers.BlockSolver:
    """Returns the few-step sampler for a distilled model, and UniPC for any other."""
    if spec.distilled:
        return functools.partial(samplers.sample_distilled, spec.schedule)
    return functools.partial(samplers.sample_unipc, spec.schedule, steps=spec.sampling.solver_steps)


def _recent_frames(spec: ModelSpec, *, opening: bool) -> int:
    """Returns the room for recent frames in a window. An opening block needs enough for all blocks before it."""
    whole_opening = spec.block * (spec.sampling.opening_blocks - 1)
    return max(spec.sampling.recent, whole_opening) if opening else spec.sampling.recent


def _frames(spec: ModelSpec, info: PlayerInfo, latents: jax.Array, inputs: PlayerInputs, table: PlayerTable) -> Frames:
    return Frames(latents, inputs.controls, table.states[:, info.slot].camera(spec.game), table, inputs.visible)


def _noised(spec: ModelSpec, frames: Frames, key: jax.Array, *, shift: jax.Array | int = 0) -> Frames:
    """Noises latents to the context's timestep.

    `shift` rolls the noise, so that a frame keeps its sample from one opening block to the next.
    """
    noise = jnp.roll(jax.random.normal(key, frames.latents.shape), shift, 0)
    latents, _ = samplers.as_context(spec.schedule, frames.latents, noise, spec.sampling.context_level)
    return frames.replace(latents=latents)


def start(
    spec: ModelSpec, info: PlayerInfo, latent: jax.Array, inputs: PlayerInputs, table: PlayerTable, *, seed: int
) -> Context:
    """Returns the context at frame 0, which `latent`, `inputs` and `table` describe."""
    chex.assert_shape(latent, (1, *spec.latent_shape))
    first = _frames(spec, info, latent, inputs, with_history(spec.game, table))
    return Context(
        info,
        key=jax.random.fold_in(jax.random.key(seed), info.slot),
        blocks=jnp.zeros((), int),
        kept=jnp.zeros((), int),
        restarts=jnp.zeros((), int),
        first=first,
        recent=take(first, jnp.zeros(_recent_frames(spec, opening=True), int)),
        latest=take(first, jnp.zeros(spec.block, int)),
    )


def _prefill(spec: ModelSpec, generator: Generator, latents: jax.Array, length: jax.Array, *, opening: bool) -> KVCache:
    """Returns the KV cache of a window's first `length` frames. The rest of `latents` [1, F, H, W, C] is padding."""
    t = jnp.full(latents.shape[:2], spec.schedule.model_timestep(spec.sampling.context_level))
    if not opening:
        return generator.prefill(latents, t).replace(length=length)

    # Most of an opening block's window is padding, so only the blocks that exist are written.
    def write(_: int, cache: KVCache) -> KVCache:
        return generator.write(
            cache, jax.lax.dynamic_slice_in_dim(latents, cache.length, spec.block, 1), t[:, : spec.block]
        )

    cache = generator.prefill(latents[:, :1], t[:, :1], spare=_recent_frames(spec, opening=True))
    return jax.lax.fori_loop(0, (length - 1) // spec.block, write, cache)


def step(
    spec: ModelSpec,
    params: Params,
    context: Context,
    inputs: PlayerInputs,
    table: PlayerTable,
    *,
    prompt: jax.Array | None = None,
    memory: tuple[window.MemoryBlock, jax.Array] | None = None,
    opening: bool = False,
    field: FieldMode = "on",
    retest: Callable[[jax.Array], jax.Array] | None = None,
    prefill: Prefill | None = None,
) -> tuple[Context, Prefill]:
    """Generates a block. Returns the context with that block as its `latest`, and the block's `Prefill`.

    Args:
        spec: The model.
        params: Its weights.
        context: The client's frames so far.
        inputs: Its own controls for the block.
        table: What every player has published for the block.
        prompt: The embedded prompt, if the model has cross-attention.
        memory: A retrieved block, and whether there was one to retrieve.
        opening: Whether the block attends to the whole round so far, in which each frame keeps the noise that it
            first had as context. That equals the growing KV cache on which the released model starts a round.
        field: Whether the player state field is drawn as usual, or as one of the ablations.
        retest: Returns who is visible [K, P] in the first step's prediction, for the later steps of a distilled model.
        prefill: That of an earlier version of this block. The noise is the same too.
    """
    chex.assert_tree_shape_prefix((inputs, table), (spec.block,))
    info = context.info
    room = _recent_frames(spec, opening=opening)
    table = with_history(spec.game, table, context.latest.players)
    target = _frames(spec, info, jnp.zeros((spec.block, *spec.latent_shape)), inputs, table)

    # The context is noised before it is gathered, so that a memory block changes no other frame's noise.
    context_key, step_key = jax.random.split(jax.random.fold_in(context.key, context.blocks))
    first_key, memory_key, recent_key = jax.random.split(context.key if opening else context_key, 3)
    memory_frames = None
    has_memory = jnp.array(False)
    if memory is not None:
        block, has_memory = memory
        block = block.replace(latents=block.latents.astype(jnp.float32))
        memory_frames = _noised(spec, window.memory_frames(context.first, info.slot, block), memory_key)
    held = jnp.minimum(spec.block * context.kept, room)
    first = _noised(spec, context.first, first_key)
    recent = _noised(spec, take(context.recent, slice(-room, None)), recent_key, shift=room - held if opening else 0)
    frames, position = window.gather(first, memory_frames, recent, target, has_memory=has_memory, held=held)
    if opening and not spec.conditioning.history_in_training:
        frames = frames.replace(players=frames.players.replace(history=None))

    anchor = prefill.anchor if prefill else frames.cameras[0 if opening else position]

    def bound(frames: Frames, only: jax.Array | None) -> Generator:
        batch = take(Window(info, frames), None)
        seen = len(frames.cameras) - spec.block
        return bind(spec, params, prompt, batch, anchor=anchor, field=field, seen=seen, only=only)

    generator = bound(frames, position if prefill else None)
    context_latents = frames.latents[None, : -spec.block]
    prefill = prefill or Prefill(_prefill(spec, generator, context_latents, position, opening=opening), anchor)
    cache = generator.in_place(prefill.cache)

    def revise(estimate: jax.Array) -> Flow:
        assert retest is not None
        visible = jax.lax.dynamic_update_slice_in_dim(frames.visible, retest(estimate[0]), position, 0)
        return samplers.block_flow(bound(frames.replace(visible=visible), position), cache)

    solve: Callable = block_solver(spec)
    noise = jax.random.normal(step_key, (len(spec.schedule.steps), 1, spec.block, *spec.latent_shape))
    options = {"revise": revise} if retest and spec.distilled else {}
    latents, _ = solve(samplers.block_flow(generator, cache), noise, **options)

    latest = target.replace(latents=latents[0])
    recent = concatenate(take(context.recent, slice(spec.block, None)), latest)
    return context.replace(blocks=context.blocks + 1, kept=context.kept + 1, recent=recent, latest=latest), prefill
