"""The flow-matching and DMD losses. Latents are [B, F, H, W, C], and all random draws are passed as arguments."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from wc_jax.diffusion.samplers import WindowFlow
from wc_jax.diffusion.schedule import NUM_TRAIN_TIMESTEPS, Schedule, broadcast_like
from wc_jax.models.generator import block_index


class Noised(NamedTuple):
    """A window of noisy latents, with the timestep of each frame."""

    latents: jax.Array
    timestep: Float[jax.Array, "B F"]


def draw_indices(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Draws indices [B, groups] into the schedule's timesteps. Each is uniform, and they are stratified over B."""
    order_key, offset_key = jax.random.split(key)
    strata = jax.random.permutation(order_key, jnp.indices(shape)[0], axis=0, independent=True)
    return (strata * NUM_TRAIN_TIMESTEPS + jax.random.randint(offset_key, shape, 0, NUM_TRAIN_TIMESTEPS)) // shape[0]


def indices_between(schedule: Schedule, levels: tuple[float, float]) -> np.ndarray:
    """Returns the indices of the schedule's timesteps that lie within `levels`, both ends included."""
    return np.flatnonzero((levels[0] <= schedule.timesteps) & (schedule.timesteps <= levels[1]))


def noise_window(schedule: Schedule, clean: jax.Array, noise: jax.Array, index: jax.Array, *, pinned: int) -> Noised:
    """Noises `clean` to the schedule's timesteps at `index`, which is [B, 1] by window or [B, blocks] by block.

    The first `pinned` frames stay clean, and get timestep 0.
    """
    chex.assert_equal_shape([clean, noise])
    chex.assert_shape(index, (len(clean), None))
    frames = clean.shape[1]
    blocks = index.shape[1] - 1  # Frame 0 has an index of its own.
    groups = block_index(frames, (frames - 1) // blocks) if blocks else np.zeros(frames, int)
    t = schedule.model_timestep(jnp.asarray(schedule.timesteps)[index[:, groups]])
    noisy = schedule.add_noise(clean, noise, t).at[:, :pinned].set(clean[:, :pinned])
    return Noised(noisy, t.at[:, :pinned].set(0))


def memory_weight(mask: jax.Array, patch: int) -> jax.Array:
    """Returns weights [B, K, H, W] that give half of each target frame's loss to the tokens in `mask` [B, K, h, w].

    The other half is spread over the whole frame. A frame whose mask is empty has weights of 1.
    """
    share = mask.mean((-2, -1), keepdims=True)
    weight = jnp.where(share > 0, (1 + mask / jnp.maximum(share, 1e-9)) / 2, 1)
    return weight.repeat(patch, -2).repeat(patch, -1)


def target_weight(mask: jax.Array, patch: int, frames: int) -> jax.Array:
    """Returns the loss weights [B, F, H, W] of a memory window, which are zero except on the last block.

    There they are `memory_weight` times F / K, so that their mean over the window is 1.
    """
    block = mask.shape[1]
    return jnp.pad(memory_weight(mask, patch) * frames / block, ((0, 0), (frames - block, 0), (0, 0), (0, 0)))


def flow_weight(frame_weight: jax.Array, foreground: jax.Array) -> jax.Array:
    """Returns the loss weights [B, F, H, W] that combine `frame_weight` [B, F] and `foreground` [B, F, H, W]."""
    chex.assert_shape(foreground, (*frame_weight.shape, None, None))
    # Normalised in each window, so that the loss depends on neither the crowd in view nor the sharding.
    return frame_weight[..., None, None] * foreground / foreground.mean((1, 2, 3), keepdims=True)


def flow_loss(prediction: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns the mean squared error of the predicted flow, weighted by `weight` [B, F, H, W]."""
    chex.assert_equal_shape([prediction, target])
    chex.assert_shape(weight, prediction.shape[:-1])
    return jnp.mean(weight * jnp.square(prediction - target).mean(-1))


def score_timestep(shift: float, draw: jax.Array) -> jax.Array:
    """Returns the timestep at which the teacher and the critic score a sample, from a uniform `draw` in 0..999."""
    table = np.clip(1000 * Schedule(shift).shifted(np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS), 20, 980)
    return jnp.asarray(table, jnp.float32)[draw]


def noise_sample(schedule: Schedule, sample: jax.Array, noise: jax.Array, timestep: jax.Array) -> Noised:
    """Returns a generated window as the teacher and the critic see it: noised to `timestep` [B], except frame 0."""
    chex.assert_equal_shape([sample, noise])
    chex.assert_shape(timestep, sample.shape[:1])
    t = jnp.broadcast_to(timestep[:, None], sample.shape[:2])
    return Noised(schedule.add_noise(sample, noise, t).at[:, 0].set(sample[:, 0]), t.at[:, 0].set(0))


def dmd_gradient(
    schedule: Schedule, teacher: WindowFlow, critic: WindowFlow, sample: jax.Array, noised: Noised
) -> jax.Array:
    """Returns the gradient, with respect to `sample`, of the KL divergence from the student to the teacher.

    As in DMD, each sample's gradient is divided by its mean absolute distance from the teacher's estimate of it.
    """
    x = noised.latents
    t = schedule.model_timestep(noised.timestep)
    # Equal models must give exactly zero, because Adam would magnify any rounding. So each is compiled as a branch of
    # its own, where nothing can be fused into it, and it is their flows that are subtracted.
    real, fake = jax.lax.map(lambda first: jax.lax.cond(first, teacher, critic, x, t), jnp.array([True, False]))
    scale = jnp.abs(schedule.predict_x0(x, real, t) - sample).reshape(len(sample), -1).mean(1)
    # NaN is kept. The authors' code turns it into 0, which makes a broken teacher look like a converged student.
    return (real - fake) * broadcast_like(schedule.sigma(t) / jnp.maximum(scale, 1e-8)[:, None], sample)


def dmd_loss(
    schedule: Schedule,
    teacher: WindowFlow,
    critic: WindowFlow,
    sample: jax.Array,
    noise: jax.Array,
    timestep: jax.Array,
) -> jax.Array:
    """Returns the DMD loss, whose gradient on the generated frames of `sample` is proportional to `dmd_gradient`."""
    fixed = jax.lax.stop_gradient(sample)
    direction = dmd_gradient(schedule, teacher, critic, fixed, noise_sample(schedule, fixed, noise, timestep))
    direction = jax.lax.stop_gradient(direction)
    # (sample - fixed + direction)^2 / 2, expanded so that no rounding of `sample` enters the gradient.
    return (direction * (sample - fixed + direction / 2))[:, 1:].mean()


def critic_loss(
    schedule: Schedule, critic: WindowFlow, sample: jax.Array, noise: jax.Array, timestep: jax.Array
) -> jax.Array:
    """Returns the critic's flow-matching loss on the generated frames of the student's `sample`."""
    x, t = noise_sample(schedule, sample, noise, timestep)
    flow = critic(x, schedule.model_timestep(t)) * broadcast_like(
        schedule.sigma(schedule.model_timestep(t)) / schedule.sigma(t), x
    )
    return jnp.square(flow - (noise - sample))[:, 1:].mean()
