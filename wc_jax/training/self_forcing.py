"""Self forcing: the student rolls out without gradient, and one teacher-forced replay then carries the gradient."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.diffusion import samplers
from wc_jax.diffusion.samplers import Denoiser
from wc_jax.diffusion.schedule import ENTRIES, Schedule


class Draws(NamedTuple):
    """All that is random in one update."""

    exit_step: jax.Array  # [B], all equal: with sharded weights, every device must make the same calls.
    step_noise: jax.Array  # [B, steps, F - 1, ...]
    write_noise: jax.Array  # [B, F - 1, ...]
    context_noise: jax.Array  # [B, F, ...]
    score_noise: jax.Array  # [B, F, ...]
    score_draw: jax.Array  # [B]


def draw(key: jax.Array, schedule: Schedule, shape: tuple[int, ...], *, random_exit: bool = True) -> Draws:
    keys, steps = jax.random.split(key, 6), len(schedule.steps)
    generated = (shape[0], shape[1] - 1, *shape[2:])
    return Draws(
        exit_step=jnp.full(shape[0], jax.random.randint(keys[0], (), 0, steps) if random_exit else steps - 1),
        step_noise=jax.random.normal(keys[1], (steps, *generated)).swapaxes(0, 1),
        write_noise=jax.random.normal(keys[2], generated),
        context_noise=jax.random.normal(keys[3], shape),
        score_noise=jax.random.normal(keys[4], shape),
        score_draw=jax.random.randint(keys[5], shape[:1], 0, ENTRIES),
    )


def roll_out(
    student: Denoiser, schedule: Schedule, level: float, first: jax.Array, draws: Draws
) -> tuple[jax.Array, jax.Array]:
    """Returns the window as generated up to the exit step, and that step's inputs. Both start with `first`."""
    solve = functools.partial(samplers.few_steps, schedule, exit_step=draws.exit_step[0])
    start = first, jnp.zeros(first.shape[:2])
    noise = draws.step_noise.swapaxes(0, 1)
    clean, inputs = samplers.rollout(student, schedule, solve, start, noise, draws.write_noise, level)
    return jnp.concatenate([first, clean], 1), jnp.concatenate([first, inputs], 1)


def replay(
    student: Denoiser, schedule: Schedule, level: float, generated: jax.Array, inputs: jax.Array, draws: Draws
) -> jax.Array:
    """Repeats the exit step of all blocks in one pass. Gradients also reach the context's keys and values."""
    t = jnp.full(inputs.shape[:2], jnp.asarray(schedule.step_timesteps)[draws.exit_step[0]]).at[:, 0].set(0)
    context = samplers.as_context(schedule, generated, draws.context_noise, level)
    return schedule.estimate(inputs, student.teacher_forced(*context, inputs, schedule.seen(t)), t)
