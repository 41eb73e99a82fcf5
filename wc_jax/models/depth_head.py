"""The depth head and its read-out: the depth of the bare map, from latents. Names follow the released tensors'."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.game import VIDEO_PER_LATENT
from wc_jax.models.layers import conv3, group_norm

_REFERENCE_DEPTH = 200.0


@dataclasses.dataclass(frozen=True)
class DepthConfig:
    """The defaults are the released model's."""

    width: int = 384
    blocks: int = 10
    half_blocks: int = 5  # At half resolution.
    channels: int = 48  # Between the head and the read-out.
    readout_width: int = 128
    scale: int = 1  # Depth cells along the side of a latent cell.


def neighbour_indices(frames: int) -> np.ndarray:
    """Each of consecutive frames between its neighbours, [F, 3]. The first and last stand in for those they lack."""
    return np.clip(np.arange(frames)[:, None] + np.arange(-1, 2), 0, frames - 1)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = conv3(x.shape[-1], "c1")(nn.silu(group_norm("n1")(x)))
        return x + conv3(x.shape[-1], "c2")(nn.silu(group_norm("n2")(y)))


class DepthHead(nn.Module):
    config: DepthConfig

    @nn.compact
    def __call__(self, latents: jax.Array, triples: np.ndarray | None = None) -> jax.Array:
        """Log depth [n, 4, rows, columns] for each video frame, of the middle frames of `triples` [n, 3].

        These index `latents` [F, H, W, C], and by default are `neighbour_indices`.
        """
        triples = neighbour_indices(len(latents)) if triples is None else triples
        c = self.config
        frames = len(triples)
        _, height, width, _ = latents.shape
        x = conv3(c.width, "inp")(jnp.concatenate([latents[column] for column in triples.T], -1))
        for index in range(c.blocks):
            x = Residual(name=f"blocks_{index}")(x)
        half = conv3(c.width, "down", 2)(x)
        for index in range(c.half_blocks):
            half = Residual(name=f"dblocks_{index}")(half)
        up = nn.ConvTranspose(c.width, (4, 4), (2, 2), ((2, 2), (2, 2)), transpose_kernel=True, name="up")(half)
        x = conv3(c.channels, "out")(nn.silu(group_norm("outn")(x + up[:, :height, :width])))

        for index in (0, 3):
            x = nn.silu(group_norm(f"net_{index + 1}")(conv3(c.readout_width, f"net_{index}")(x)))
        x = conv3(VIDEO_PER_LATENT * c.scale**2, "net_6")(x).reshape(frames, height, width, -1, c.scale, c.scale)
        x = x.transpose(0, 3, 1, 4, 2, 5).reshape(frames, VIDEO_PER_LATENT, height * c.scale, width * c.scale)
        return x + math.log(_REFERENCE_DEPTH)
