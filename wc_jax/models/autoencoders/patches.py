"""The small autoencoder: a linear code for each space-time patch, and a causal convolutional decoder over it."""

import dataclasses
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array, Params
from wc_jax.models.layers import ZEROS

_CELLS = 4  # Cells of the refiner's grid along the side of a patch.


@dataclasses.dataclass(frozen=True)
class PatchAutoencoder:
    """The sizes and functions of the small autoencoder.

    Its weights are the patches' `mean`, the `encoder` and `decoder` matrices, and the `refiner`.
    """

    kind: Literal["patches"] = "patches"
    size: tuple[int, int] = (72, 96)  # The height and width of a video frame.
    video_per_latent: int = 4
    patch: int = 12
    channels: int = 64
    hidden: int = 48

    local: ClassVar[bool] = True
    bilinear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.patch <= 0 or self.patch % _CELLS:
            raise ValueError(f"patch must be a multiple of {_CELLS}")
        if self.video_per_latent < 1:
            raise ValueError("video_per_latent must be positive")
        if any(side <= 0 or side % self.patch for side in self.size):
            raise ValueError(f"size must be multiples of {self.patch}")

    @property
    def refiner(self) -> "Refiner":
        """The network that improves the linear decoder's frames."""
        return Refiner(self.hidden, self.patch // _CELLS)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The shape (H, W, C) of a latent frame."""
        return self.size[0] // self.patch, self.size[1] // self.patch, self.channels

    def param_shapes(self) -> Params:
        """Returns the shapes of the weights, without allocating them."""

        def init() -> Params:
            frames = jnp.zeros((1, self.video_per_latent, *self.size, 3))
            patch = self.video_per_latent * self.patch**2 * 3
            refiner = self.refiner.init(jax.random.key(0), frames, frames[:, 0])["params"]
            matrix = jnp.zeros((patch, self.channels))
            return {"mean": matrix[:, 0], "encoder": matrix, "decoder": matrix.T, "refiner": refiner}

        return jax.eval_shape(init)

    def latent_space(self, params: Params) -> bytes:
        """Returns the bytes that identify the latent space: those of the mean and the encoder."""
        return b"".join(np.asarray(params[name], np.float32).tobytes() for name in ("mean", "encoder"))

    def encode(self, params: Params, pixels: jax.Array) -> jax.Array:
        """Returns the latents [B, F, H, W, C] of `pixels`. The first video frame is repeated to fill latent frame 0."""
        pixels = pixels[:, np.maximum(np.arange(1 - self.video_per_latent, pixels.shape[1]), 0)]
        patches = patchify(pixels.reshape(len(pixels), -1, self.video_per_latent, *pixels.shape[2:]), self.patch)
        return jnp.matmul(patches - params["mean"], params["encoder"], precision="highest")

    def linear_frames(self, params: Params, latents: jax.Array) -> jax.Array:
        """Decodes latents [..., H, W, C] as frames [..., V, height, width, 3], without the refiner."""
        return unpatchify(latents @ params["decoder"] + params["mean"], self.patch)

    def refine(self, params: Params, frames: jax.Array, before: jax.Array) -> Array:
        """Applies the `Refiner`, whose own weights are `params`."""
        return self.refiner.apply({"params": params}, frames, before)

    def decode(self, params: Params, latents: jax.Array, state: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns the pixels of `latents`, and as the next `state` the last frame before it was refined."""
        frames = self.linear_frames(params, latents)
        last = frames[:, :, -1]
        before = jnp.concatenate([last[:, :1] if state is None else state, last[:, :-1]], 1)
        video = jax.lax.collapse(jax.vmap(self.refine, (None, 0, 0))(params["refiner"], frames, before), 1, 3)
        return video[:, self.video_per_latent - 1 :] if state is None else video, last[:, -1:]


def patchify(video: Array, size: int) -> Array:
    """Turns [..., frames, height, width, c] into [..., height / size, width / size, frames * size * size * c]."""
    *lead, frames, height, width, channels = video.shape
    x = video.reshape(-1, frames, height // size, size, width // size, size, channels)
    return x.transpose(0, 2, 4, 1, 3, 5, 6).reshape(*lead, height // size, width // size, -1)


def unpatchify(patches: jax.Array, size: int) -> jax.Array:
    """Inverts `patchify` for RGB frames."""
    *lead, rows, columns, width = patches.shape
    x = patches.reshape(-1, rows, columns, width // (3 * size**2), size, size, 3)
    return x.transpose(0, 3, 1, 4, 2, 5, 6).reshape(*lead, -1, rows * size, columns * size, 3)


class Refiner(nn.Module):
    """Removes the seams between patches from frames [B, V, height, width, 3], given the frame `before` them."""

    hidden: int
    cell: int  # Pixels along the side of a cell of its grid.

    @nn.compact
    def __call__(self, frames: jax.Array, before: jax.Array) -> jax.Array:
        x = nn.Conv(self.hidden, (3, 3))(4 * patchify(jnp.concatenate([before[:, None], frames], 1), self.cell) - 1.5)
        place = self.param("place", ZEROS, (_CELLS, _CELLS, self.hidden))
        x = x + place[np.ix_(*(np.arange(n) % _CELLS for n in x.shape[1:3]))]
        x = x + nn.Conv(self.hidden, (3, 3))(nn.relu(nn.Conv(self.hidden, (3, 3))(nn.relu(x))))
        x = nn.Dense(frames.shape[1] * 3 * self.cell**2, kernel_init=ZEROS)(x)
        return frames + unpatchify(x, self.cell) / 4
