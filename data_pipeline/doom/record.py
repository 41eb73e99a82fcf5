"""Recording matches into a folder. Each match runs in a process of its own, and its round is written atomically."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_pipeline.doom import arena, isolation
from data_pipeline.doom.settings import Settings
from wc_jax import formats
from wc_jax.data import layout
from wc_jax.errors import InputError
from wc_jax.game import DOOM
from wc_jax.game.clock import Clock
from wc_jax.system.files import atomic_write, lock_workdir
from wc_jax.system.machine import usable_cores

_ATTEMPTS = 6


class _MatchError(Exception):
    """The process of a match has failed or hung. Another attempt may succeed."""

    pass


def _run_match(command: list[str], stop: threading.Event) -> None:
    """Runs a match's process in a temporary folder until it ends or must `stop`. None of its engines outlives it."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log, start_new_session=True)
        try:
            while process.poll() is None:
                if stop.wait(0.05):
                    raise CancelledError
        finally:
            if process.poll() is None:  # An interrupt lets it close the engines, which frees their shared memory.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode == -signal.SIGALRM:
            raise _MatchError("it stopped answering")
        if process.returncode:
            log.seek(0)
            raise _MatchError((log.read().strip() or f"exit status {process.returncode}").splitlines()[-1])


def _record_match(folder: Path, match: int, settings: Settings, private: bool, stop: threading.Event) -> None:
    """Records one match into `folder`, with retries. If `private`, it runs in a network namespace of its own."""
    arguments = str(match), json.dumps(settings.record())
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with atomic_write(folder) as draft:
                command = [sys.executable, "-m", "data_pipeline.doom.match", str(draft), *arguments]
                return _run_match(isolation.isolated(command) if private else command, stop)
        except _MatchError as error:
            if attempt == _ATTEMPTS:
                raise InputError(f"{folder}: ViZDoom failed {attempt} times ({error}); run again to go on") from None
            tqdm.write(f"ViZDoom failed ({error}); trying again", sys.stderr)


def _require_engine(*, may_open_port: bool) -> None:
    """Raises an error unless ViZDoom is installed and may open its UDP port."""
    if not importlib.util.find_spec("vizdoom"):
        raise InputError(
            "recording needs ViZDoom, which is not installed; run `pip install vizdoom`, which on macOS 14 or earlier "
            "builds it from source"
        )
    if not may_open_port:
        raise InputError(
            "this system gives no private network namespace, so ViZDoom would open a UDP port on every interface; "
            "pass --allow-open-port to accept that"
        )


def record_matches(out: Path, *, matches: int, seconds: float, allow_open_port: bool, **options: Any) -> None:
    """Adds matches of one round each to `out` until it holds `matches`. `options` are fields of `Settings`.

    A round is a whole number of blocks. Several matches are played at once if there are cores for them.
    """
    clock = Clock(DOOM.fps, video_per_latent=4, block=4)  # Whole blocks of the paper's are whole for shorter ones too.
    settings = Settings(frames=1 + clock.block_frames * clock.blocks(seconds), **options)
    folders = {
        match: layout.RoundId(match, arena.layout_name(settings.layout_of(match)), 1).folder(out).resolve()
        for match in range(1, matches + 1)
    }
    private = isolation.available()
    if not all(folder.exists() for folder in folders.values()):  # A finished folder needs no engine.
        _require_engine(may_open_port=private or allow_open_port)
    with lock_workdir(out, "recorder.json", settings.record()):
        formats.write(out / layout.GAME, settings.game)
        for index in range(settings.layouts):
            with atomic_write(layout.mesh_path(out, arena.layout_name(index))) as draft:
                arena.mesh(arena.make_layout(index)).export(draft)
        missing = {match: folder for match, folder in folders.items() if not folder.exists()}
        stop = threading.Event()
        threads = ThreadPoolExecutor(usable_cores())
        try:
            jobs = [threads.submit(_record_match, missing[match], match, settings, private, stop) for match in missing]
            for job in tqdm(as_completed(jobs), "Recording", matches, unit="match", initial=matches - len(jobs)):
                job.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            stop.set()
            threads.shutdown()
