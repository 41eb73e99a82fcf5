"""One client: a pytree of fixed shapes, and the pure function that advances it by a block."""

import functools
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp

from wc_jax.arrays import Array
from wc_jax.client import window
from wc_jax.client.conditions import FieldMode, bind
from wc_jax.diffusion import samplers
from wc_jax.diffusion.unipc import Flow
from wc_jax.game import BLOCK
from wc_jax.models.generator import Generator, KVCache
from wc_jax.models.layers import Params
from wc_jax.spec import ModelSpec
from wc_jax.world.frames import Controls, Frames, Seat, Window, concatenate, state_cameras, take
from wc_jax.world.table import PlayerTable, with_history


class Client(flax.struct.PyTreeNode):
    seat: Seat
    key: Array
    blocks: Array  # The next block's number on the session's clock.
    kept: Array  # Blocks that it has made and kept.
    restarts: Array  # Blocks that were not finite, and were dropped.
    first: Frames  # Frame 0.
    recent: Frames  # The context, oldest first. Copies of frame 0 fill the room that is not used yet.
    latest: Frames  # The last block, as it was published and shown.


class Inputs(flax.struct.PyTreeNode):
    """What a client is told about its own next frames."""

    controls: Controls
    visible: Array  # [F, P]
    recorded: Array = None  # Latents, which only the ablation with recorded memory is given.


def block_solver(spec: ModelSpec) -> samplers.BlockSolver:
    if spec.distilled:
        return functools.partial(samplers.few_steps, spec.schedule)
    return functools.partial(samplers.many_steps, spec.schedule, steps=spec.sampling.solver_steps)


def _room(spec: ModelSpec, opening: bool) -> int:
    return max(spec.sampling.recent, BLOCK * (spec.sampling.opening_blocks - 1) * opening)


def _frames(spec: ModelSpec, seat: Seat, latents: jax.Array, inputs: Inputs, players: PlayerTable) -> Frames:
    cameras = state_cameras(spec.game, players.states[:, seat.slot])
    return Frames(latents, inputs.controls, cameras, players, inputs.visible)


def _noised(spec: ModelSpec, frames: Frames, key: jax.Array, shift: jax.Array | int = 0) -> Frames:
    """As context. The noise starts at frame number `shift`."""
    noise = jnp.roll(jax.random.normal(key, frames.latents.shape), shift, 0)
    return frames.replace(
        latents=samplers.as_context(spec.schedule, frames.latents, noise, spec.sampling.context_level)[0]
    )


def start(spec: ModelSpec, seed: int, seat: Seat, latent: jax.Array, inputs: Inputs, players: PlayerTable) -> Client:
    """A client at frame 0. The last three arguments cover that one frame."""
    first = _frames(spec, seat, latent, inputs, with_history(spec.game, players))
    recent, latest = (take(first, jnp.zeros(frames, int)) for frames in (_room(spec, opening=True), BLOCK))
    key = jax.random.fold_in(jax.random.key(seed), seat.slot)
    return Client(seat, key, jnp.zeros((), int), jnp.zeros((), int), jnp.zeros((), int), first, recent, latest)


def step(
    spec: ModelSpec,
    params: Params,
    prompt: jax.Array | None,
    client: Client,
    inputs: Inputs,
    players: PlayerTable,
    *,
    memory: tuple[window.Remembered, jax.Array] | None = None,
    opening: bool = False,
    field: FieldMode = "on",
    retest: Callable[[jax.Array], jax.Array] | None = None,
) -> Client:
    """Generates a block, given everyone's published states for it.

    `memory` is a fetched block, and whether there was one to fetch. An `opening` block sees the whole round so far,
    with the noise that each frame had when it was first context. That equals the growing cache on which the released
    model starts a round. `retest` says who is visible in the first step's estimate, for the later steps of a distilled
    model.
    """
    shape, room = spec.latent_shape, _room(spec, opening)
    players = with_history(spec.game, players, client.latest.players)
    target = _frames(spec, client.seat, jnp.zeros((BLOCK, *shape)), inputs, players)
    recent = take(client.recent, slice(-room, None))
    context_key, step_key = jax.random.split(jax.random.fold_in(client.key, client.blocks))
    # The context is noised before it is gathered, so that a memory block changes no other frame's noise.
    keys = jax.random.split(client.key if opening else context_key, 3)
    remembered, found = None, jnp.array(False)
    if memory is not None:
        block, found = memory[0].replace(latents=memory[0].latents.astype(jnp.float32)), memory[1]
        remembered = _noised(spec, window.memory_frames(client.first, client.seat.slot, block), keys[1])
    held = jnp.minimum(BLOCK * client.kept, room)
    first, recent = _noised(spec, client.first, keys[0]), _noised(spec, recent, keys[2], opening * (room - held))
    frames, position = window.gather(first, remembered, found, recent, held, target)
    if opening and not spec.conditioning.history_in_training:
        frames = frames.replace(players=frames.players.replace(history=None))

    def bound(frames: Frames) -> Generator:
        return bind(spec, params, prompt, take(Window(client.seat, frames), None), 0 if opening else position, field)

    generator, context = bound(frames), frames.latents[None, :-BLOCK]
    t = jnp.full(context.shape[:2], spec.schedule.seen(spec.sampling.context_level))
    if opening:  # Most of this window is padding, so only the blocks that exist are written.

        def write(_: int, cache: KVCache) -> KVCache:
            return generator.write(cache, jax.lax.dynamic_slice_in_dim(context, cache.length, BLOCK, 1), t[:, :BLOCK])

        cache = jax.lax.fori_loop(0, held // BLOCK, write, generator.prefill(context[:, :1], t[:, :1], spare=room))
    else:
        cache = generator.prefill(context, t).replace(length=position)

    def revise(estimate: jax.Array) -> Flow:
        assert retest is not None
        visible = jax.lax.dynamic_update_slice_in_dim(frames.visible, retest(estimate[0]), position, 0)
        return samplers.block_flow(bound(frames.replace(visible=visible)), cache)

    solve: Callable = block_solver(spec)
    noise = jax.random.normal(step_key, (len(spec.schedule.steps), 1, BLOCK, *shape))
    options = {"revise": revise} if retest and spec.distilled else {}
    latents, _ = solve(samplers.block_flow(generator, cache), noise, **options)

    latest = target.replace(latents=latents[0])
    recent = concatenate(take(client.recent, slice(BLOCK, None)), latest)
    return client.replace(blocks=client.blocks + 1, kept=client.kept + 1, recent=recent, latest=latest)
