"""The flow-matching noise schedule."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from wc_jax.geometry import round_bf16

NUM_TRAIN_TIMESTEPS = 1000


def like(values: jax.Array, x: jax.Array) -> jax.Array:
    """`values`, which covers the leading axes of `x`, shaped to broadcast against it."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def even_steps(count: int) -> tuple[int, ...]:
    """Returns the timesteps of a distilled sampler of `count` steps, evenly spaced before the shift."""
    return tuple(NUM_TRAIN_TIMESTEPS * (count - index) // count for index in range(count))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A table of noise levels from 1 down to nearly 0. A timestep is 1000 times a level, and means the nearest entry.

    The table has no zero, so a clean frame must bypass `add_noise`.
    """

    shift: float = 5.0
    steps: tuple[int, ...] = (1000, 750, 500, 250)  # Of the distilled sampler, before the shift.
    round_timesteps: bool = False  # The released weights saw timesteps in bfloat16.

    def __post_init__(self) -> None:
        if self.shift <= 0 or not self.steps or not all(0 < step <= NUM_TRAIN_TIMESTEPS for step in self.steps):
            raise ValueError(f"shift must be positive, and steps between 1 and {NUM_TRAIN_TIMESTEPS}")

    def shifted(self, u: np.ndarray) -> np.ndarray:
        return self.shift * u / (1 + (self.shift - 1) * u)

    @property
    def sigmas(self) -> np.ndarray:
        return self.shifted(1 - np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS).astype(np.float32)

    @property
    def timesteps(self) -> np.ndarray:
        return (1000 * self.shifted(1 - np.arange(NUM_TRAIN_TIMESTEPS) / NUM_TRAIN_TIMESTEPS)).astype(np.float32)

    @property
    def step_timesteps(self) -> np.ndarray:
        return self.timesteps[NUM_TRAIN_TIMESTEPS - np.array(self.steps)]

    def index(self, t: ArrayLike) -> jax.Array:
        return jnp.argmin(jnp.abs(jnp.asarray(t)[..., None] - self.timesteps), -1)

    def sigma(self, t: ArrayLike) -> jax.Array:
        return jnp.asarray(self.sigmas)[self.index(t)]

    def model_timestep(self, t: ArrayLike) -> jax.Array:
        """The timestep as the network is given it."""
        return round_bf16(t) if self.round_timesteps else jnp.asarray(t, jnp.float32)

    def weight(self, t: ArrayLike) -> jax.Array:
        """The loss weight: a bell around timestep 500 with mean 1 over the table."""
        bell = np.exp(-2 * np.square(self.timesteps.astype(np.float64) / 1000 - 0.5))
        bell -= bell.min()
        return jnp.asarray(bell / bell.mean(), jnp.float32)[self.index(t)]

    def add_noise(self, clean: jax.Array, noise: jax.Array, t: ArrayLike) -> jax.Array:
        sigma = like(self.sigma(t), clean)
        return (1 - sigma) * clean + sigma * noise

    def predict_x0(self, noisy: jax.Array, flow: jax.Array, t: ArrayLike) -> jax.Array:
        """The clean latents that `flow` points to."""
        return noisy - like(self.sigma(self.model_timestep(t)), noisy) * flow
