"""Estimates from their shapes how many clients of a model fit on some devices. Nothing is allocated."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from wc_jax.arrays import Params, tree_bytes
from wc_jax.errors import InputError
from wc_jax.game import COUNTER_STRIKE
from wc_jax.models import presets, serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder, AutoencoderConfig
from wc_jax.models.quantized import Format
from wc_jax.models.spec import ModelConfig, ModelSpec
from wc_jax.parallel import devices
from wc_jax.parallel.mesh import TENSOR, client_mesh

# These are fitted to what XLA compiles for the paper's model on a GPU.
_WORKING = 0.2  # A client's activations, frames and banks, as a multiple of its KV cache.
_DECODING = 2.5  # The decoder at work, as a multiple of the state that it keeps between latent frames.
_STATE_MODEL_BYTES = 1.58e9  # The released state model and depth head.


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a model's clients hold on their devices. The weights may be only shapes."""

    spec: ModelSpec
    generator: Params  # As `serving.for_clients` gives them.
    autoencoder: Autoencoder
    other_bytes: float  # The state model and the depth head.

    @classmethod
    def of_release(
        cls, decoder: AutoencoderConfig, *, eight_bits: Format | None, model: ModelConfig = presets.PAPER
    ) -> "Needs":
        """Returns the needs of a `model` of the released size, with that `decoder`."""
        spec = ModelSpec(**vars(model), stage=4, game=COUNTER_STRIKE, latent_shape=decoder.latent_shape)
        prompt = jax.ShapeDtypeStruct((1, 1, spec.generator.text_dim), jnp.float32)
        for_clients = functools.partial(serving.for_clients, spec.generator, eight_bits=eight_bits)
        stored = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), spec.param_shapes())
        autoencoder = Autoencoder(decoder, decoder.param_shapes())
        return cls(spec, jax.eval_shape(for_clients, stored, prompt), autoencoder, _STATE_MODEL_BYTES)

    @functools.cached_property
    def _decoder_state(self) -> int:
        latents = jax.ShapeDtypeStruct((1, 1, *self.spec.latent_shape), jnp.float32)
        return tree_bytes(jax.eval_shape(Autoencoder.decode, self.autoencoder, latents)[1])

    def parts(self, clients: int, chips: int) -> dict[str, float]:
        """Returns the bytes at their peak on each of `chips` devices that share some `clients`, by part."""
        spec = self.spec
        sizes = spec.generator
        layouts = serving.shardings(self.generator, AbstractMesh((chips,), (TENSOR,)))
        shards = jax.tree.map(
            lambda x, y: jax.ShapeDtypeStruct(y.shard_shape(x.shape), x.dtype), self.generator, layouts
        )
        frames = 1 + max(spec.sampling.recent + 2 * spec.block, spec.block * spec.sampling.opening_blocks)
        cache = 2 * sizes.layers * frames * math.prod(spec.token_grid) * sizes.dim * jnp.dtype(sizes.dtype).itemsize
        caches = clients * cache / chips
        carried = caches if spec.carries_cache else 0
        generating = caches - carried + clients * cache * _WORKING
        return {
            "generator": tree_bytes(shards),
            "state model and depth head": self.other_bytes,
            "autoencoder": tree_bytes(jax.eval_shape(Autoencoder.narrowed, self.autoencoder)),
            "the decoder's states": clients * self._decoder_state,
            "KV caches and work, or decoding": carried + max(generating, _DECODING * self._decoder_state),
        }

    def _on_this_mesh(self, clients: int, chips: int) -> float:
        local = clients * chips // client_mesh(clients, chips=chips).size
        return sum(self.parts(local, chips).values())

    def most_clients(self, wanted: int, chips: int) -> int:
        """Returns the most clients, up to those `wanted`, that the hosts can share and hold. It may be 0."""
        counts = (count for count in range(wanted, 0, -1) if count % jax.process_count() == 0)
        return next((count for count in counts if self._on_this_mesh(count, chips) <= devices.memory_bytes()), 0)

    def require(self, clients: int, chips: int) -> None:
        """Raises an error unless that many `clients` fit the devices."""
        if (needed := self._on_this_mesh(clients, chips)) > (room := devices.memory_bytes()):
            fitting = self.most_clients(clients, chips)
            remedy = (
                f"pass --clients {fitting}" if fitting else "decode with taew2_2, or pass --quantize auto or --chips"
            )
            raise InputError(
                f"--model: {clients} client(s) need about {needed / 1e9:.1f} GB of a device, and this "
                f"{jax.local_devices()[0].device_kind} has {room / 1e9:.1f}; {remedy}"
            )
