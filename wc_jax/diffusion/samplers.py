"""Samplers for a block and for a whole window. The flow function and all noise are arguments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from wc_jax.arrays import Latents, Timesteps
from wc_jax.diffusion import unipc
from wc_jax.diffusion.schedule import Schedule
from wc_jax.diffusion.unipc import Flow

WindowFlow = Callable[[Latents, Timesteps], Latents]
"""A bidirectional model, which predicts the flow of a noisy window from it and its timesteps."""

BlockSolver = Callable[..., tuple[Latents, Latents]]
"""Takes a block's flow function and noise [steps, B, K, ...]. Returns the clean latents and the last step's input."""


def as_context(
    schedule: Schedule, clean: jax.Array, noise: jax.Array, context_timestep: float
) -> tuple[jax.Array, jax.Array]:
    """Noises frames [B, F, ...] to `context_timestep` for the KV cache. Also returns their timesteps [B, F]."""
    latents = schedule.add_noise(clean, noise, context_timestep) if context_timestep else clean
    return latents, jnp.full(clean.shape[:2], schedule.model_timestep(context_timestep))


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


def sample_bidirectional(
    model: WindowFlow, schedule: Schedule, first: jax.Array, noise: jax.Array, steps: int
) -> jax.Array:
    """Samples frames 1 to F - 1 together with UniPC, from `noise` of their shape and the clean frame 0, `first`."""

    def flow(x: jax.Array, t: jax.Array) -> jax.Array:
        window = jnp.concatenate([first, x], 1)
        return model(window, jnp.full(window.shape[:2], t).at[:, 0].set(0))[:, 1:]

    return unipc.solve(flow, schedule, noise, steps)[-1]
