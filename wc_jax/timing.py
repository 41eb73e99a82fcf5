"""Clocks: for compiled functions, for compiling itself, and for the device's matrix products."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_REPEATS = (3, 25)
_ENOUGH_SECONDS = 1.5


class CompileClock:
    """Notes when JAX traces, lowers or compiles, from now on."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self.spans.append((start_time, end_time))

    @property
    def seconds(self) -> float:
        """Spans nest, and count once."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total = total + max(end - max(start, reached), 0)
            reached = max(end, reached)
        return total


def repeated_seconds(function: Callable, *arguments: Any) -> list[float]:
    """After one call to warm up: three calls, and more of a quick function."""
    jax.block_until_ready(function(*arguments))
    seconds: list[float] = []
    while len(seconds) < _REPEATS[sum(seconds) < _ENOUGH_SECONDS]:
        clock = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - clock)
    return seconds


def median_seconds(function: Callable, *arguments: Any) -> float:
    return float(np.median(repeated_seconds(function, *arguments)))


def jitted_seconds(function: Callable, *arguments: Any) -> float:
    return median_seconds(jax.jit(function), *jax.device_put(arguments))


def matmul_ceiling(dtype: str) -> float:
    """FLOP/s of the fastest of several large square products."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return 2 * side**3 / min(repeated_seconds(jax.jit(jnp.matmul), matrix, matrix))


def peak_bytes() -> int:
    """So far: of an accelerator, or else of the process."""
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or process
