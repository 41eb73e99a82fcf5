"""Samplers for a block, a run of blocks and a whole window. The denoiser and all noise are arguments."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from wc_jax.diffusion import unipc
from wc_jax.diffusion.schedule import Schedule
from wc_jax.diffusion.unipc import Flow


class Denoiser(Protocol):
    """A flow model bound to one window's conditions, such as `wc_jax.models.generator.Generator`."""

    @property
    def frames_per_block(self) -> int:
        """The number of latent frames in a block."""

    def bidirectional(self, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of a whole window, in which every frame attends to every other."""

    def teacher_forced(self, context: jax.Array, context_t: jax.Array, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of `x`, each block of which attends to itself and to the earlier blocks of `context`."""

    def prefill(self, x: jax.Array, t: jax.Array, *, spare: int = 0) -> Any:
        """Returns the KV cache of a window's first frames, with room for `spare` more."""

    def cached(self, cache: Any, x: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the flow of the block that follows the cached frames."""

    def write(self, cache: Any, x: jax.Array, t: jax.Array) -> Any:
        """Returns the KV cache with the block `x` appended."""

    def in_place(self, cache: Any) -> Any:
        """Returns the KV cache in a form whose memory all the denoising steps of a block share."""
        return cache

    def frozen(self, cache: Any) -> Any:
        """Undoes `in_place`."""
        return cache


BlockSolver = Callable[[Flow, jax.Array], tuple[jax.Array, jax.Array]]
"""Takes a block's flow function and noise [steps, B, K, ...]. Returns the clean latents and the last step's input."""


def as_context(
    schedule: Schedule, clean: jax.Array, noise: jax.Array, context_timestep: float
) -> tuple[jax.Array, jax.Array]:
    """Noises frames [B, F, ...] to `context_timestep` for the KV cache. Also returns their timesteps [B, F]."""
    latents = schedule.add_noise(clean, noise, context_timestep) if context_timestep else clean
    return latents, jnp.full(clean.shape[:2], schedule.model_timestep(context_timestep))


def block_flow(denoiser: Denoiser, cache: Any) -> Flow:
    """Returns the flow function of the block that follows the frames in `cache`."""
    return lambda x, t: denoiser.cached(cache, x, jnp.full(x.shape[:2], t))


def sample_distilled(
    schedule: Schedule,
    flow: Flow,
    noise: jax.Array,
    *,
    exit_step: jax.Array | int | None = None,
    revise: Callable[[jax.Array], Flow] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Samples a block in a few steps: each predicts the clean block, and the next noises that again.

    This is a `BlockSolver`. It stops after step `exit_step`, which may be traced. If `revise` is given, it takes the
    first step's prediction and returns the flow function for the later steps.
    """
    timesteps = jnp.asarray(schedule.step_timesteps)
    last = len(timesteps) - 1 if exit_step is None else exit_step

    def step(flow: Flow, k: jax.Array | int, clean: jax.Array) -> tuple[jax.Array, jax.Array]:
        t = timesteps[k]
        x = jnp.where(k == 0, noise[0], schedule.add_noise(clean, noise[k], t))
        return schedule.predict_x0(x, flow(x, schedule.model_timestep(t)), t), x

    first = 0
    carry = (noise[0], noise[0])
    if revise is not None:
        first = 1
        carry = step(flow, 0, noise[0])
        flow = revise(carry[0])
    return jax.lax.fori_loop(first, last + 1, lambda k, carry: step(flow, k, carry[0]), carry)


def sample_unipc(schedule: Schedule, flow: Flow, noise: jax.Array, *, steps: int) -> tuple[jax.Array, jax.Array]:
    """Samples a block with UniPC. This is a `BlockSolver` that uses only `noise[0]`."""
    samples = unipc.solve(flow, schedule, noise[0], steps)
    return samples[-1], samples[-2]


def sample_autoregressive(
    denoiser: Denoiser,
    schedule: Schedule,
    solve: BlockSolver,
    first: tuple[jax.Array, jax.Array],
    noise: jax.Array,
    *,
    write_noise: jax.Array,
    context_timestep: float,
) -> tuple[jax.Array, jax.Array]:
    """Generates frames 1 to F - 1 block by block on a growing KV cache. Returns both of `solve`'s results for them.

    `first` is frame 0 with its timestep. `noise` [steps, B, F - 1, ...] goes to `solve`, and `write_noise` [B, F - 1,
    ...] noises each finished block to `context_timestep` before it enters the cache.
    """
    blocks = write_noise.shape[1] // denoiser.frames_per_block

    def by_block(x: jax.Array, axis: int) -> jax.Array:
        return jnp.stack(jnp.split(x, blocks, axis))

    def advance(cache: Any, inputs: tuple) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        is_last, block_noise, block_write_noise = inputs
        cache = denoiser.in_place(cache)
        clean, last_input = solve(block_flow(denoiser, cache), block_noise)
        cache = denoiser.frozen(cache)
        if blocks > 1:
            context = as_context(schedule, clean, block_write_noise, context_timestep)
            with jax.named_scope("at_most_once"):  # For the roofline. A conditional would copy the cache.
                cache = jax.lax.fori_loop(0, 1 - is_last, lambda _, cache: denoiser.write(cache, *context), cache)
        return cache, (clean, last_input)

    cache = denoiser.prefill(*first, spare=(blocks - 1) * denoiser.frames_per_block)
    inputs = jnp.arange(blocks) == blocks - 1, by_block(noise, 2), by_block(write_noise, 1)
    clean, last_inputs = (jnp.concatenate(list(x), 1) for x in jax.lax.scan(advance, cache, inputs)[1])
    return clean, last_inputs


def sample_bidirectional(
    denoiser: Denoiser, schedule: Schedule, first: jax.Array, noise: jax.Array, steps: int
) -> jax.Array:
    """Samples frames 1 to F - 1 together with UniPC, from `noise` of their shape and the clean frame 0, `first`."""

    def flow(x: jax.Array, t: jax.Array) -> jax.Array:
        window = jnp.concatenate([first, x], 1)
        return denoiser.bidirectional(window, jnp.full(window.shape[:2], t).at[:, 0].set(0))[:, 1:]

    return unipc.solve(flow, schedule, noise, steps)[-1]
