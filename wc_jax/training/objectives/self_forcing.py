"""Self forcing: the student rolls out without gradients, and one teacher-forced pass then carries the gradient."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.diffusion import samplers
from wc_jax.diffusion.samplers import Denoiser
from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, Schedule


class Noise(NamedTuple):
    """All the random draws of one update of the student or the critic."""

    exit_step: jax.Array  # [B], all equal: with sharded weights, every device must make the same calls.
    step_noise: jax.Array  # [B, steps, F - 1, ...]: for each denoising step of the rollout.
    write_noise: jax.Array  # [B, F - 1, ...]: for the blocks that the rollout writes to the KV cache.
    context_noise: jax.Array  # [B, F, ...]: for the context of the teacher-forced pass.
    score_noise: jax.Array  # [B, F, ...]: for the sample that the teacher and the critic see.
    score_draw: jax.Array  # [B]: integers that choose the teacher's and the critic's timestep.


def draw(key: jax.Array, schedule: Schedule, shape: tuple[int, ...], *, random_exit: bool = True) -> Noise:
    """Returns the draws for latents of `shape` [B, F, H, W, C]. Without `random_exit`, the exit step is the last."""
    keys = jax.random.split(key, 6)
    steps = len(schedule.steps)
    generated = (shape[0], shape[1] - 1, *shape[2:])
    return Noise(
        exit_step=jnp.full(shape[0], jax.random.randint(keys[0], (), 0, steps) if random_exit else steps - 1),
        step_noise=jax.random.normal(keys[1], (steps, *generated)).swapaxes(0, 1),
        write_noise=jax.random.normal(keys[2], generated),
        context_noise=jax.random.normal(keys[3], shape),
        score_noise=jax.random.normal(keys[4], shape),
        score_draw=jax.random.randint(keys[5], shape[:1], 0, NUM_TRAIN_TIMESTEPS),
    )


def self_rollout(
    student: Denoiser, schedule: Schedule, context_timestep: float, first: jax.Array, sampled: Noise
) -> tuple[jax.Array, jax.Array]:
    """Generates a window from frame 0, `first`, block by block on a KV cache, denoising up to the exit step.

    Returns the generated latents and the noisy inputs of the exit step. Both are [B, F, H, W, C] and start with
    `first`.
    """
    solve = functools.partial(samplers.sample_distilled, schedule, exit_step=sampled.exit_step[0])
    start = first, jnp.zeros(first.shape[:2])
    noise = sampled.step_noise.swapaxes(0, 1)
    clean, inputs = samplers.sample_autoregressive(
        student, schedule, solve, start, noise, write_noise=sampled.write_noise, context_timestep=context_timestep
    )
    return jnp.concatenate([first, clean], 1), jnp.concatenate([first, inputs], 1)


def recompute_exit_step(
    student: Denoiser,
    schedule: Schedule,
    context_timestep: float,
    generated: jax.Array,
    inputs: jax.Array,
    sampled: Noise,
) -> jax.Array:
    """Returns the clean latents that the exit step predicts, computed for all blocks in one teacher-forced pass.

    `generated` and `inputs` come from `self_rollout`. Gradients also reach the context's keys and values.
    """
    t = jnp.full(inputs.shape[:2], jnp.asarray(schedule.step_timesteps)[sampled.exit_step[0]]).at[:, 0].set(0)
    context = samplers.as_context(schedule, generated, sampled.context_noise, context_timestep)
    return schedule.predict_x0(inputs, student.teacher_forced(*context, inputs, schedule.model_timestep(t)), t)
