"""`wc-jax rollout` and `wc-jax demo`: a session of clients on a recorded round, written as videos."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline.rounds import Round
from wc_jax.bench.timing import Compiling
from wc_jax.cli import sources
from wc_jax.cli.models import control_source, open_inputs, open_program
from wc_jax.client.replay import Generated, Replay, generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import Beside, Mosaic
from wc_jax.files import numbered_folder, require_new, staged_folder, write_json
from wc_jax.game import BLOCK, Game, video_frames
from wc_jax.parallel import hosts
from wc_jax.parallel.mesh import client_mesh
from wc_jax.video import video_writer
from wc_jax.weights import bundle, state_bundle
from wc_jax.weights.bundle import Bundle
from wc_jax.world.bank import NOTHING

_DEFAULT_SECONDS = 20
_MAX_RESTARTS_IN_A_ROW = 5


def _mosaic(played: Round, game: Game, replay: Replay, size: tuple[int, int]) -> Mosaic:
    slots, states, mesh = replay.seats.slot, replay.players.states, played.mesh
    walls = mesh.floor_plan(states[0, slots[0], 2] + game.eye_height) if mesh else np.zeros((0, 2, 2))
    reach = np.asarray(states[replay.players.alive][:, :2])
    return Mosaic(game, list(slots), np.asarray(replay.seats.teams[0]), size, walls, reach)


@contextlib.contextmanager
def _array_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends rows to a float32 .npy file, until it has `shape`."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda rows: file.write(rows.astype("<f4").tobytes())


def _write_views(
    out: Path, model: Bundle, slots: np.ndarray, blocks: int, mosaic: Mosaic | Beside, made: Iterator[Generated]
) -> Iterator[Generated]:
    """Writes block by block, and passes each on."""
    fps, frames = model.spec.game.fps, 1 + BLOCK * blocks
    with contextlib.ExitStack() as stack:
        append_tiled = stack.enter_context(video_writer(out / "views.mp4", fps, mosaic.size))
        appends = []
        for slot in slots:
            folder = out / f"client_{slot}"
            folder.mkdir()
            writers = (
                _array_writer(folder / "latents.npy", (frames, *model.spec.latent_shape)),
                video_writer(folder / "video.mp4", fps, model.autoencoder.config.size, quality=10),
                _array_writer(folder / "states.npy", (video_frames(frames), 6)),
                _array_writer(folder / "retrieved.npy", (blocks + 1, 2)),
            )
            appends.append([stack.enter_context(writer) for writer in writers])

        for block in tqdm(made, "Generating", blocks + 1, unit="block"):
            yield block
            rows = block.latents, block.video, block.states.swapaxes(0, 1)[slots], block.retrieved
            for own, *parts in zip(appends, *rows, strict=True):
                for append, part in zip(own, parts, strict=True):
                    append(part)
            append_tiled(np.stack(list(map(mosaic.draw, block.video.swapaxes(0, 1), block.states))))


def _tally(slots: np.ndarray, written: Iterator[Generated]) -> dict[str, int]:
    """Drives the rollout. Returns counts of what happened in it."""
    own = peers = 0
    restarts, in_a_row = np.zeros((2, len(slots)), int)
    for index, block in enumerate(written):
        owners = block.retrieved[:, 0]
        own, peers = own + np.sum(owners == slots), peers + np.sum((owners != slots) & (owners != NOTHING))
        failed, restarts = block.restarts > restarts, block.restarts
        for slot in slots[failed]:
            tqdm.write(f"Client {slot}: block {index} was not finite; going on from its last good state", sys.stderr)
        if (in_a_row := (in_a_row + 1) * failed).max() >= _MAX_RESTARTS_IN_A_ROW:
            raise InputError(f"--model: gave {in_a_row.max()} blocks in a row that are not finite; use other weights")
    counts = {"retrieved_from_peers": peers, "retrieved_from_self": own, "restarts": restarts.sum()}
    return {name: int(count) for name, count in counts.items()}


def rollout(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str | None = None,
    round: str | None = None,
    clients: int | None = None,
    seconds: float | None = None,
    states: str = "predicted",
    scene: str = "on",
    state_model: str | None = None,
    autoencoder: str | None = None,
    seed: int = 0,
    fp8: bool = False,
) -> None:
    hosts.connect()
    hosts.on_first(lambda: require_new(out))
    data = data or (model if sources.on_hub(model) else bundle.ROUNDS)
    round = round or (sources.DEFAULT_ROUND if sources.on_hub(data) else None)
    if sources.on_hub(data):
        sources.require_round(data, round)
    published = sources.PUBLISHED_ROUNDS.get(round or "", sources.Published(1, _DEFAULT_SECONDS))
    folder = sources.model(model, clients=clients or published.clients)
    found, recordings = open_inputs(folder, sources.recordings(data, round), autoencoder)
    played = recordings.find(round)
    replay, blocks = control_source(played, found, clients, seconds, published.seconds, states)
    state_model = state_model or state_bundle.beside(folder)
    program, weights = open_program(found, state_model, states, scene, players=replay.seats.teams.shape[1], fp8=fp8)
    slots, reference = np.asarray(replay.seats.slot), recordings.root / "examples" / "expected" / f"{round}.mp4"
    own = _mosaic(played, program.spec.game, replay, found.autoencoder.config.size)
    mosaic = Beside(own, reference, "The authors' video") if reference.exists() else own
    mesh = client_mesh(len(slots))
    session = Session(program, weights, mesh)
    if not hosts.is_first():
        list(generate(session, found.autoencoder, replay, seed, blocks))
        return
    with staged_folder(out) as draft:
        print(f"Compiling {len(slots)} client(s) for {mesh.size} x {mesh.devices[0].device_kind} ...", flush=True)
        compiling, made = Compiling(), generate(session, found.autoencoder, replay, seed, blocks)
        clock, counts = time.perf_counter(), _tally(slots, _write_views(draft, found, slots, blocks, mosaic, made))
        spent = time.perf_counter() - clock
        summary = {
            "model": model,
            "round": str(played.id),
            "clients": len(slots),
            "seconds": blocks * played.game.block_seconds,
            "states": states,
            "scene": "on" if program.shares_scene else "off",
            "seed": seed,
            "compile_seconds": compiling.seconds,
            "fps_per_client": video_frames(1 + BLOCK * blocks) / (spent - compiling.seconds),
            **counts,
        }
        write_json(draft / "summary.json", summary)
    print(f"Wrote {out / 'views.mp4'} ({summary['fps_per_client']:.3g} frames a second for each client)")


def demo(out: Path | None) -> None:
    rollout(out or numbered_folder("demo"))
