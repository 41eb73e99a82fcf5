"""Recording matches into a folder. Each match runs in a process of its own, and its round is written atomically."""

import json
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_pipeline.doom import arena, isolation, process
from data_pipeline.doom.settings import Settings
from wc_jax import formats
from wc_jax.data import layout
from wc_jax.errors import InputError
from wc_jax.game import DOOM
from wc_jax.game.clock import Clock
from wc_jax.system.files import atomic_write, lock_workdir
from wc_jax.system.machine import usable_cores

_ATTEMPTS = 6


def _record_match(folder: Path, match: int, settings: Settings, private: bool, stop: threading.Event) -> None:
    """Records one match into `folder`, with retries. If `private`, it runs in a network namespace of its own."""
    arguments = str(match), json.dumps(settings.record())
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with (
                atomic_write(folder) as draft,
                process.running("data_pipeline.doom.match", (str(draft), *arguments), private=private) as playing,
            ):
                while playing.poll() is None:
                    if stop.wait(0.05):
                        raise CancelledError
            return
        except process.MatchError as error:
            if attempt == _ATTEMPTS:
                raise InputError(f"{folder}: ViZDoom failed {attempt} times ({error}); run again to go on") from None
            tqdm.write(f"ViZDoom failed ({error}); trying again", sys.stderr)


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
        process.require_engine(may_open_port=private or allow_open_port, option="--allow-open-port")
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
