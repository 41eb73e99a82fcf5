"""Decodes the videos of the clients on a mesh, block by block. Each device decodes its own clients."""

import functools

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from wc_jax.arrays import Array
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.parallel import compiler, hosts
from wc_jax.parallel.mesh import CLIENT


@functools.lru_cache(maxsize=8)
def jitted_decoder(mesh: Mesh | AbstractMesh, count: int) -> jax.stages.Wrapped:
    """Returns a program that decodes `count` clients of each device, from number `first` on. It donates their state."""

    def decode(
        autoencoder: Autoencoder, latents: jax.Array, first: jax.Array, state: PyTree
    ) -> tuple[jax.Array, PyTree]:
        return autoencoder.decode(jax.lax.dynamic_slice_in_dim(latents, first, count), state)

    layouts = P(), P(CLIENT), P(), P(CLIENT)
    mapped = jax.shard_map(decode, mesh=mesh, in_specs=layouts, out_specs=P(CLIENT), check_vma=False)
    return jax.jit(mapped, donate_argnums=3, compiler_options=compiler.client_options(mesh))


class Decoder:
    """The decoder of N clients. Wan's needs gigabytes for each, so a device's clients take turns with it.

    Attributes:
        states: What it keeps from one block to the next, for each turn. `dispatch` reuses their buffers.
    """

    def __init__(self, autoencoder: Autoencoder, mesh: Mesh, clients: int) -> None:
        """Takes an `autoencoder` that is on every device of the `mesh`."""
        self._autoencoder = autoencoder
        self._devices = mesh.shape[CLIENT]
        own = clients // self._devices
        at_once = own if autoencoder.config.local else 1
        self._program = jitted_decoder(mesh, at_once)
        self.states: list[PyTree] = [None] * (own // at_once)

    def dispatch(self, latents: Array) -> list[jax.Array]:
        """Has the devices decode the next `latents` [N, F, H, W, C], without waiting for them."""
        turns = []
        for number, state in enumerate(self.states):
            frames, self.states[number] = self._program(self._autoencoder, latents, number, state)
            turns.append(frames)
        return turns

    def fetch(self, turns: list[jax.Array]) -> np.ndarray:
        """Returns what `dispatch` has begun, as frames [N, T, height, width, 3]. Every host of the mesh must ask."""
        by_device = [frames.reshape(self._devices, -1, *frames.shape[1:]) for frames in hosts.gather(turns)]
        return np.concatenate(by_device, 1).reshape(-1, *turns[0].shape[1:])
