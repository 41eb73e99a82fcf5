"""UniPC (order 2, variant bh2), the many-step sampler of models that are not distilled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.diffusion.schedule import Schedule

Flow = Callable[[jax.Array, jax.Array], jax.Array]
"""A function from noisy latents and one timestep to their flow."""


def sigmas_and_timesteps(schedule: Schedule, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sigmas [steps + 1], which end at 0, and the timesteps [steps], rounded down, for the network."""
    sigmas = schedule.shifted(0.999 * (1 - np.arange(steps + 1) / steps))
    return sigmas, np.floor(1000 * sigmas[:-1])


def _coefficients(sigma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the corrector and predictor of each step i, as weights [steps, 4] on (sample, m[i], m[i - 1], m[i - 2]).

    m[i] is step i's prediction of the clean latents. The corrector reads the corrected sample of the step before, and
    the predictor reads that of its own step.
    """
    steps = len(sigma) - 1
    log_snr = np.log((1 - sigma[:-1]) / sigma[:-1])
    sample, *m = np.eye(4)
    correct = np.zeros((steps, 4))
    predict = np.zeros((steps, 4))
    correct[0] = sample
    predict[-1] = m[0]
    for a in range(steps - 1):  # The interval from a to a + 1, which step a predicts and step a + 1 corrects.
        eta = log_snr[a + 1] - log_snr[a]
        gain = -np.expm1(-eta)
        if a:
            r = (log_snr[a - 1] - log_snr[a]) / eta
            first = 1 / gain - 1 / eta
            rho = (first - (1 / gain - 2 * first / eta)) / (1 - r)
            ahead = (m[1] - m[0]) / (2 * r)
            behind = rho * (m[2] - m[1]) / r + (first - rho) * (m[0] - m[1])
        else:
            ahead = 0 * sample
            behind = (m[0] - m[1]) / 2
        kept = sigma[a + 1] / sigma[a] * sample
        drawn = (1 - sigma[a + 1]) * gain
        predict[a] = kept + drawn * (m[0] + ahead)
        correct[a + 1] = kept + drawn * (m[1] + behind)
    return correct, predict


def solve(flow: Flow, schedule: Schedule, noise: jax.Array, steps: int) -> jax.Array:
    """Returns the sample after each step, [steps, ...], starting from `noise`. The last one is the result."""
    sigmas, timesteps = sigmas_and_timesteps(schedule, steps)

    def combine(weights: jax.Array, *terms: jax.Array) -> jax.Array:
        return (weights * jnp.stack(terms, -1)).sum(-1)

    def step(carry: tuple, row: tuple) -> tuple[tuple, jax.Array]:
        x, corrected, *earlier = carry
        sigma, t, correct, predict = row
        estimates = (x - sigma * flow(x, schedule.model_timestep(t)), *earlier)
        corrected = combine(correct, corrected, *estimates)
        x = combine(predict, corrected, *estimates)
        return (x, corrected, *estimates[:2]), x

    rows = tuple(jnp.asarray(column, jnp.float32) for column in (sigmas[:-1], timesteps, *_coefficients(sigmas)))
    return jax.lax.scan(step, (noise,) * 4, rows)[1]
