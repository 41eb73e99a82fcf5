"""What every entry point does first and last."""

import argparse
import contextlib
import errno
import gc
import os
import shutil
import sys
from collections.abc import Iterator
from typing import NoReturn

from wc_jax.errors import InputError, Preempted
from wc_jax.heap import reuse_freed_memory


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the process with one line on bad input. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except OSError as error:
        if error.errno == errno.ENOSPC:
            sys.exit(f"error: {error.filename or 'the output'}: the disk is full; free some space, and run again")
        if error.filename is None:
            raise
        sys.exit(f"error: {error.filename}: {error.strerror}; check the path, its permissions and the free space")
    except Preempted as stop:
        print(stop, file=sys.stderr)
        sys.exit(143)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def start_quickly() -> None:
    """Keeps compiled programs between runs, where JAX has not been given a folder of its own."""
    gc.set_threshold(50_000)  # Importing and tracing make many objects that last, and each collection visits them.
    reuse_freed_memory()
    if not shutil.which("nvidia-smi"):  # The GPU compiler of a rehearsal would report that CUDA is missing.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    import jax

    from wc_jax.files import cache_folder

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)  # Many small ones add up to seconds.
