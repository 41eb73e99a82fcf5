"""What the causal convolutional autoencoders share: running a video in chunks, with layers' last inputs as state."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import Params

_STREAM = "stream"
SCALE = 16  # Pixels along the side of a cell of Wan2.2's latents.
CHANNELS = 48  # Channels of Wan2.2's latents.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WanLatents:
    """The settings of an autoencoder for Wan2.2's latent space. All of these can read each other's latents."""

    size: tuple[int, int] = (384, 672)
    dtype: Literal["float32", "bfloat16"] = "bfloat16"

    video_per_latent: ClassVar[int] = 4
    local: ClassVar[bool] = False
    bilinear: ClassVar[bool] = True

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The shape (H, W, C) of a latent frame."""
        return self.size[0] // SCALE, self.size[1] // SCALE, CHANNELS

    def latent_space(self, params: Params) -> bytes:
        """Returns the bytes that identify the latent space, which are the same for any weights."""
        return b"Wan2.2"


def with_past(module: nn.Module, x: jax.Array, frames: int) -> jax.Array:
    """Prepends to `x` [B, T, ...] the `frames` frames that came before it, which are zeros at the start of a video.

    `module` keeps the last `frames` frames as its state, for the next chunk.
    """
    past = module.variable(_STREAM, "past", jnp.zeros, (len(x), frames, *x.shape[2:]), x.dtype)
    x = jnp.concatenate([past.value, x], 1)
    past.value = x[:, -frames:]
    return x


def run_in_chunks(
    module: nn.Module, params: Params, x: jax.Array, state: PyTree, first: int, size: int
) -> tuple[jax.Array, PyTree]:
    """Runs `module(chunk, is_first)` over `x` [B, T, ...], and returns the joined outputs and the new state.

    Chunks have `size` frames. Without `state`, `x` starts a video, and its first chunk has `first` frames.
    """
    apply: Callable = module.apply

    def step(state: PyTree, chunk: jax.Array) -> tuple[PyTree, jax.Array]:
        y, state = apply({"params": params, **(state or {})}, chunk, state is None, mutable=_STREAM)
        return state, y.astype(jnp.float32)

    parts = []
    if state is None:
        state, y = step(None, x[:, :first])
        x = x[:, first:]
        parts.append(y)
    if x.shape[1]:
        state, y = jax.lax.scan(step, state, x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1))
        parts.append(jax.lax.collapse(y.swapaxes(0, 1), 1, 3))
    return jnp.concatenate(parts, 1), state


def shapes(encoder: nn.Module, decoder: nn.Module, first: int) -> Params:
    """Returns the shapes of the weights of an `encoder`, whose first chunk has `first` frames, and of a `decoder`."""
    key = jax.random.key(0)
    pixels = jnp.zeros((1, first, SCALE, SCALE, 3))
    latents = jnp.zeros((1, 1, 1, 1, CHANNELS))
    return jax.eval_shape(
        lambda: {
            "encoder": encoder.init(key, pixels, True)["params"],
            "decoder": decoder.init(key, latents, True)["params"],
        }
    )


def fold(x: jax.Array, *, rows_first: bool) -> jax.Array:
    """Moves each 2 x 2 patch of [B, T, H, W, C] into the channels (pixel unshuffle).

    They are ordered as [C, row, column] if `rows_first`, and otherwise as [C, column, row].
    """
    b, t, h, w, c = x.shape
    x = x.reshape(b, t, h // 2, 2, w // 2, 2, c).transpose(0, 1, 2, 4, 6, *((3, 5) if rows_first else (5, 3)))
    return x.reshape(b, t, h // 2, w // 2, 4 * c)


def unfold(x: jax.Array, *, rows_first: bool) -> jax.Array:
    """Inverts `fold` (pixel shuffle)."""
    b, t, h, w, c = x.shape
    row, column = (5, 6) if rows_first else (6, 5)
    return x.reshape(b, t, h, w, c // 4, 2, 2).transpose(0, 1, 2, row, 3, column, 4).reshape(b, t, 2 * h, 2 * w, c // 4)


def double(x: jax.Array) -> jax.Array:
    """Doubles the height and width of [B, T, H, W, C] by repeating pixels."""
    return x.repeat(2, 2).repeat(2, 3)


def into_frames(x: jax.Array, count: int) -> jax.Array:
    """Splits the channels of each frame of [B, T, H, W, C] into `count` consecutive frames."""
    b, t, h, w, c = x.shape
    return jnp.moveaxis(x.reshape(b, t, h, w, count, c // count), 4, 2).reshape(b, t * count, h, w, c // count)
