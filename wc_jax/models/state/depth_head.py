"""The depth head and its read-out, which predict from latents the depth of the map without its players.

Modules have the names of the released tensors.
"""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.models.layers import conv3, group_norm

_REFERENCE_DEPTH = 200.0


@dataclasses.dataclass(frozen=True)
class DepthConfig:
    """The sizes of the depth head. The defaults are the released model's."""

    width: int = 384
    blocks: int = 10
    half_blocks: int = 5  # Residual blocks at half resolution.
    channels: int = 48  # The width between the head and the read-out.
    readout_width: int = 128
    scale: int = 1  # Depth cells along the side of a latent cell.


def neighbour_indices(frames: int) -> np.ndarray:
    """Returns the indices [F, 3] of each frame's predecessor, itself and its successor.

    The first and last frame stand in for the neighbours that they lack.
    """
    return np.clip(np.arange(frames)[:, None] + np.arange(-1, 2), 0, frames - 1)


class Residual(nn.Module):
    """A residual block of two 3 x 3 convolutions, each after a group norm."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = conv3(x.shape[-1], "c1")(nn.silu(group_norm("n1")(x)))
        return x + conv3(x.shape[-1], "c2")(nn.silu(group_norm("n2")(y)))


class DepthHead(nn.Module):
    """A convolutional network with a half-resolution branch, which reads a latent frame with its two neighbours."""

    config: DepthConfig
    video_per_latent: int

    @nn.compact
    def __call__(self, latents: jax.Array, triples: np.ndarray | None = None) -> jax.Array:
        """Returns the log depth [n, V, rows, columns] of the video frames of each triple's middle frame.

        `triples` [n, 3] index `latents` [F, H, W, C]. By default they are the `neighbour_indices` of all F frames.
        """
        triples = neighbour_indices(len(latents)) if triples is None else triples
        config = self.config
        frames = len(triples)
        _, height, width, _ = latents.shape
        x = conv3(config.width, "inp")(jnp.concatenate([latents[column] for column in triples.T], -1))
        for index in range(config.blocks):
            x = Residual(name=f"blocks_{index}")(x)
        half = conv3(config.width, "down", 2)(x)
        for index in range(config.half_blocks):
            half = Residual(name=f"dblocks_{index}")(half)
        up = nn.ConvTranspose(config.width, (4, 4), (2, 2), ((2, 2), (2, 2)), transpose_kernel=True, name="up")(half)
        x = conv3(config.channels, "out")(nn.silu(group_norm("outn")(x + up[:, :height, :width])))

        for index in (0, 3):
            x = nn.silu(group_norm(f"net_{index + 1}")(conv3(config.readout_width, f"net_{index}")(x)))
        scale = config.scale
        x = conv3(self.video_per_latent * scale**2, "net_6")(x).reshape(frames, height, width, -1, scale, scale)
        x = x.transpose(0, 3, 1, 4, 2, 5).reshape(frames, self.video_per_latent, height * scale, width * scale)
        return x + math.log(_REFERENCE_DEPTH)
