"""The meshes, the one rule that shards weights, optimizer state and EMA, and the layouts of activations.

A training mesh has three axes. Samples are split over `data` and `fsdp`, and each sample's tokens over `sequence`.
Weights are split over `fsdp` and `sequence`, so `data` counts their copies.

A mesh of clients has the axis `client`, and `tensor` too if each client's generator is split over several devices.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from wc_jax.errors import InputError

DATA = "data"
FSDP = "fsdp"
SEQUENCE = "sequence"
CLIENT = "client"
TENSOR = "tensor"
TRAINING_AXES = DATA, FSDP, SEQUENCE

BATCH = P((DATA, FSDP))
TOKENS = P((DATA, FSDP), None, SEQUENCE)  # [B, F, S, ...]
HEADS = P((DATA, FSDP), SEQUENCE)  # [B, heads, ...]

_MIN_SHARDED_SIZE = 1 << 20  # Gathering a smaller array costs more than its copies do.


class MeshShape(NamedTuple):
    """The number of devices along each axis of a training mesh."""

    data: int
    fsdp: int
    sequence: int

    @classmethod
    def choose(
        cls, devices: int, *, batch_size: int, heads: int, fsdp: int = 0, sequence: int = 0, accumulate: int = 1
    ) -> "MeshShape":
        """Returns the shape that a run's settings ask for, or raises an error that names the setting to change.

        `fsdp` devices share one copy of the weights, and 0 means all. `sequence` devices share one sample, and 0 means
        as few as give every device some work.
        """
        fsdp = fsdp or devices
        if not sequence:
            spare, left = divmod(devices, batch_size)
            sequence = spare if not left and heads % spare == 0 else 1
        if devices % fsdp:
            raise InputError(f"config.fsdp: {fsdp} does not divide the {devices} devices; choose a divisor, or 0")
        if fsdp % sequence or heads % sequence:
            raise InputError(
                f"config.sequence: {sequence} devices to a sample must divide both the {heads} attention heads and the "
                f"{fsdp} devices that share the weights; change it, config.fsdp or config.batch_size"
            )
        groups = devices // sequence
        if batch_size % groups:
            holders = f"{groups} groups of {sequence} devices" if sequence > 1 else f"{devices} devices"
            raise InputError(f"config.batch_size: {holders} cannot share {batch_size}; use a multiple of {groups}")
        rows = batch_size // groups
        if rows % accumulate:
            raise InputError(
                f"config.accumulate: {accumulate} does not divide a device's {rows} samples; choose a divisor"
            )
        return cls(devices // fsdp, fsdp // sequence, sequence)

    @property
    def size(self) -> int:
        """The number of devices in the mesh."""
        return math.prod(self)

    @property
    def abstract_mesh(self) -> AbstractMesh:
        """A mesh of this shape without devices, which is enough to compute shardings."""
        return AbstractMesh(tuple(self), TRAINING_AXES)


def training_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    """Returns `devices` as a mesh, with the later axes inside a GPU node or a TPU slice where they fit."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), TRAINING_AXES)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // count for size, count in zip(shape, across, strict=True)]
    arranged = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(arranged, TRAINING_AXES)


def client_mesh(clients: int, *, chips: int = 1, local: bool = False) -> Mesh:
    """Returns the largest mesh that shares `clients` equally, over all hosts or over just the `local` one.

    Each client runs on `chips` devices of one host.
    """
    hosts = [jax.process_index()] if local else range(jax.process_count())
    own, left = divmod(clients, len(hosts))
    if left:
        raise InputError(f"--clients: {len(hosts)} hosts cannot share {clients}; use a multiple of {len(hosts)}")
    each = max(count for count in range(1, jax.local_device_count() // chips + 1) if own % count == 0)
    devices = [device for host in hosts for device in jax.local_devices(host)[: each * chips]]
    return Mesh(np.reshape(devices, (-1, chips)), (CLIENT, TENSOR))


def peer_mesh(first: int, chips: int = 1) -> Mesh:
    """Returns the mesh of one client on `chips` of this host's devices, from number `first` on."""
    if first + chips > jax.local_device_count():
        raise InputError(f"--device: there are {jax.local_device_count()}, which count from 0; name a lower one")
    return Mesh(jax.local_devices()[first : first + chips], (TENSOR,))


def tensor_ways() -> int:
    """Returns the number of devices that share the generator in the function that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[TENSOR] if TENSOR in mesh.manual_axes else 1


def tensor_axis() -> str | None:
    """Returns the axis over which those devices sum their products, or None if there is just one."""
    return TENSOR if tensor_ways() > 1 else None


def shardings(tree: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """Returns shardings that split each large array on its first axis that divides evenly, except the layer axis.

    A shard is then a few long runs of a file, and gathering it needs no transpose.
    """
    ways = mesh.shape[FSDP] * mesh.shape[SEQUENCE]

    def rule(path: tuple, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        first = 1 if jax.tree_util.DictKey("blocks") in path else 0  # The DiT's blocks are stacked on axis 0.
        axes = [axis for axis in range(first, len(leaf.shape)) if leaf.shape[axis] % ways == 0]
        if not axes or math.prod(leaf.shape) < _MIN_SHARDED_SIZE:
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, P(*[None] * axes[0], (FSDP, SEQUENCE)))

    return jax.tree.map_with_path(rule, tree)


def is_distributed() -> bool:
    """Returns whether the function that is being traced is split over a training mesh of several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return FSDP in mesh.auto_axes and mesh.size > 1


def constrain(tree: PyTree, layout: P) -> PyTree:
    """Constrains `tree` to the sharding `layout` under a training mesh. Anywhere else it returns `tree` unchanged."""
    return jax.lax.with_sharding_constraint(tree, layout) if is_distributed() else tree


def per_device(kernel: Callable, layout: P, inputs: tuple[P, ...] | None = None) -> Callable:
    """Returns a function that runs `kernel` on each device's own shard, or `kernel` itself outside a training mesh.

    The results have `layout`. So do the arguments, unless `inputs` gives their layouts.
    """
    if not is_distributed():
        return kernel
    return jax.shard_map(kernel, in_specs=inputs or layout, out_specs=layout, check_vma=False)
