"""An output head that predicts a normal distribution of the clean latents, instead of their flow.

A flow is mostly the input's own noise, and a narrow DiT would spend its width on carrying that to the output. With a
mean and a spread for each latent value, the flow follows in closed form. The head knows nothing of the scene.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from wc_jax.models.extensions.hook import Hook
from wc_jax.models.inputs import Embeddings

_LOG_SPREAD_RANGE = -6.0, 3.0


class Normal(NamedTuple):
    """A normal distribution of clean latents. Both fields are [B, F, H, W, C]."""

    mean: jax.Array
    spread: jax.Array  # The standard deviation.

    def flow(self, noisy: jax.Array, sigma: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the expected flow of `noisy` latents under this distribution, and its standard deviation."""
        variance = jnp.square(sigma) + jnp.square((1 - sigma) * self.spread)
        slope = (sigma - (1 - sigma) * jnp.square(self.spread)) / variance
        return slope * (noisy - (1 - sigma) * self.mean) - self.mean, self.spread * jax.lax.rsqrt(variance)


@dataclasses.dataclass(frozen=True)
class GaussianHead(Hook):
    """Doubles the DiT's output channels, and reads them as a mean and the logarithm of a spread."""

    def output_channels(self, channels: int) -> int:
        return 2 * channels

    def flow(self, flow: jax.Array, latents: jax.Array, sigma: jax.Array, cond: Embeddings) -> jax.Array:
        mean, log_spread = jnp.split(flow, 2, -1)
        return Normal(mean, jnp.exp(jnp.clip(log_spread, *_LOG_SPREAD_RANGE))).flow(latents, sigma)[0]
