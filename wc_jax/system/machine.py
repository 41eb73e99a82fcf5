"""The cores, memory and open files that this machine gives a process."""

import contextlib
import ctypes
import os
import platform
import resource

_M_TRIM_THRESHOLD = -1  # The numbers of mallopt's options.
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_FEW_CORES = 16  # On a larger machine, the threads would queue for one heap.


def usable_cores() -> int:
    """Returns the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """Returns the size of the host's memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allow_more_open_files() -> None:
    """Raises the limit on open files as far as a process may. A pod's connections alone can pass the usual 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS states a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def reuse_freed_memory() -> None:
    """Has glibc keep large buffers for reuse. Call it before any thread starts.

    XLA allocates a CPU program's scratch space for each call, and each of its pages would otherwise fault again.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= _FEW_CORES:
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30):
            ctypes.CDLL(None).mallopt(option, value)
