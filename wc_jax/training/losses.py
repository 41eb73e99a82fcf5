"""The flow-matching and distribution-matching losses. Latents are [B, F, H, W, C], and draws are arguments."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, Schedule, like
from wc_jax.game import BLOCK
from wc_jax.models.generator import block_index

Score = Callable[[jax.Array, jax.Array], jax.Array]
"""A bidirectional model: the flow of a window at timesteps [B, F]."""


class Noised(NamedTuple):
    latents: jax.Array
    timestep: jax.Array  # [B, F]


def draw_indices(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Table entries [B, groups]. Each is uniform, and a batch's are spread evenly over the table."""
    order_key, offset_key = jax.random.split(key)
    strata = jax.random.permutation(order_key, jnp.indices(shape)[0], axis=0, independent=True)
    return (strata * NUM_TRAIN_TIMESTEPS + jax.random.randint(offset_key, shape, 0, NUM_TRAIN_TIMESTEPS)) // shape[0]


def indices_between(schedule: Schedule, levels: tuple[float, float]) -> np.ndarray:
    return np.flatnonzero((levels[0] <= schedule.timesteps) & (schedule.timesteps <= levels[1]))


def noise_window(schedule: Schedule, clean: jax.Array, noise: jax.Array, index: jax.Array, pinned: int) -> Noised:
    """Noises to the entries `index`, one for each window [B, 1] or block [B, blocks]. Pinned frames stay clean."""
    frames = clean.shape[1]
    groups = block_index(frames) if index.shape[1] > 1 else np.zeros(frames, int)
    t = schedule.model_timestep(jnp.asarray(schedule.timesteps)[index[:, groups]])
    noisy = schedule.add_noise(clean, noise, t).at[:, :pinned].set(clean[:, :pinned])
    return Noised(noisy, t.at[:, :pinned].set(0))


def memory_weight(mask: jax.Array, patch: int) -> jax.Array:
    """Weights [B, 4, H, W] that give half of each target frame's loss to the tokens in `mask` [B, 4, h, w]."""
    share = mask.mean((-2, -1), keepdims=True)
    weight = jnp.where(share > 0, (1 + mask / jnp.maximum(share, 1e-9)) / 2, 1)
    return weight.repeat(patch, -2).repeat(patch, -1)


def target_weight(mask: jax.Array, patch: int, frames: int) -> jax.Array:
    """The weight [B, F, H, W] of a memory window, in which the last block stands for all frames."""
    return jnp.pad(memory_weight(mask, patch) * frames / BLOCK, ((0, 0), (frames - BLOCK, 0), (0, 0), (0, 0)))


def flow_weight(frame_weight: jax.Array, foreground: jax.Array) -> jax.Array:
    """The loss weight [B, F, H, W] from `frame_weight` [B, F] and `foreground` [B, F, H, W]."""
    # Normalised in each window, so that the loss depends on neither the crowd in view nor the sharding.
    return frame_weight[..., None, None] * foreground / foreground.mean((1, 2, 3), keepdims=True)


def flow_loss(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
    chex.assert_equal_shape([prediction, target])
    chex.assert_shape(weight, prediction.shape[:-1])
    return jnp.mean(weight * jnp.square(prediction - target).mean(-1))


def score_timestep(shift: float, draw: jax.Array) -> jax.Array:
    """Returns the timestep at which teacher and critic judge a sample, from a uniform `draw` in 0..999."""
    table = np.clip(1000 * Schedule(shift).shifted(np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS), 20, 980)
    return jnp.asarray(table, jnp.float32)[draw]


def noise_sample(schedule: Schedule, sample: jax.Array, noise: jax.Array, timestep: jax.Array) -> Noised:
    """Returns a generated window as teacher and critic see it: noised to `timestep` [B], but for frame 0."""
    t = jnp.broadcast_to(timestep[:, None], sample.shape[:2])
    return Noised(schedule.add_noise(sample, noise, t).at[:, 0].set(sample[:, 0]), t.at[:, 0].set(0))


def dmd_gradient(schedule: Schedule, teacher: Score, critic: Score, sample: jax.Array, noised: Noised) -> jax.Array:
    """The gradient in `sample` of the KL divergence from the student's distribution to the teacher's."""
    x = noised.latents
    t = schedule.model_timestep(noised.timestep)
    # Equal models must give exactly zero, because Adam would magnify any rounding. So each is compiled as a branch of
    # its own, where nothing can be fused into it, and it is their flows that are subtracted.
    real, fake = jax.lax.map(lambda first: jax.lax.cond(first, teacher, critic, x, t), jnp.array([True, False]))
    scale = jnp.abs(schedule.predict_x0(x, real, t) - sample).reshape(len(sample), -1).mean(1)
    # The release turns NaN into 0 here, which makes a broken teacher look like a student that has nothing to learn.
    return (real - fake) * like(schedule.sigma(t) / jnp.maximum(scale, 1e-8)[:, None], sample)


def dmd_loss(
    schedule: Schedule, teacher: Score, critic: Score, sample: jax.Array, noise: jax.Array, timestep: jax.Array
) -> jax.Array:
    """A loss whose gradient on the generated frames of `sample` is `dmd_gradient`."""
    fixed = jax.lax.stop_gradient(sample)
    direction = dmd_gradient(schedule, teacher, critic, fixed, noise_sample(schedule, fixed, noise, timestep))
    direction = jax.lax.stop_gradient(direction)
    # (sample - fixed + direction)^2 / 2, expanded so that no rounding of `sample` enters the gradient.
    return (direction * (sample - fixed + direction / 2))[:, 1:].mean()


def critic_loss(
    schedule: Schedule, critic: Score, sample: jax.Array, noise: jax.Array, timestep: jax.Array
) -> jax.Array:
    """Flow matching on the generator's samples."""
    x, t = noise_sample(schedule, sample, noise, timestep)
    flow = critic(x, schedule.model_timestep(t)) * like(
        schedule.sigma(schedule.model_timestep(t)) / schedule.sigma(t), x
    )
    return jnp.square(flow - (noise - sample))[:, 1:].mean()
