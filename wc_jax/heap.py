"""A setting of the C library's allocator, which makes JAX faster on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1  # The numbers of mallopt's options.
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_FEW_CORES = 16  # On a larger machine, the threads would queue for one heap.


def reuse_freed_memory() -> None:
    """Has glibc keep large buffers for reuse. Call it before any thread starts.

    XLA allocates a CPU program's scratch space for each call, and each of its pages would otherwise fault again.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= _FEW_CORES:
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30):
            ctypes.CDLL(None).mallopt(option, value)
