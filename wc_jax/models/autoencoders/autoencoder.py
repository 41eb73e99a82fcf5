"""One interface to every autoencoder. All are causal, and give F latent frames for 1 + V (F - 1) video frames."""

import hashlib

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from wc_jax.arrays import Params
from wc_jax.models.autoencoders.patches import PatchAutoencoder
from wc_jax.models.autoencoders.stream import WanLatents
from wc_jax.models.autoencoders.tae import TinyVae
from wc_jax.models.autoencoders.wan import WanVae

AutoencoderConfig = PatchAutoencoder | WanVae | TinyVae
"""The config of any autoencoder. Each has a frame `size`, a `latent_shape` and a temporal stride `video_per_latent`.

Video is resized to `size` bilinearly if the config is `bilinear`, and otherwise by averaging. The config is `local` if
a latent frame depends on its own video frames alone.
"""


class Autoencoder(flax.struct.PyTreeNode):
    """An autoencoder of any kind, with its weights."""

    config: AutoencoderConfig = flax.struct.field(pytree_node=False)
    params: Params

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the latent space. It does not depend on the decoder."""
        space = repr(self.config.latent_shape).encode() + self.config.latent_space(self.params)
        return hashlib.sha256(space).hexdigest()

    def narrowed(self) -> "Autoencoder":
        """Returns a copy with its kernels in the type in which they are applied. It gives the same results."""
        dtype = self.config.dtype if isinstance(self.config, WanLatents) else jnp.float32
        cast = jax.tree.map_with_path(lambda path, x: x.astype(dtype) if path[-1].key == "kernel" else x, self.params)
        return self.replace(params=cast)

    def on_device(self) -> "Autoencoder":
        """Returns a `narrowed` copy with its weights on the device, which saves moving them there on every call."""
        return jax.device_put(self.narrowed())

    @jax.jit
    def encode(self, video: jax.Array) -> jax.Array:
        """Encodes frames [..., T, height, width, 3] in 0..255 as latents [..., F, H, W, C]."""
        latents = self.config.encode(self.params, video.reshape(-1, *video.shape[-4:]) / 255)
        return latents.reshape(*video.shape[:-4], *latents.shape[1:])

    @jax.jit
    def decode(self, latents: jax.Array, state: PyTree = None) -> tuple[jax.Array, PyTree]:
        """Decodes latents [B, F, H, W, C] as uint8 frames [B, T, height, width, 3].

        It also returns the `state` with which to decode the latents that follow. Without `state` the latents start a
        video, so the first gives one frame instead of V.
        """
        pixels, state = self.config.decode(self.params, latents, state)
        return jnp.round(255 * jnp.clip(pixels, 0, 1)).astype(jnp.uint8), state
