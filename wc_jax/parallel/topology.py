"""Describes accelerators that this machine does not have: their wiring, and compile-only stand-ins for them."""

import dataclasses
import importlib.metadata
import importlib.util
import itertools
import math

from jax.experimental import topologies

from wc_jax.errors import InputError
from wc_jax.parallel.devices import DEVICES

_GPUS_IN_A_NODE = 8
_CHIPS_IN_A_HOST = 4
_MAX_DEVICES = 8192
_FLAT_SLICE = 256  # The largest slice of a TPU generation whose chips form a plane.

_GPU_TARGET = """gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 shared_memory_per_block: 49152
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {device.bandwidth:.0f} device_memory_size: {device.memory:.0f} {own}
  dnn_version: "9.19.0" runtime_version: "12.9.0" driver_version: "12.9.0" compile_time_toolkit_version: "12.9.0" }}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 19 }} device_description_str: "{device.kind}"
"""
_GPU_DETAILS = {
    "h100": "cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 "
    "l2_cache_size: 52428800 shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448",
    "a100": "cuda_compute_capability { major: 8 } core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41 "
    "l2_cache_size: 41943040 shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912",
    "4090": "cuda_compute_capability { major: 8 minor: 9 } core_count: 128 fpus_per_core: 128 clock_rate_ghz: 2.52 "
    "l2_cache_size: 75497472 shared_memory_per_core: 102400 shared_memory_per_block_optin: 101376",
}


@dataclasses.dataclass(frozen=True)
class DescribedDevice:
    """All that JAX reads of a device to place it in a mesh."""

    id: int
    platform: str
    device_kind: str
    process_index: int
    slice_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


@dataclasses.dataclass(frozen=True)
class Topology:
    """`count` devices of a `kind` in `DEVICES`, as a cloud or a cluster would provide them."""

    kind: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "Topology":
        """Parses KIND:COUNT, as in h100:64, or raises an error if no such cluster or slice exists."""
        kind, _, number = text.strip().lower().partition(":")
        count = int(number) if number.isdecimal() and len(number) < 6 else 0
        if kind not in DEVICES or not 0 < count <= _MAX_DEVICES:
            raise InputError(
                f"--compile_for: {text!r} is not KIND:COUNT; name one of {', '.join(DEVICES)} and at most "
                f"{_MAX_DEVICES} devices, as in h100:64"
            )
        if DEVICES[kind].platform == "gpu" and count > _GPUS_IN_A_NODE and count % _GPUS_IN_A_NODE:
            raise InputError(f"--compile_for: {count} GPUs are not whole nodes; use a multiple of {_GPUS_IN_A_NODE}")
        if DEVICES[kind].platform == "tpu" and count.bit_count() > 1:
            raise InputError(f"--compile_for: no slice of {count} chips is known; use a power of two")
        return cls(kind, count)

    @property
    def slice_shape(self) -> tuple[int, ...]:
        """The chips along each side of one TPU slice, which is as near to a square or a cube as it can be."""
        is_flat = self.kind in ("v5e", "v6e")
        sides = [1, 1] if is_flat else [1, 1, 1]
        while math.prod(sides) < (min(self.count, _FLAT_SLICE) if is_flat else self.count):
            sides[sides.index(min(sides))] *= 2
        return tuple(sides) if math.prod(sides) <= _CHIPS_IN_A_HOST else tuple(sorted(sides))

    def described_devices(self) -> list[DescribedDevice]:
        """Returns the devices as JAX would list them. Under Slurm a GPU has a process, and a node is a slice."""
        device = DEVICES[self.kind]
        if device.platform == "gpu":
            return [DescribedDevice(n, "gpu", device.kind, n, n // _GPUS_IN_A_NODE) for n in range(self.count)]
        x, y, z = (*self.slice_shape, 1)[:3]
        places = itertools.product(range(self.count // (x * y * z)), range(z), range(y), range(x))
        return [
            DescribedDevice(n, "tpu", device.kind, n // _CHIPS_IN_A_HOST, slice_index, (i, j, k))
            for n, (slice_index, k, j, i) in enumerate(places)
        ]

    @property
    def missing_compiler(self) -> str | None:
        """The pip extra that has the compiler for these devices, or None if it is installed."""
        if DEVICES[self.kind].platform == "tpu":
            return None if importlib.util.find_spec("libtpu") else "tpu"
        plugins = importlib.metadata.entry_points(group="jax_plugins").names
        return None if any("cuda" in name for name in plugins) else "rehearsal"

    def compile_only_devices(self) -> list:
        """Returns devices that XLA can compile for, and nothing can run on."""
        if DEVICES[self.kind].platform == "tpu":
            shape = self.slice_shape
            name = f"{self.kind}:{'x'.join(map(str, shape))}"
            options: dict = {"num_slices": self.count // math.prod(shape)}
            if self.count < _CHIPS_IN_A_HOST:
                options["chips_per_host_bounds"] = (*shape, 1)[:3]
            if len(shape) == 3:  # The two cores of such a chip are one device.
                options["chip_config_name"] = "megacore"
            return topologies.get_topology_desc(name, "tpu", **options).devices
        in_a_node = min(self.count, _GPUS_IN_A_NODE)
        target = _GPU_TARGET.format(device=DEVICES[self.kind], own=_GPU_DETAILS[self.kind])
        layout = f"1x{self.count // in_a_node}x{in_a_node}"
        return topologies.get_topology_desc(platform="cuda", topology=layout, target_config=target).devices
