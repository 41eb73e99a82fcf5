"""The Wan2.2 VAE, without its unused variance. Modules have the names of the original tensors."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.models.autoencoders import stream

_MEAN = np.array([
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
], np.float32)  # fmt: skip
_STD = np.array([
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
], np.float32)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class WanVae(stream.WanLatents):
    """The sizes and functions of the Wan2.2 VAE. The defaults are the published model's."""

    kind: Literal["wan"] = "wan"
    dim: int = 160
    decoder_dim: int = 256
    multipliers: tuple[int, int, int, int] = (1, 2, 4, 4)
    blocks: int = 2

    def param_shapes(self) -> Params:
        """Returns the shapes of the weights, without allocating them."""
        return stream.shapes(Encoder(self), Decoder(self), first=1)

    def encode(self, params: Params, pixels: jax.Array) -> jax.Array:
        """Returns the latents of `pixels`: the posterior's means, normalised in each channel."""
        means, _ = stream.run_in_chunks(
            Encoder(self), params["encoder"], 2 * pixels - 1, None, 1, self.video_per_latent
        )
        return (means - _MEAN) / _STD

    def decode(self, params: Params, latents: jax.Array, state: PyTree) -> tuple[jax.Array, PyTree]:
        """Returns the pixels of `latents`, and the state for the latents that follow."""
        pixels, state = stream.run_in_chunks(Decoder(self), params["decoder"], latents * _STD + _MEAN, state, 1, 1)
        return pixels / 2 + 0.5, state


class CausalConv(nn.Conv):
    """A 3D convolution that reads each frame and the two before it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(stream.with_past(self, x, 2))


def _conv(x: jax.Array, features: int, name: str, side: int = 3) -> jax.Array:
    padding = (0, side // 2, side // 2)
    return CausalConv(features, (3, side, side), padding=padding, dtype=x.dtype, name=name)(x)


def _pointwise(x: jax.Array, features: int, name: str, axes: int = 3) -> jax.Array:
    return nn.Conv(features, (1,) * axes, dtype=x.dtype, name=name)(x)


def _norm(x: jax.Array, name: str) -> jax.Array:
    return nn.RMSNorm(1e-24, x.dtype, name=name)(x)


def _residual(x: jax.Array, features: int, name: str) -> jax.Array:
    y = _conv(nn.silu(_norm(x, f"{name}.residual.0")), features, f"{name}.residual.2")
    y = _conv(nn.silu(_norm(y, f"{name}.residual.3")), features, f"{name}.residual.6")
    return y + (x if x.shape[-1] == features else _pointwise(x, features, f"{name}.shortcut"))


def _middle(x: jax.Array, name: str) -> jax.Array:
    """Applies two residual blocks, with single-head attention within each frame between them."""
    width = x.shape[-1]
    x = _residual(x, width, f"{name}.0")
    qkv = _pointwise(_norm(x, f"{name}.1.norm"), 3 * width, f"{name}.1.to_qkv", axes=2)
    q, k, v = jnp.split(qkv.reshape(x.shape[0] * x.shape[1], -1, 1, 3 * width), 3, -1)
    x += _pointwise(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), width, f"{name}.1.proj", axes=2)
    return _residual(x, width, f"{name}.2")


def _average_down(x: jax.Array, features: int, frames: int, first: bool) -> jax.Array:
    """Returns a down stage's shortcut, which averages 2 x 2 pixels of `frames` frames into `features` channels."""
    padding = frames - 1 if first else 0
    x = stream.fold(jnp.pad(x, [(0, 0), (padding, 0), *[(0, 0)] * 3]), rows_first=True)
    b, _, h, w, c = x.shape
    x = x.reshape(b, -1, frames, h, w, c // 4, 4).transpose(0, 1, 3, 4, 5, 2, 6)
    return x.reshape(*x.shape[:4], features, -1).mean(-1)


def _copy_up(x: jax.Array, features: int, frames: int, first: bool) -> jax.Array:
    """Returns an up stage's shortcut, which copies each pixel to 2 x 2 pixels of `frames` frames."""
    b, _, h, w, c = x.shape
    x = x.repeat(4 * frames * features // c, -1).reshape(b, -1, h, w, features, frames, 4)
    x = stream.unfold(jnp.moveaxis(x, 5, 2).reshape(b, -1, h, w, 4 * features), rows_first=True)
    return x[:, frames - 1 :] if first else x


class TimeDown(nn.Conv):
    """A convolution that halves the frame rate. The first frame of a video passes unchanged."""

    @nn.compact
    def __call__(self, x: jax.Array, first: bool) -> jax.Array:  # type: ignore[override]
        frames = stream.with_past(self, x, 1)
        if first and self.is_initializing():
            super().__call__(x.repeat(3, 1))
        return x if first else super().__call__(frames)


class Encoder(nn.Module):
    """Encodes four video frames, or the `first` of a video alone, as one latent frame."""

    config: WanVae

    @nn.compact
    def __call__(self, pixels: jax.Array, first: bool) -> jax.Array:
        config = self.config
        x = _conv(stream.fold(pixels.astype(config.dtype), rows_first=False), config.dim, "encoder.conv1")
        for stage, width in enumerate(config.dim * np.array(config.multipliers)):
            name = f"encoder.downsamples.{stage}.downsamples"
            skip = x
            for index in range(config.blocks):
                x = _residual(x, width, f"{name}.{index}")
            if stage < 3:
                name = f"{name}.{config.blocks}"
                x = nn.Conv(width, (3, 3), 2, ((0, 1), (0, 1)), dtype=config.dtype, name=f"{name}.resample.1")(x)
                if stage:
                    down = TimeDown(width, (3, 1, 1), (2, 1, 1), "VALID", dtype=config.dtype, name=f"{name}.time_conv")
                    x = down(x, first)
                skip = _average_down(skip, width, 2 if stage else 1, first)
            x += skip
        x = nn.silu(_norm(_middle(x, "encoder.middle"), "encoder.head.0"))
        x = _pointwise(_conv(x, 2 * stream.CHANNELS, "encoder.head.2"), 2 * stream.CHANNELS, "conv1")
        return x[..., : stream.CHANNELS]


class Decoder(nn.Module):
    """Decodes a latent frame as four video frames, or as one if it is the `first` of a video."""

    config: WanVae

    @nn.compact
    def __call__(self, latents: jax.Array, first: bool) -> jax.Array:
        config = self.config
        widths = config.decoder_dim * np.array(config.multipliers[::-1])
        x = _conv(_pointwise(latents.astype(config.dtype), stream.CHANNELS, "conv2"), widths[0], "decoder.conv1")
        x = _middle(x, "decoder.middle")
        for stage, width in enumerate(widths):
            name = f"decoder.upsamples.{stage}.upsamples"
            skip = x
            for index in range(config.blocks + 1):
                x = _residual(x, width, f"{name}.{index}")
            name = f"{name}.{config.blocks + 1}"
            if stage < 2:  # The first frame passes unchanged, and enters this layer's past as zeros.
                doubled = _conv(jnp.zeros_like(x) if first else x, 2 * width, f"{name}.time_conv", side=1)
                x = x if first else stream.into_frames(doubled, 2)
            if stage < 3:
                x = nn.Conv(width, (3, 3), dtype=config.dtype, name=f"{name}.resample.1")(stream.double(x))
                x += _copy_up(skip, width, 2 if stage < 2 else 1, first)
        return stream.unfold(_conv(nn.silu(_norm(x, "decoder.head.0")), 12, "decoder.head.2"), rows_first=False)
