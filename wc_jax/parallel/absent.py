"""A stand-in for a pod that this machine does not have, on which a training run is rehearsed.

Its arrays are only shapes. Calling a program lowers or compiles it, and records what it would cost.
"""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from wc_jax.parallel import compiler, hlo
from wc_jax.parallel.devices import DEVICES, USABLE_MEMORY, Device
from wc_jax.parallel.mesh import BATCH, TRAINING_AXES, MeshShape, training_mesh
from wc_jax.parallel.pod import Pod
from wc_jax.parallel.topology import Topology

_WITHOUT_A_GPU: compiler.Options = {"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": True}
_FOUND_IN_CACHE = "Error reading persistent compilation cache entry.*Deserialize"
"""What JAX warns when it has found a program in its cache, and has no device to load it on."""


def leave_accelerators_alone() -> None:
    """Keeps this process from opening a device, or asking a cloud about one. Call it before JAX computes anything."""
    jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Lets cuDNN's attention compile without a driver, by lowering its custom call under a name that XLA ignores."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    real_name = fused.get_custom_call_name

    def opaque_name(*arguments: object, **options: object) -> str:
        return real_name(*arguments, **options).replace("__cudnn$", "absent_")

    with mock.patch.multiple(fused, check_cudnn_version=lambda: 91900, get_custom_call_name=opaque_name):
        yield


@dataclasses.dataclass(frozen=True)
class ProgramCost:
    """The cost of one program of a run. The figures are for one call on one device, and exist only if it compiled."""

    name: str
    peak_bytes: int | None = None  # The size of its arguments, results and temporaries.
    transfers: tuple[hlo.Transfer, ...] = ()
    kernels: tuple[hlo.Kernel, ...] = ()  # They are read only for a GPU.
    was_cached: bool = False


def placed(tree: PyTree, layout: PyTree) -> PyTree:
    """Returns the shapes of `tree`, with the shardings in `layout`."""

    def shape(x: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(shape, tree, jax.tree.broadcast(layout, tree))


def compile_without_device(
    lowered: jax.stages.Lowered, device: Device, options: compiler.Options
) -> tuple[jax.stages.Compiled, bool]:
    """Returns a program that is compiled for an absent `device`, and whether it was in the compilation cache."""
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", _FOUND_IN_CACHE)
        return lowered.compile(options | (_WITHOUT_A_GPU if device.platform == "gpu" else {})), bool(found)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the size of a program's arguments, results and temporaries on each device."""
    memory: Any = compiled.memory_analysis()
    new_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + new_results + memory.temp_size_in_bytes


class AbsentPod(Pod):
    """A `Pod` that runs nothing, and lists in `built` every program that it is asked to run."""

    def __init__(self, topology: Topology, shape: MeshShape, *, deterministic: bool = False, trips: float = 1) -> None:
        """Lays out `topology` as a mesh. `trips` is the mean trip count of loops whose length depends on data."""
        self.topology = topology
        self.device = DEVICES[topology.kind]
        self.built: list[ProgramCost] = []
        self._trips = trips
        # Compile-only devices do not say which node they are in, so the layout is checked on described devices.
        mesh: Mesh | AbstractMesh = training_mesh(shape, topology.described_devices())
        if topology.missing_compiler:
            cores = 2 if topology.kind in ("v4", "v5p") else 1
            device = AbstractDevice(self.device.kind, cores, self.device.platform)
            mesh = AbstractMesh(mesh.axis_sizes, TRAINING_AXES, (AxisType.Auto,) * 3, abstract_device=device)
        else:
            mesh = training_mesh(shape, topology.compile_only_devices())
        super().__init__(mesh, USABLE_MEMORY * self.device.memory, deterministic=deterministic)

    def place(self, tree: PyTree, layout: P | None = None) -> PyTree:
        return placed(tree, self._laid_out(tree, layout))

    def own_rows(self, batch_size: int) -> list[int]:
        return [0]

    def assemble(self, rows: PyTree, batch_size: int) -> PyTree:
        return self.place(jax.tree.map(lambda x: np.broadcast_to(x, (batch_size, *x.shape[1:])), rows), BATCH)

    def fetch(self, tree: PyTree) -> PyTree:
        """Returns zeros, which take no memory."""
        if not all(x.sharding.shard_shape(x.shape) == x.shape for x in jax.tree.leaves(tree)):
            raise ValueError("a host cannot read an array that is split over the devices")
        return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), tree)

    def _stacked(self, like: jax.Array, layers: Iterator[np.ndarray]) -> np.ndarray:
        return np.broadcast_to(next(layers), like.shape)

    def _compile(self, name: str, traced: jax.stages.Traced, layout: PyTree) -> Callable:
        lowered = traced.lower(lowering_platforms=("cuda" if self.device.platform == "gpu" else "tpu",))
        self.built.append(ProgramCost(name) if self.topology.missing_compiler else self._measured(name, lowered))
        results = placed(traced.out_info, layout)
        return lambda *_: results

    def _measured(self, name: str, lowered: jax.stages.Lowered) -> ProgramCost:
        compiled, was_cached = compile_without_device(lowered, self.device, self.compiler_options)
        module = hlo.Module.parse(compiled.as_text() or "", devices=self.mesh.size, unknown_trips=self._trips)
        kernels = tuple(module.kernels()) if self.device.platform == "gpu" else ()
        return ProgramCost(name, peak_bytes(compiled), tuple(module.transfers()), kernels, was_cached)

    def _accepts(self, options: compiler.Options) -> bool:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _FOUND_IN_CACHE)
            return super()._accepts(options)
