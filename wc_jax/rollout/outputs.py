"""The files of a rollout, written and read back block by block."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from wc_jax.api.model import WorldModel
from wc_jax.api.session import Step
from wc_jax.client.replay import Replay
from wc_jax.client.world import Retrieved
from wc_jax.data.rounds import Round
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import FloorPlan, Mosaic, MosaicWithReference
from wc_jax.system.files import read_json
from wc_jax.system.video import Reader, video_writer
from wc_jax.world.bank import NOTHING
from wc_jax.world.players import PlayerState

_MAX_RESTARTS_IN_A_ROW = 5


def floor_plan(game_round: Round, replay: Replay) -> FloorPlan:
    """Returns the map to draw: the walls at the first client's eye level, and everywhere that a player goes."""
    states = replay.players.states
    height = states.position[0, replay.infos.slot[0], 2] + game_round.game.eye_height
    walls = game_round.mesh.floor_plan(float(height)) if game_round.mesh else np.zeros((0, 2, 2))
    return FloorPlan(walls, np.asarray(states.position[states.alive][:, :2]))


def array_writer(path: Path, shape: tuple[int, ...]) -> Callable[[np.ndarray], None]:
    """Returns a function that appends rows to a float32 .npy file, until it has `shape`."""
    end = np.lib.format.open_memmap(path, "w+", np.float32, shape).offset

    def append(rows: np.ndarray) -> None:
        nonlocal end
        with path.open("r+b") as file:  # On a full disk, writing to a map would kill the process with SIGBUS.
            file.seek(end)
            end += file.write(np.asarray(rows, np.float32).tobytes())

    return append


def write_clients(steps: Iterator[Step], folders: list[Path], model: WorldModel, *, blocks: int) -> Iterator[Step]:
    """Writes each client's files into its folder, and passes the `steps` on."""
    frames = 1 + model.clock.block * blocks
    with contextlib.ExitStack() as stack:
        writers = []
        for folder in folders:
            folder.mkdir(exist_ok=True)
            video = video_writer(folder / "video.mp4", model.game.fps, model.frame_size, quality=10)
            own = {
                "frames": stack.enter_context(video),
                "latents": array_writer(folder / "latents.npy", (frames, *model.spec.latent_shape)),
                "states": array_writer(folder / "states.npy", (model.clock.video_frames(frames), 6)),
                "retrieved": array_writer(folder / "retrieved.npy", (blocks + 1, 2)),
            }
            writers.append(own)
        for step in steps:
            for client, append in enumerate(writers):
                append["frames"](step.frames[client])
                append["latents"](step.latents[client])
                append["states"](step.states[:, step.slots[client]].columns())
                append["retrieved"](np.array([[step.memory.owner[client], step.memory.block[client]]]))
            yield step


def write_mosaic(
    steps: Iterator[Step], path: Path, mosaic: Mosaic | MosaicWithReference, *, fps: float
) -> Iterator[Step]:
    """Writes all views and the map as one video, and passes the `steps` on."""
    with video_writer(path, fps, mosaic.size) as append:
        for step in steps:
            append(np.stack([mosaic.draw(step.frames[:, t], step.states[t]) for t in range(step.frames.shape[1])]))
            yield step


def drive(steps: Iterator[Step], *, blocks: int) -> dict[str, int]:
    """Runs through the `steps` with a progress bar, and returns the counts of retrievals and restarts."""
    from_self = from_peers = 0
    restarts: np.ndarray = np.zeros((), int)
    in_a_row: np.ndarray = np.zeros((), int)
    for index, step in enumerate(tqdm(steps, "Generating", blocks + 1, unit="block")):
        owners = step.memory.owner
        from_self += int(np.sum(owners == step.slots))
        from_peers += int(np.sum((owners != step.slots) & (owners != NOTHING)))
        failed = step.restarts > restarts
        restarts = step.restarts
        for slot in step.slots[failed]:
            tqdm.write(f"Client {slot}: block {index} was not finite; going on from its last good state", sys.stderr)
        in_a_row = np.where(failed, in_a_row + 1, 0)
        if in_a_row.max() >= _MAX_RESTARTS_IN_A_ROW:
            raise InputError(f"--model: gave {in_a_row.max()} blocks in a row that are not finite; use other weights")
    return {"retrieved_from_peers": from_peers, "retrieved_from_self": from_self, "restarts": int(restarts.sum())}


def read_back(folders: dict[int, Path], model: WorldModel, *, blocks: int) -> Iterator[Step]:
    """Yields the session's steps from its clients' files. In lockstep all clients have the same players."""
    clock = model.clock
    frames = 1 + clock.block_frames * blocks
    paths = list(folders.values())
    views = zip(*(Reader(path / "video.mp4").pictures(model.frame_size, frames) for path in paths), strict=True)
    latents = [np.load(path / "latents.npy", mmap_mode="r") for path in paths]
    players = np.load(paths[0] / "players.npy", mmap_mode="r")
    retrieved = np.stack([np.load(path / "retrieved.npy") for path in paths], -1)
    restarts = np.array([read_json(path / "summary.json", dict)["restarts"] for path in paths])
    start = 0
    for block, end in enumerate(range(1, frames + 1, clock.block_frames)):
        yield Step(
            frames=np.stack(list(itertools.islice(views, end - start)), 1),
            latents=np.stack([own[: 1 + clock.block * block][-clock.block :] for own in latents]),
            states=PlayerState.from_columns(players[start:end]),
            slots=np.array(list(folders)),
            memory=Retrieved(*retrieved[block].astype(int)),
            restarts=restarts if block == blocks else np.zeros_like(restarts),
        )
        start = end
