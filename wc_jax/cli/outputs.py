"""The files of a rollout, written block by block."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline.rounds import Round
from wc_jax.client.replay import Generated, Replay
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import Beside, FloorPlan, Mosaic
from wc_jax.game import BLOCK, video_frames
from wc_jax.video import video_writer
from wc_jax.weights.bundle import Bundle
from wc_jax.world.bank import NOTHING

_MAX_RESTARTS_IN_A_ROW = 5


def floor_plan(played: Round, replay: Replay) -> FloorPlan:
    states, mesh = replay.players.states, played.mesh
    height = states[0, replay.seats.slot[0], 2] + played.game.eye_height
    return FloorPlan(mesh.floor_plan(height) if mesh else np.zeros((0, 2, 2)), states[replay.players.alive][:, :2])


@contextlib.contextmanager
def array_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends rows to a float32 .npy file, until it has `shape`."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda rows: file.write(rows.astype("<f4").tobytes())


def with_clients(
    folders: dict[int, Path], model: Bundle, blocks: int, made: Iterator[Generated]
) -> Iterator[Generated]:
    """Writes each client's files into the folder for its slot, and passes the blocks on."""
    frames, appends = 1 + BLOCK * blocks, []
    with contextlib.ExitStack() as stack:
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
            writers = (
                array_writer(folder / "latents.npy", (frames, *model.spec.latent_shape)),
                video_writer(folder / "video.mp4", model.spec.game.fps, model.autoencoder.config.size, quality=10),
                array_writer(folder / "states.npy", (video_frames(frames), 6)),
                array_writer(folder / "retrieved.npy", (blocks + 1, 2)),
            )
            appends.append([stack.enter_context(writer) for writer in writers])
        for block in made:
            rows = block.latents, block.video, block.states.swapaxes(0, 1)[list(folders)], block.retrieved
            for own, *parts in zip(appends, *rows, strict=True):
                for append, part in zip(own, parts, strict=True):
                    append(part)
            yield block


def with_mosaic(path: Path, fps: float, mosaic: Mosaic | Beside, made: Iterator[Generated]) -> Iterator[Generated]:
    with video_writer(path, fps, mosaic.size) as append:
        for block in made:
            append(np.stack(list(map(mosaic.draw, block.video.swapaxes(0, 1), block.states))))
            yield block


def tally(slots: np.ndarray, blocks: int, made: Iterator[Generated]) -> dict[str, int]:
    """Drives a rollout, and counts what happens in it."""
    own = peers = 0
    restarts, in_a_row = np.zeros((2, len(slots)), int)
    for index, block in enumerate(tqdm(made, "Generating", blocks + 1, unit="block")):
        owners = block.retrieved[:, 0]
        own, peers = own + np.sum(owners == slots), peers + np.sum((owners != slots) & (owners != NOTHING))
        failed, restarts = block.restarts > restarts, block.restarts
        for slot in slots[failed]:
            tqdm.write(f"Client {slot}: block {index} was not finite; going on from its last good state", sys.stderr)
        if (in_a_row := (in_a_row + 1) * failed).max() >= _MAX_RESTARTS_IN_A_ROW:
            raise InputError(f"--model: gave {in_a_row.max()} blocks in a row that are not finite; use other weights")
    counts = {"retrieved_from_peers": peers, "retrieved_from_self": own, "restarts": restarts.sum()}
    return {name: int(count) for name, count in counts.items()}
