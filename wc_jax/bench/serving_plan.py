"""Estimates from its shapes whether some devices can serve the paper's model. Nothing is allocated."""

import math
from typing import Any

import jax
from jax.sharding import AbstractMesh

from wc_jax.bench import blocks, workload
from wc_jax.errors import InputError
from wc_jax.models import serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.models.autoencoders.wan import WanVae
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY
from wc_jax.parallel.mesh import TENSOR
from wc_jax.training import cost

_WORKING = 0.5e9  # The bytes of a client's activations, frames and banks, as XLA lays them out for a GPU.
_DECODING = 3  # The decoder at work, as a multiple of the state that it keeps between latent frames.


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def memory(work: workload.Workload, chips: int, clients: int) -> dict[str, float]:
    """Returns the bytes on each of `chips` devices that share some `clients`, by part. The decoder is Wan2.2's."""
    spec = work.spec
    sizes = spec.generator
    generator = work.weights.generator
    layouts = serving.shardings(generator, AbstractMesh((chips,), (TENSOR,)))
    shards = jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(layout.shard_shape(x.shape), x.dtype), generator, layouts
    )
    frames = max(blocks.window_frames(work), 1 + spec.block * spec.sampling.opening_blocks)
    vae = Autoencoder(WanVae(), WanVae().param_shapes())
    _, kept = jax.eval_shape(Autoencoder.decode, vae, jax.ShapeDtypeStruct((1, 1, *spec.latent_shape), "float32"))
    return {
        "generator": _bytes(shards),
        "state model and depth head": _bytes(work.weights.state),
        "autoencoder": _bytes(vae),
        "KV caches": clients * 2 * sizes.layers * frames * math.prod(spec.token_grid) * sizes.dim * 2 / chips,
        "activations and banks": clients * _WORKING,
        "decoding": clients * _DECODING * _bytes(kept),
    }


def print_plan(clients: int, *, devices: int, kind: str, utilisation: float, fp8: bool) -> None:
    """Prints each way of splitting `clients` over `devices` of a `kind`, and raises an error if none fits."""
    work = workload.shapes_of_preset("paper", None, fp8=fp8)
    device = DEVICES[kind]
    room = USABLE_MEMORY * device.memory
    seconds = cost.block_flops(work.spec, blocks.window_frames(work)) / device.flops / utilisation
    fitting = []
    for chips in (n for n in range(1, min(devices, 8) + 1) if work.spec.generator.heads % n == devices % n == 0):
        groups = max(n for n in range(1, devices // chips + 1) if clients % n == 0)
        parts = memory(work, chips, clients // groups)
        peak = sum(parts.values())
        fitting += [chips] * (peak <= room)
        print(
            f"--chips {chips}: {clients // groups} client(s) on each of {groups} x {chips} {kind}. GB on each device:"
        )
        for name, size in (parts | {"= peak, estimated": peak}).items():
            print(f"  {name:28}{size / 1e9:8.2f}")
        busy = seconds * clients / groups / chips
        print(f"  The generator takes {busy:.2f} s of each second, at {utilisation:.0%} of the peak rate.")
    if not fitting:
        raise InputError(f"--serve: {clients} client(s) do not fit the {room / 1e9:.1f} GB usable; use more --devices")
    print(f"It fits the {room / 1e9:.1f} GB that are usable with --chips {' or '.join(map(str, fitting))}.")
