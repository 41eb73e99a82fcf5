"""Records matches into a folder, one process and one atomic round at a time."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from data_pipeline import layout
from data_pipeline.doom import arena, isolation
from wc_jax.errors import InputError
from wc_jax.files import claim, staged, write_json
from wc_jax.game import BLOCK, DOOM, video_frames


def _run_match(command: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log, start_new_session=True)
        try:
            process.wait()
        finally:
            if process.poll() is None:  # An interrupt lets it close the engines, which frees their shared memory.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode == -signal.SIGALRM:
            raise InputError("ViZDoom stopped answering; run the same command again to go on")
        if process.returncode:
            log.seek(0)
            cause = (log.read().strip() or f"exit status {process.returncode}").splitlines()[-1]
            raise InputError(f"ViZDoom failed ({cause}); run the same command again to go on")


def record(root: Path, matches: int, seconds: float, seed: int, allow_open_port: bool = False) -> None:
    """Adds matches of one round each to `root` until it holds `matches`. A round is a whole number of blocks."""
    private = isolation.available()
    if not private and not allow_open_port:
        raise InputError(
            "this system gives no private network namespace, so ViZDoom would open a UDP port on every interface; "
            "pass --allow-open-port to accept that"
        )
    frames = video_frames(1 + BLOCK * DOOM.blocks(seconds))
    with claim(root, "recorder.json", {"frames": frames, "seed": seed}):
        write_json(root / layout.GAME, {"format": layout.FORMAT, **dataclasses.asdict(DOOM)})
        with staged(layout.mesh_path(root, DOOM.maps[0].name)) as draft:
            arena.mesh().export(draft)
        for match in tqdm(range(1, matches + 1), "Recording", unit="match"):
            folder = layout.RoundId(match, DOOM.maps[0].name, 1).folder(root).resolve()
            if folder.exists():
                continue
            with staged(folder) as draft:
                command = [sys.executable, "-m", "data_pipeline.doom.match", *map(str, (draft, seed, match, frames))]
                _run_match(isolation.isolated(command) if private else command)
