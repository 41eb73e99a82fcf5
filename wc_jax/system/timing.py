"""Measures the time of compiled functions and of compilation, and peak memory."""

import resource
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

_MIN_REPEATS = 3
_MAX_REPEATS = 25
_ENOUGH_SECONDS = 1.5


class CompileClock:
    """A record of when JAX traces, lowers or compiles, from the clock's creation on."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            self.spans.append((start_time, end_time))

    @property
    def seconds(self) -> float:
        """The time spent compiling so far. Nested spans count once."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total = total + max(end - max(start, reached), 0)
            reached = max(end, reached)
        return total


def repeated_seconds(function: Callable, *arguments: object) -> list[float]:
    """Returns the seconds of each of several calls, after one to warm up. A quick function is called more often."""
    jax.block_until_ready(function(*arguments))
    seconds: list[float] = []
    while len(seconds) < (_MAX_REPEATS if sum(seconds) < _ENOUGH_SECONDS else _MIN_REPEATS):
        clock = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - clock)
    return seconds


def median_seconds(function: Callable, *arguments: object) -> float:
    """Returns the median time of a call, after one to warm up."""
    return float(np.median(repeated_seconds(function, *arguments)))


def jitted_seconds(function: Callable, *arguments: object) -> float:
    """Returns the median time of a call of the jitted `function`, with its `arguments` already on the device."""
    return median_seconds(jax.jit(function), *jax.device_put(arguments))


def peak_bytes() -> int:
    """Returns the peak memory so far of the first accelerator, or of the process if there is none."""
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or process
