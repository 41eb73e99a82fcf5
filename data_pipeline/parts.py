"""Writing the parts of a training set, in several processes where that is faster."""

import collections
import contextlib
import dataclasses
import functools
import io
import multiprocessing
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from pathlib import Path

import filelock
import jax
from tqdm import tqdm

from data_pipeline import builder, clips, stamps
from wc_jax.data import dataset
from wc_jax.data.clips import MemorySearch
from wc_jax.data.layout import RoundId
from wc_jax.data.recordings import Recordings
from wc_jax.errors import InputError
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import AutoencoderConfig
from wc_jax.system import machine
from wc_jax.system.files import write_json
from wc_jax.weights import bundle

SKIPPED = "skipped.json"
"""The file in which a part counts what it has left out."""

_CORES_FOR_PROCESS = 2


@dataclasses.dataclass(frozen=True)
class PartWriter:
    """A writer of the parts of the training set in `out`, which holds the autoencoder already."""

    recordings: Recordings
    out: Path
    autoencoder: AutoencoderConfig
    search: MemorySearch
    depth: bool  # Whether the clips store depth.

    @functools.cached_property
    def _recipe(self) -> clips.Recipe:
        clock = Clock(self.recordings.game.fps, self.autoencoder.video_per_latent, self.search.block)
        autoencoder = bundle.load_autoencoder(self.out, self.autoencoder).on_device()
        return clips.Recipe(autoencoder, self.search, self.depth, clock)

    def _files(self, ids: list[RoundId]) -> dict[str, Path]:
        return {name: path for round_id in ids for name, path in self.recordings.files(round_id).items()}

    def _write(self, folder: Path, ids: list[RoundId], advance: Callable[[int], object]) -> None:
        """Writes the clips of the rounds `ids`, and the counts of what was skipped, into `folder` atomically."""
        skipped: collections.Counter[str] = collections.Counter()
        recipe = self._recipe

        def skip(reason: str, error: InputError | None) -> None:
            skipped[reason] += 1
            if error:
                tqdm.write(f"skipped: {error}", sys.stderr)

        bad_table = functools.partial(skip, "recordings with a bad tick table")

        def rounds() -> Iterator[list[clips.Clip]]:
            for round_id in ids:
                game_round = self.recordings.round(round_id, bad_table)
                game_round.mesh  # noqa: B018 It is read outside the try, as a bad mesh spoils every round.
                try:
                    yield clips.round_clips(game_round, recipe, skip)
                except InputError as error:
                    skip("rounds", error)
                advance(1)

        made_from = stamps.of_files(self._files(ids), {})
        scratch = folder.with_name(f".{folder.name}")
        shutil.rmtree(scratch, ignore_errors=True)  # A killed process may have left it behind.
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # TFDS reports on a download that never happens.
                draft = builder.write_part(scratch, rounds(), len(ids))
            write_json(draft / SKIPPED, skipped)
            stamps.write(draft, made_from)
            draft.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def update(self, name: str, ids: list[RoundId], advance: Callable[[int], object] = lambda _: None) -> None:
        """Writes a part, unless it exists and its files have not changed. `advance` is told of finished rounds."""
        folder = self.out / name
        with filelock.FileLock(self.out / f".lock-{name}"):
            if changed := stamps.changed(folder, self._files(ids)):
                tqdm.write(f"{changed[0]} has changed, so {name} is made again.")
                (self.out / dataset.MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder.rename(self.out / f".{name}"))
            if folder.exists():
                advance(len(ids))
            else:
                self._write(folder, ids, advance)


def _start_worker() -> None:
    """Keeps a worker off any accelerator, and makes it end with its parent, even if that is killed."""
    jax.config.update("jax_platforms", "cpu")

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def update_all(writer: PartWriter, parts: Mapping[str, list[RoundId]]) -> None:
    """Brings `parts`, which maps names to rounds, up to date.

    With a small autoencoder most of the work is Python's, so processes share it. A large one needs the accelerator.
    """
    missing = sum(not (writer.out / name).exists() for name in parts)
    workers = min(machine.usable_cores() // _CORES_FOR_PROCESS, missing) if writer.autoencoder.local else 1
    with tqdm(desc="Preparing", total=sum(map(len, parts.values())), unit="round") as progress:
        if workers <= 1:
            for name, ids in parts.items():
                writer.update(name, ids, progress.update)
            return
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        try:
            jobs = {pool.submit(writer.update, name, ids): len(ids) for name, ids in parts.items()}
            for job in as_completed(jobs):
                job.result()
                progress.update(jobs[job])
        except BrokenExecutor:
            raise InputError(
                f"{writer.out}: one of {workers} processes was killed, perhaps for lack of memory; run again to go on, "
                "on fewer cores with `taskset`"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
