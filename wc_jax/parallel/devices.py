"""The stated memory and speed of some accelerators, and this host's use of its own.

A device is what JAX calls one: on TPU v4 and v5p, that is a whole chip.
"""

import functools
import os
from pathlib import Path
from typing import Literal, NamedTuple

import jax

from wc_jax.errors import InputError
from wc_jax.system import machine

USABLE_MEMORY = 0.9
"""The share of a device's memory that is counted on, and which JAX is told to use of a GPU."""

_CPU_INFO = Path("/proc/cpuinfo")


class Device(NamedTuple):
    """The figures that its maker states for one kind of accelerator."""

    platform: Literal["gpu", "tpu"]
    kind: str  # JAX's `device_kind`.
    memory: float  # Bytes.
    flops: float  # FLOP/s, for dense bfloat16 matrix products.
    bandwidth: float  # The memory's bandwidth, in bytes a second.
    capability: float = 0.0  # A GPU's compute capability.
    int8: float = 2.0  # How many times as fast as in bfloat16 it multiplies 8-bit integers.


DEVICES = {
    "h100": Device("gpu", "NVIDIA H100 80GB HBM3", 80e9, 989e12, 3.35e12, 9.0),
    "a100": Device("gpu", "NVIDIA A100-SXM4-80GB", 80e9, 312e12, 2.04e12, 8.0),
    "4090": Device("gpu", "NVIDIA GeForce RTX 4090", 24e9, 165e12, 1.01e12, 8.9, int8=4),
    "v4": Device("tpu", "TPU v4", 32e9, 275e12, 1.2e12, int8=1),
    "v5e": Device("tpu", "TPU v5 lite", 16e9, 197e12, 0.82e12),
    "v5p": Device("tpu", "TPU v5", 95e9, 459e12, 2.77e12),
    "v6e": Device("tpu", "TPU v6 lite", 32e9, 918e12, 1.64e12),
}
"""The devices for which a run can be planned and compiled."""

CARDS = DEVICES | {
    "3060": Device("gpu", "NVIDIA GeForce RTX 3060", 12e9, 25.6e12, 0.36e12, 8.6, int8=4),
    "3090": Device("gpu", "NVIDIA GeForce RTX 3090", 24e9, 71e12, 0.94e12, 8.6, int8=4),
    "4070": Device("gpu", "NVIDIA GeForce RTX 4070", 12e9, 58e12, 0.5e12, 8.9, int8=4),
    "4080": Device("gpu", "NVIDIA GeForce RTX 4080", 16e9, 97e12, 0.72e12, 8.9, int8=4),
    "5070": Device("gpu", "NVIDIA GeForce RTX 5070", 12e9, 62e12, 0.67e12, 12.0, int8=4),
    "5080": Device("gpu", "NVIDIA GeForce RTX 5080", 16e9, 113e12, 0.96e12, 12.0, int8=4),
    "5090": Device("gpu", "NVIDIA GeForce RTX 5090", 32e9, 210e12, 1.79e12, 12.0, int8=4),
    "l4": Device("gpu", "NVIDIA L4", 24e9, 121e12, 0.3e12, 8.9),
    "l40s": Device("gpu", "NVIDIA L40S", 48e9, 362e12, 0.86e12, 8.9),
}
"""Those and the usual others, for which clients can be planned."""

_SAME_SPEED = {"H200": "h100", "A100": "a100", "TPU v5e": "v5e", "TPU v6": "v6e"}
"""Maps a substring of some other `device_kind` to the device in `DEVICES` that has the same FLOP/s."""


def peak_flops(kind: str) -> float | None:
    """Returns the stated FLOP/s of a `device_kind`, or None if it is not known."""
    names = _SAME_SPEED | {device.kind: name for name, device in DEVICES.items()}
    return next((DEVICES[name].flops for part, name in names.items() if part in kind), None)


def platform() -> str:
    """Returns the platform of the function that is being traced. In a rehearsal, that is not this host's."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def capability() -> float:
    """Returns the compute capability of the GPU that a function is traced for, or 0 for any other device."""
    if platform() != "gpu":
        return 0.0
    device = jax.sharding.get_abstract_mesh().abstract_device
    known = {x.kind: x.capability for x in DEVICES.values()}
    return float(known.get(device.device_kind if device else "") or jax.local_devices()[0].compute_capability)


def has_tensor_cores(dtype: Literal["bfloat16", "fp8"]) -> bool:
    """Returns whether the GPU that a function is traced for multiplies in `dtype`, as Ampere and Ada first did."""
    return capability() >= {"bfloat16": 8.0, "fp8": 8.9}[dtype]


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Returns whether Linux lists Arm's bfloat16 instructions for this host's CPU.

    x86's flags, `avx512_bf16` and `amx_bf16`, do not count, because XLA's use of those instructions is untested.
    """
    return _CPU_INFO.exists() and "bf16" in _CPU_INFO.read_text().split()


@functools.cache
def _first_process() -> int:
    """Returns the id of the process that first asked. A fork inherits it."""
    return os.getpid()


def require_no_fork() -> None:
    """Raises an error in a fork of a process that has called this before, because JAX would hang there."""
    if _first_process() != os.getpid():
        raise InputError("this process is a fork of one that uses JAX, and would hang; start workers with 'spawn'")


def use_most_of_gpus() -> None:
    """Lifts JAX's limit of 75% of a GPU's memory, unless the user has set one. Call it before JAX opens a device."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # The same setting under its other name.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))


def share_gpus() -> None:
    """Has this process take GPU memory only as it needs it, so that others fit. Call it before JAX opens a device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def memory_bytes() -> int:
    """Returns the memory that JAX may use on this host's first device."""
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if limit and device.platform == "tpu":  # A GPU's limit is the share that JAX has reserved, but this is all of it.
        return int(USABLE_MEMORY * limit)
    return limit or machine.memory_bytes()
