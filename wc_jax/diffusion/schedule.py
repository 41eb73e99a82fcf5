"""The flow-matching noise schedule."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from wc_jax.world.geometry import round_bf16

NUM_TRAIN_TIMESTEPS = 1000


def broadcast_like(values: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes `values`, which covers the leading axes of `x`, to broadcast against `x`."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def even_steps(count: int) -> tuple[int, ...]:
    """Returns the timesteps of a distilled sampler of `count` steps, evenly spaced before the shift."""
    return tuple(NUM_TRAIN_TIMESTEPS * (count - index) // count for index in range(count))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A table of 1000 sigmas, from 1 down to nearly 0.

    A timestep is 1000 times a sigma, and stands for the nearest entry of the table. No entry is zero, so a clean frame
    must bypass `add_noise`. Timesteps `t` cover the leading axes of the latents that they go with.
    """

    shift: float = 5.0
    steps: tuple[int, ...] = (1000, 750, 500, 250)  # The distilled sampler's timesteps, before the shift.
    round_timesteps: bool = False  # Rounds them to bfloat16, as in the released model's training.

    def __post_init__(self) -> None:
        if self.shift <= 0 or not self.steps or not all(0 < step <= NUM_TRAIN_TIMESTEPS for step in self.steps):
            raise ValueError(f"shift must be positive, and steps between 1 and {NUM_TRAIN_TIMESTEPS}")

    def shifted(self, u: np.ndarray) -> np.ndarray:
        """Returns the sigmas of `u` in 0..1. A `shift` above 1 moves them towards high noise."""
        return self.shift * u / (1 + (self.shift - 1) * u)

    @property
    def sigmas(self) -> np.ndarray:
        """The sigma of each entry, in falling order."""
        return self.shifted(1 - np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS).astype(np.float32)

    @property
    def timesteps(self) -> np.ndarray:
        """The timestep of each entry, in falling order."""
        return (1000 * self.shifted(1 - np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS)).astype(np.float32)

    @property
    def step_timesteps(self) -> np.ndarray:
        """The timesteps of the distilled sampler's steps, after the shift."""
        return self.timesteps[NUM_TRAIN_TIMESTEPS - np.array(self.steps)]

    def index(self, t: ArrayLike) -> jax.Array:
        """Returns the index of the entry that is nearest to each timestep."""
        return jnp.argmin(jnp.abs(jnp.asarray(t)[..., None] - self.timesteps), -1)

    def sigma(self, t: ArrayLike) -> jax.Array:
        """Returns the sigma of the entry that is nearest to each timestep."""
        return jnp.asarray(self.sigmas)[self.index(t)]

    def model_timestep(self, t: ArrayLike) -> jax.Array:
        """Returns `t` as the network is given it: in float32, and rounded if `round_timesteps` is set."""
        return round_bf16(t) if self.round_timesteps else jnp.asarray(t, jnp.float32)

    def weight(self, t: ArrayLike) -> jax.Array:
        """Returns the loss weight of each timestep: a bell curve around 500, whose mean over the table is 1."""
        bell = np.exp(-2 * np.square(self.timesteps.astype(np.float64) / 1000 - 0.5))
        bell -= bell.min()
        return jnp.asarray(bell / bell.mean(), jnp.float32)[self.index(t)]

    def add_noise(self, clean: jax.Array, noise: jax.Array, t: ArrayLike) -> jax.Array:
        """Returns `(1 - sigma) * clean + sigma * noise` for the sigma of timestep `t`."""
        chex.assert_equal_shape([clean, noise])
        sigma = broadcast_like(self.sigma(t), clean)
        return (1 - sigma) * clean + sigma * noise

    def predict_x0(self, noisy: jax.Array, flow: jax.Array, t: ArrayLike) -> jax.Array:
        """Returns the clean latents that `flow` predicts from `noisy` latents at timestep `t`."""
        chex.assert_equal_shape([noisy, flow])
        return noisy - broadcast_like(self.sigma(self.model_timestep(t)), noisy) * flow
