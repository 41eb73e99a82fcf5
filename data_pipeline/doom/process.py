"""Runs a match's engines under a process of their own, with a private network where the system allows it."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from data_pipeline.doom import isolation
from wc_jax.errors import InputError

PATIENCE = 40
"""The seconds without a frame after which an alarm ends a match's process. One stuck engine blocks the rest."""


class MatchError(Exception):
    """The process of a match has failed or hung. Another attempt may succeed."""


def require_engine(*, may_open_port: bool, option: str) -> None:
    """Raises an error unless ViZDoom is installed and may open its UDP port, as the user can allow by `option`."""
    if not importlib.util.find_spec("vizdoom"):
        raise InputError(
            "the real game needs ViZDoom, which is not installed; run `pip install vizdoom`, which on macOS 14 or "
            "earlier builds it from source"
        )
    if not may_open_port:
        raise InputError(
            "this system gives no private network namespace, so ViZDoom would open a UDP port on every interface; "
            f"pass {option} to accept that"
        )


@contextlib.contextmanager
def running(
    module: str, arguments: Sequence[str], *, private: bool, files: Sequence[int] = ()
) -> Iterator[subprocess.Popen]:
    """Runs `module` in a temporary folder, with some open `files`. None of its engines outlives the context.

    If `private`, it has a network namespace of its own. If it has failed, the context ends with a `MatchError`.
    """
    command = [sys.executable, "-m", module, *arguments]
    command = isolation.isolated(command) if private else command
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log, pass_fds=files, start_new_session=True)
        try:
            yield process
        finally:
            status = process.poll()
            if status is None:  # An interrupt lets it close the engines, which frees their shared memory.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if status == -signal.SIGALRM:
            raise MatchError("it stopped answering")
        if status:
            log.seek(0)
            raise MatchError((log.read().strip() or f"exit status {status}").splitlines()[-1])
