"""Generates a batch of recorded windows block by block, by a client's own rule. Training rolls out with this."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.arrays import Latents
from wc_jax.client import carrying, denoising
from wc_jax.client.carrying import Prefill
from wc_jax.client.opening import GrowingWindow
from wc_jax.client.window import Memory, Noise, Shown, SlidingWindow
from wc_jax.diffusion.samplers import BlockSolver
from wc_jax.models.generator import Generator
from wc_jax.models.kv_cache import KVCache
from wc_jax.models.spec import ModelConfig
from wc_jax.world.frames import Window, take

Bind = Callable[..., Generator]
"""`wc_jax.models.conditions.bind` with its model given. It takes a batch, its context and an `anchor`."""

Draw = Callable[[SlidingWindow, jax.Array], Noise]
"""Takes a block's rule and its number, and returns its noise, with B in front."""


class Blocks(NamedTuple):
    """Some consecutive blocks of a window. Gradients need a number of them that is not traced."""

    first: jax.Array | int
    length: jax.Array | int


class Rollout(NamedTuple):
    """Whole windows, which begin with the given frame 0."""

    latents: Latents
    inputs: Latents  # What each block's last denoising step was given.


def as_clients_draw(keys: jax.Array, shape: tuple[int, ...]) -> Draw:
    """Returns the noise of clients that have these `keys` [B], for latent frames of `shape`."""
    return lambda rule, number: jax.vmap(lambda key: rule.noise(key, number, shape))(keys)


def _shown(rule: SlidingWindow, batch: Window, number: jax.Array, noise: Noise, memory: Memory | None) -> Shown:
    """Returns the windows of block `number`. Copies of frame 0 fill the room that is not used yet."""
    start = 1 + rule.model.block * number
    recent = jnp.maximum(start + jnp.arange(-rule.room, 0), 0)
    target = start + jnp.arange(rule.model.block)
    held = jnp.minimum(start - 1, rule.room)

    def show(window: Window, noise: Noise, memory: Memory | None) -> Shown:
        first = window.replace(frames=take(window.frames, slice(1)))
        return rule.show(first, take(window.frames, recent), take(window.frames, target), held, noise, memory)

    shared = Shown._make([0, 0, None, None])  # All windows have one position and anchor.
    return jax.vmap(show, (0, 0, (0, None) if memory else None), shared)(batch, noise, memory)


def roll_out(
    model: ModelConfig,
    bind: Bind,
    solve: BlockSolver,
    batch: Window,
    draw: Draw,
    *,
    memory: Callable[[jax.Array], Memory] | None = None,
    opening_blocks: int | None = None,
    keeps_cache: bool = True,
    blocks: Blocks | None = None,
) -> Rollout:
    """Generates all frames of `batch` but frame 0, whose latents are the only ones that are read.

    No gradient flows from a block into the latents of earlier ones.

    Args:
        memory: Takes a block's number. Returns each window's memory block, and whether all of them count.
        opening_blocks: Replaces the model's own number of them.
        keeps_cache: Whether opening blocks add to one KV cache. That is quicker, but has no gradient.
        blocks: Generates only these, none as an opening block, and reads all latents before them.
    """
    block = model.block
    first = batch.frames.latents[:, :1]
    count = (batch.frames.latents.shape[1] - 1) // block
    opening = model.sampling.opening_blocks if opening_blocks is None else opening_blocks
    opening = 0 if blocks else min(opening, count)

    def show(rule: SlidingWindow, latents: Latents, number: jax.Array, retrieved: jax.Array) -> tuple[Shown, Noise]:
        noise = draw(rule, number)
        so_far = batch.replace(frames=batch.frames.replace(latents=jax.lax.stop_gradient(latents)))
        return _shown(rule, so_far, number, noise, memory(retrieved) if memory else None), noise

    def prepare(rule: SlidingWindow, latents: Latents, number: jax.Array) -> tuple[Generator, Shown, Noise]:
        shown, noise = show(rule, latents, number, number)
        return bind(shown.window, denoising.context_of(shown), anchor=shown.anchor), shown, noise

    def denoise(done: Rollout, number: jax.Array, generator: Generator, cache: KVCache, noise: Noise) -> tuple:
        *results, cache = denoising.denoise(generator, cache, solve, noise.steps)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=1 + block * number, axis=1)
        return Rollout._make(map(write, done, results)), cache

    def advance(rule: SlidingWindow, carry: tuple[Rollout, KVCache | None], number: jax.Array) -> tuple:
        done, earlier = carry
        generator, shown, noise = prepare(rule, done.latents, number)
        done, cache = denoise(done, number, generator, denoising.prefill(generator, shown, earlier), noise)
        return done, None if earlier is None else cache

    def carry_on(index: jax.Array, carry: tuple[Rollout, Prefill]) -> tuple[Rollout, Prefill]:
        """Prefills in the same blocks as the client in slot 0 does."""
        done, earlier = carry
        number = start + index
        prefilled = jnp.maximum(number - number % model.sampling.prefill_every, start)
        shown, noise = show(sliding, done.latents, number, prefilled)
        prefill = carrying.carried_on(bind, sliding, shown, earlier, number, number == prefilled)
        generator = bind(shown.window, denoising.context_of(shown), anchor=prefill.anchor, only=shown.position)
        done, cache = denoise(done, number, generator, prefill.cache, noise)
        return done, prefill._replace(cache=cache)

    is_given = jnp.arange(batch.frames.latents.shape[1]) <= (block * blocks.first if blocks else 0)
    done = Rollout._make([jnp.where(is_given[:, None, None, None], batch.frames.latents, first)] * 2)
    if opening:
        growing = GrowingWindow(model, block * (opening - 1))
        cache = None
        if keeps_cache and opening > 1:
            generator, shown, _ = prepare(growing, done.latents, jnp.array(0))
            cache = generator.prefill(denoising.context_of(shown)[:, :1], shown.timesteps[:, :1], spare=growing.room)
        done, _ = jax.lax.fori_loop(0, opening, lambda n, carry: advance(growing, carry, n), (done, cache))
    sliding = SlidingWindow(model, model.sampling.recent)
    start, length = blocks or (opening, count - opening)
    if opening == count:
        return done
    if not model.carries_cache:
        return jax.lax.fori_loop(0, length, lambda n, carry: advance(sliding, carry, start + n), (done, None))[0]
    shown, _ = show(sliding, done.latents, *jnp.zeros(2, int))
    return jax.lax.fori_loop(0, length, carry_on, (done, Prefill.blank(lambda: carrying.anew(bind, shown)[1])))[0]
