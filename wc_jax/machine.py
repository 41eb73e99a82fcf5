"""The cores, memory and open files that this machine gives a process."""

import contextlib
import os
import resource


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
