"""The small autoencoder: a linear code for each space-time patch, and a causal convolutional decoder over it."""

import dataclasses
import hashlib

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from wc_jax.arrays import Array
from wc_jax.game import VIDEO_PER_LATENT
from wc_jax.models.layers import ZEROS, Params


@dataclasses.dataclass(frozen=True)
class AutoencoderConfig:
    size: tuple[int, int] = (48, 64)  # Of a video frame.
    patch: int = 8
    channels: int = 64
    hidden: int = 48

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.size[0] // self.patch, self.size[1] // self.patch, self.channels

    def param_shapes(self) -> Params:
        def init() -> Params:
            frames, patch = jnp.zeros((1, VIDEO_PER_LATENT, *self.size, 3)), VIDEO_PER_LATENT * self.patch**2 * 3
            refiner = Refiner(self.hidden).init(jax.random.key(0), frames, frames[:, 0])["params"]
            matrix = jnp.zeros((patch, self.channels))
            return {"mean": matrix[:, 0], "encoder": matrix, "decoder": matrix.T, "refiner": refiner}

        return jax.eval_shape(init)


def patchify(video: Array, size: int) -> Array:
    """[..., frames, height, width, c] to [..., height / size, width / size, frames * size * size * c]."""
    *lead, frames, height, width, channels = video.shape
    x = video.reshape(-1, frames, height // size, size, width // size, size, channels)
    return x.transpose(0, 2, 4, 1, 3, 5, 6).reshape(*lead, height // size, width // size, -1)


def unpatchify(patches: jax.Array, size: int) -> jax.Array:
    """The inverse of `patchify`, for the RGB frames of a latent frame."""
    *lead, rows, columns, _ = patches.shape
    x = patches.reshape(-1, rows, columns, VIDEO_PER_LATENT, size, size, 3)
    return x.transpose(0, 3, 1, 4, 2, 5, 6).reshape(*lead, VIDEO_PER_LATENT, rows * size, columns * size, 3)


class Refiner(nn.Module):
    """Removes the patch grid from frames [N, 4, height, width, 3], given the frame before them."""

    hidden: int

    @nn.compact
    def __call__(self, frames: jax.Array, before: jax.Array) -> jax.Array:
        x = nn.Conv(self.hidden, (3, 3))(4 * patchify(jnp.concatenate([before[:, None], frames], 1), 2) - 1.5)
        x = x + self.param("place", ZEROS, (4, 4, self.hidden))[np.ix_(*(np.arange(n) % 4 for n in x.shape[1:3]))]
        x = x + nn.Conv(self.hidden, (3, 3))(nn.relu(nn.Conv(self.hidden, (3, 3))(nn.relu(x))))
        return frames + unpatchify(nn.Dense(VIDEO_PER_LATENT * 12, kernel_init=ZEROS)(x), 2) / 4


class Autoencoder(flax.struct.PyTreeNode):
    """`params` has the patches' `mean`, the `encoder` and `decoder` matrices, and the `refiner`."""

    config: AutoencoderConfig = flax.struct.field(pytree_node=False)
    params: Params

    @property
    def fingerprint(self) -> str:
        """Names the latent space. A better decoder leaves it unchanged."""
        arrays = (np.asarray(self.params[name], np.float32).tobytes() for name in ("mean", "encoder"))
        return hashlib.sha256(repr(self.config.latent_shape).encode() + b"".join(arrays)).hexdigest()

    @jax.jit
    def encode(self, video: jax.Array) -> jax.Array:
        """uint8 frames [..., 4F - 3, height, width, 3] to latents [..., F, H, W, C]."""
        pixels = video[..., np.maximum(np.arange(1 - VIDEO_PER_LATENT, video.shape[-4]), 0), :, :, :] / 255
        groups = pixels.reshape(*video.shape[:-4], -1, VIDEO_PER_LATENT, *video.shape[-3:])
        patches = patchify(groups, self.config.patch) - self.params["mean"]
        return jnp.matmul(patches, self.params["encoder"], precision="highest")

    def linear_frames(self, latents: jax.Array) -> jax.Array:
        """Latents [..., H, W, C] to frames [..., 4, height, width, 3] in 0..1, before the refiner."""
        return unpatchify(latents @ self.params["decoder"] + self.params["mean"], self.config.patch)

    def refine(self, frames: jax.Array, before: jax.Array) -> Array:
        return Refiner(self.config.hidden).apply({"params": self.params["refiner"]}, frames, before)

    @jax.jit
    def decode(self, latents: jax.Array, state: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Latents [B, F, H, W, C] to uint8 frames [B, T, height, width, 3], and the state for the latents after them.

        Without `state` the latents start a video, so the first gives one frame instead of four.
        """
        frames = self.linear_frames(latents)
        last = frames[:, :, -1]
        before = jnp.concatenate([last[:, :1] if state is None else state, last[:, :-1]], 1)
        video = jax.lax.collapse(jax.vmap(self.refine)(frames, before), 1, 3)
        video = video[:, VIDEO_PER_LATENT - 1 :] if state is None else video
        return jnp.round(255 * jnp.clip(video, 0, 1)).astype(jnp.uint8), last[:, -1:]
