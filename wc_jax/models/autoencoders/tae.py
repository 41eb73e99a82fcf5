"""taew2_2 and taew2_2_super, Ollin Boer Bohan's tiny autoencoders for Wan2.2's latents.

Modules have the names of taew2_2's tensors. Those of the larger decoder are numbered in the order in which they run.
"""

import dataclasses
import itertools
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.models.autoencoders import stream


@dataclasses.dataclass(frozen=True)
class TinyVae(stream.WanLatents):
    """The settings and functions of taew2_2."""

    kind: Literal["tae"] = "tae"
    is_super: bool = False  # Whether it has the larger decoder.

    @property
    def _decoder(self) -> nn.Module:
        return SuperDecoder(self.dtype) if self.is_super else Decoder(self.dtype)

    def param_shapes(self) -> Params:
        """Returns the shapes of the weights, without allocating them."""
        return stream.shapes(Encoder(self.dtype), self._decoder, first=self.video_per_latent)

    def encode(self, params: Params, pixels: jax.Array) -> jax.Array:
        """Returns the latents of `pixels`. Each reads three video frames further ahead than the Wan2.2 VAE's does."""
        pixels = jnp.pad(pixels, [(0, 0), (0, -pixels.shape[1] % self.video_per_latent), *[(0, 0)] * 3], "edge")
        chunk = self.video_per_latent
        latents, _ = stream.run_in_chunks(Encoder(self.dtype), params["encoder"], pixels, None, first=chunk, size=chunk)
        return latents

    def decode(self, params: Params, latents: jax.Array, state: PyTree) -> tuple[jax.Array, PyTree]:
        """Returns the pixels of `latents`, and the state for the latents that follow."""
        return stream.run_in_chunks(self._decoder, params["decoder"], latents, state, 1, 1)


def _conv(x: jax.Array, features: int, name: str, side: int = 3, stride: int = 1, bias: bool = False) -> jax.Array:
    return nn.Conv(features, (side, side), stride, side // 2, use_bias=bias, dtype=x.dtype, name=name)(x)


class MemBlock(nn.Module):
    """A residual block that also reads its previous input."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.concatenate([x, stream.with_past(self, x, 1)[:, :-1]], -1)
        for name in ("conv.0", "conv.2"):
            y = nn.relu(_conv(y, x.shape[-1], name, bias=True))
        return nn.relu(x + _conv(y, x.shape[-1], "conv.4", bias=True))


class Encoder(nn.Module):
    """Encodes a chunk of four video frames as one latent frame."""

    dtype: str

    @nn.compact
    def __call__(self, pixels: jax.Array, first: bool) -> jax.Array:
        x = nn.relu(_conv(stream.fold(pixels.astype(self.dtype), rows_first=True), 64, "encoder.0", bias=True))
        for start, frames in (2, 2), (7, 2), (12, 1):
            x = jnp.concatenate([x[:, k::frames] for k in range(frames)], -1)
            x = _conv(x, 64, f"encoder.{start}.conv", side=1)
            x = _conv(x, 64, f"encoder.{start + 1}", stride=2)
            for index in range(start + 2, start + 5):
                x = MemBlock(name=f"encoder.{index}")(x)
        return _conv(x, stream.CHANNELS, "encoder.17", bias=True)


class Decoder(nn.Module):
    """Decodes a latent frame as four video frames, or as one if it is the `first` of a video."""

    dtype: str

    @nn.compact
    def __call__(self, latents: jax.Array, first: bool) -> jax.Array:
        x = nn.relu(_conv((3 * jnp.tanh(latents / 3)).astype(self.dtype), 256, "decoder.1", bias=True))
        for start, frames, width in (3, 1, 128), (9, 2, 64), (15, 2, 64):
            for index in range(start, start + 3):
                x = MemBlock(name=f"decoder.{index}")(x)
            # The original enlarges first. A 1 x 1 convolution gives the same before that, for a quarter of the work.
            x = stream.into_frames(_conv(x, frames * x.shape[-1], f"decoder.{start + 4}.conv", side=1), frames)
            x = _conv(stream.double(x), width, f"decoder.{start + 5}")
        return _pixels(_conv(nn.relu(x), 12, "decoder.22", bias=True), first)


def _pixels(x: jax.Array, first: bool) -> jax.Array:
    pixels = stream.unfold(x, rows_first=True).clip(0, 1)
    return pixels[:, stream.WanLatents.video_per_latent - 1 :] if first else pixels


class WithPrevious(nn.Module):
    """Appends the previous frame's channels to each frame's."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x, stream.with_past(self, x, 1)[:, :-1]], -1)


class SuperDecoder(nn.Module):
    """The decoder of taew2_2_super, which is wider, and has depthwise convolutions and pixel shuffles."""

    dtype: str

    @nn.compact
    def __call__(self, latents: jax.Array, first: bool) -> jax.Array:
        names = (f"decoder.{number}" for number in itertools.count())
        x = _conv(latents.astype(self.dtype), 512, next(names), side=1)
        for width, frames in (512, 1), (256, 2), (128, 2):
            for _ in range(3):
                depthwise = nn.Conv(
                    2 * width, (7, 7), feature_group_count=2 * width, use_bias=False, dtype=x.dtype, name=next(names)
                )
                y = nn.relu(_conv(depthwise(WithPrevious()(x)), 4 * width, next(names), side=1, bias=True))
                x += _conv(y, width, next(names), side=1)
            x = stream.unfold(nn.relu(_conv(x, 2 * width, next(names), bias=True)), rows_first=True)
            x = stream.into_frames(_conv(x, frames * width // 2, next(names), side=1), frames)
        return _pixels(_conv(x, 12, next(names), bias=True), first)
