"""The meshes, and the one rule that shards weights, optimizer state and EMA."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from wc_jax.errors import InputError

DATA, FSDP, CLIENT = "data", "fsdp", "client"
BATCH = P((DATA, FSDP))

_MIN_SHARDED_SIZE = 1 << 20  # Gathering a smaller array costs more than its copies do.


def require_layout(batch_size: int, fsdp: int, accumulate: int, devices: int) -> None:
    if devices % (fsdp or devices):
        raise InputError(f"config.fsdp: {fsdp} does not divide the {devices} devices; choose a divisor, or 0 for all")
    if batch_size % devices:
        raise InputError(f"config.batch_size: {devices} devices cannot share {batch_size}; use a multiple of {devices}")
    if (rows := batch_size // devices) % accumulate:
        raise InputError(f"config.accumulate: {accumulate} does not divide a device's {rows} samples; choose a divisor")


def training_mesh(batch_size: int, fsdp: int = 0, accumulate: int = 1) -> Mesh:
    """All devices, in groups of `fsdp` that share one copy of the weights. With 0, all of them form one group."""
    devices = jax.device_count()
    require_layout(batch_size, fsdp, accumulate, devices)
    fsdp = fsdp or devices
    return jax.make_mesh((devices // fsdp, fsdp), (DATA, FSDP), axis_types=(AxisType.Auto,) * 2)


def client_mesh(clients: int) -> Mesh:
    """As many devices as can each take the same number of clients, and as many on every host."""
    hosts = jax.process_count()
    if clients % hosts:
        raise InputError(f"--clients: {hosts} hosts cannot share {clients}; use a multiple of {hosts}")
    each = max(count for count in range(1, jax.local_device_count() + 1) if clients // hosts % count == 0)
    return Mesh([device for host in range(hosts) for device in jax.local_devices(host)[:each]], (CLIENT,))


def shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """Splits each large array of `tree` on its longest axis that divides evenly, but never on the layer axis."""
    ways = mesh.shape[FSDP]

    def rule(path: tuple, leaf: Any) -> NamedSharding:
        first = int(jax.tree_util.DictKey("blocks") in path)
        axes = [axis for axis in range(first, leaf.ndim) if leaf.shape[axis] % ways == 0]
        if not axes or math.prod(leaf.shape) < _MIN_SHARDED_SIZE:
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, P(*[None] * max(axes, key=leaf.shape.__getitem__), FSDP))

    return jax.tree.map_with_path(rule, tree)


def _training() -> bool:
    return FSDP in jax.sharding.get_abstract_mesh().axis_names


def split_batch(x: jax.Array) -> jax.Array:
    """Under a training mesh, keeps activations split by sample, so that it is the weights that get gathered."""
    return jax.lax.with_sharding_constraint(x, BATCH) if _training() else x


def by_sample(kernel: Callable) -> Callable:
    """Under a training mesh, runs on each device's own samples a `kernel` that the compiler cannot split."""
    return jax.shard_map(kernel, in_specs=BATCH, out_specs=BATCH, check_vma=False) if _training() else kernel
