"""Fourier features of the rays, with which a small model learns its map by heart."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.extensions.hook import Hook
from wc_jax.models.inputs import Conditions


def fourier_features(x: jax.Array, count: int, std: float) -> jax.Array:
    """Returns the sines and cosines [..., 2 * count] of fixed random projections of `x`."""
    # NumPy guarantees this generator's stream, so the matrix need not be stored with the weights.
    matrix = np.random.RandomState(0).normal(0, std, (x.shape[-1], count))
    phase = jnp.matmul(x, matrix.astype(np.float32), precision="highest")
    return jnp.concatenate([jnp.sin(phase), jnp.cos(phase)], -1)


@dataclasses.dataclass(frozen=True)
class FourierRays(Hook):
    """Appends to each ray `count` Fourier features of its six Plücker coordinates."""

    count: int
    std: float

    def ray_features(self, features: jax.Array, conditions: Conditions, module: nn.Module) -> jax.Array:
        return jnp.concatenate([features, fourier_features(features[..., :6], self.count, self.std)], -1)
