"""The least time that a closed-loop block can take on a GPU, by part, from the program that XLA compiles for it."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.bench import blocks
from wc_jax.bench.measure import Figures
from wc_jax.bench.workload import Workload
from wc_jax.client.decoding import jitted_decoder
from wc_jax.client.mesh_driver import jitted_functions
from wc_jax.data import made_up
from wc_jax.errors import InputError
from wc_jax.models import serving
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.parallel import absent, hlo
from wc_jax.parallel.devices import DEVICES, Device
from wc_jax.parallel.mesh import CLIENT, TENSOR
from wc_jax.parallel.topology import Topology

# The fractions of a GPU's stated rates that its best kernels sustain. For an H100 they are 798 TFLOP/s and 3.0 TB/s.
_ARITHMETIC = 0.807
_BANDWIDTH = 0.896
_LAUNCH_MS = 0.002  # What each kernel costs besides its work. That is the least of the usual 2 to 4 microseconds.


def traced_block(work: Workload, mesh: Mesh | AbstractMesh, clients: int) -> jax.stages.Traced:
    """Returns a block of that many `clients`, traced as a session runs it. `work` needs only its weights' shapes."""
    spec = work.spec
    source = made_up.replay(spec.game, spec.clock, spec.latent_shape, clients=clients, frames=1 + spec.block)
    weights = absent.placed(work.weights, serving.shardings(work.weights, mesh))
    start, step, _ = jitted_functions(work.client, mesh)
    with absent.without_cudnn(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.eval_shape(start, weights, 0, source.infos, source.first_latents, source.at(slice(1)))
        state = absent.placed(state, NamedSharding(mesh, P(CLIENT)))
        return step.trace(weights, state, next(source.by_block()))


def _compiled_decoder(work: Workload, mesh: Mesh, device: Device, clients: int) -> jax.stages.Compiled:
    """Returns the program with which a session decodes one client's block."""
    autoencoder = absent.placed(jax.eval_shape(Autoencoder.narrowed, work.autoencoder), NamedSharding(mesh, P()))
    first, block = (
        jax.ShapeDtypeStruct((clients, n, *work.spec.latent_shape), "float32") for n in (1, work.spec.block)
    )
    program = jitted_decoder(mesh, 1)
    state = absent.placed(jax.eval_shape(program, autoencoder, first, 0, None)[1], NamedSharding(mesh, P(CLIENT)))
    lowered = program.trace(autoencoder, block, 0, state).lower(lowering_platforms=("cuda",))
    return absent.compile_without_device(lowered, device, {})[0]


def _peak_with_decoder(block: jax.stages.Compiled, decoder: jax.stages.Compiled, clients: int) -> int:
    """Returns the most bytes that a device holds while it runs either program, with the other's arguments at rest."""
    generating: Any = block.memory_analysis()
    decoding: Any = decoder.memory_analysis()
    at_work = max(
        absent.peak_bytes(x) - y.argument_size_in_bytes for x, y in ((block, generating), (decoder, decoding))
    )
    states = (clients - 1) * decoding.alias_size_in_bytes
    return generating.argument_size_in_bytes + decoding.argument_size_in_bytes + states + at_work


def _part(kernel: hlo.Kernel, weights: set[int], cache: int) -> str:
    """Names the part that a kernel belongs to, given the sizes of the layers' matrices and of a layer's KV cache."""
    if kernel.kind != "copy":
        return kernel.kind
    if kernel.sizes[0] == cache and kernel.traffic < 4 * cache:  # It moves less than a copy of the cache would.
        return "cache_writes"
    if cache in kernel.sizes:
        return "cache_copies"
    return "weight_copies" if weights.intersection(kernel.sizes) else "other_copies"


def report(work: Workload, topology: Topology, clients: int, decoders: Mapping[str, Autoencoder]) -> Figures:
    """Returns the floors of a block whose `clients` share all devices of `topology`. Transfers count as free.

    With a carried KV cache they are means over its blocks. There are totals for the workload's decoder and for others.
    """
    chips = topology.count
    serving.require_chips(work.spec.generator, chips)
    device = DEVICES[topology.kind]
    if device.platform != "gpu" or topology.missing_compiler:
        raise InputError('--compile_for: needs a GPU such as h100, and its compiler from `pip install ".[rehearsal]"`')
    mesh = Mesh(np.array(topology.compile_only_devices())[None], (CLIENT, TENSOR))
    with absent.without_cudnn():
        lowered = traced_block(work, mesh, clients).lower(lowering_platforms=("cuda",))
    compiled, _ = absent.compile_without_device(lowered, device, {})
    sizes = work.spec.generator
    weights = {x.size // chips for x in jax.tree.leaves(work.weights.generator["blocks"].layers[0]) if x.ndim == 2}
    cache = clients * blocks.window_frames(work) * math.prod(work.spec.token_grid) * sizes.dim // chips
    sustained = device._replace(flops=_ARITHMETIC * device.flops, bandwidth=_BANDWIDTH * device.bandwidth)
    parts = ("products", "attention", "elementwise", "weight_copies", "cache_copies", "cache_writes", "other_copies")
    figures: Figures = dict.fromkeys([f"{part}_ms" for part in ("roofline", *parts)], 0.0)
    figures |= {"weight_and_cache_copies_gb": 0.0, "kernels": 0}
    prefills = 1 / work.spec.sampling.prefill_every
    shares = {"due_prefill": prefills, "between_prefills": 1 - prefills}
    for kernel in hlo.Module.parse(compiled.as_text() or "", devices=chips, shares=shares).kernels():
        part = _part(kernel, weights, cache)
        for key in ("roofline_ms", f"{part}_ms"):
            figures[key] += 1e3 * kernel.seconds(sustained)
        figures["weight_and_cache_copies_gb"] += kernel.times * kernel.traffic / 1e9 * (part in parts[3:5])
        figures["kernels"] += kernel.times
    figures |= {"launches_ms": _LAUNCH_MS * figures["kernels"], "peak_gb": absent.peak_bytes(compiled) / 1e9}
    for prefix, autoencoder in {"": work.autoencoder, **{f"{name}_": x for name, x in decoders.items()}}.items():
        decoder = _compiled_decoder(work.replace(autoencoder=autoencoder), mesh, device, clients)
        kernels = hlo.Module.parse(decoder.as_text() or "", devices=chips).kernels()
        decoding = clients * sum(1e3 * kernel.seconds(sustained) + _LAUNCH_MS * kernel.times for kernel in kernels)
        figures[f"{prefix}decoding_ms"] = decoding
        figures[f"{prefix}total_ms"] = figures["roofline_ms"] + figures["launches_ms"] + decoding
        figures[f"{prefix}peak_with_decoder_gb"] = _peak_with_decoder(compiled, decoder, clients) / 1e9
    return {"compiled_for": f"{chips} x {device.kind}", **figures}
