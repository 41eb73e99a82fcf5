"""What their makers state for some accelerators. A device is what JAX calls one: on TPU v4 and v5p, a whole chip."""

import os
from typing import NamedTuple

import jax


class Device(NamedTuple):
    memory: float  # Bytes.
    flops: float  # In a second, for dense bfloat16 matrix products.
    kinds: tuple[str, ...]  # Parts of JAX's `device_kind`.


DEVICES = {
    "h100": Device(80e9, 989e12, ("H100 80GB HBM3", "H200")),
    "a100": Device(80e9, 312e12, ("A100",)),
    "v4": Device(32e9, 275e12, ("TPU v4",)),
    "v5e": Device(16e9, 197e12, ("TPU v5 lite", "TPU v5e")),
    "v5p": Device(95e9, 459e12, ("TPU v5",)),
    "v6e": Device(32e9, 918e12, ("TPU v6",)),
}


def peak_flops(kind: str) -> float | None:
    return next((device.flops for device in DEVICES.values() if any(part in kind for part in device.kinds)), None)


def memory_bytes() -> int:
    """Of this host's first device."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
