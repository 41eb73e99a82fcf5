"""`wc-jax rollout` and `wc-jax demo`: a session of clients on a recorded round, written as videos."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_pipeline import layout, raycast
from data_pipeline.recordings import Recordings, Round, Stretch
from wc_jax.client.replay import Replay, generate
from wc_jax.client.session import Session
from wc_jax.errors import InputError
from wc_jax.evaluation.mosaic import Mosaic
from wc_jax.files import require_new, staged_folder, write_json
from wc_jax.game import BLOCK, video_frames
from wc_jax.models.layers import Params
from wc_jax.parallel.mesh import client_mesh
from wc_jax.state_spec import StateSpec
from wc_jax.video import video_writer
from wc_jax.weights import bundle, state_bundle
from wc_jax.weights.bundle import Bundle
from wc_jax.world.frames import take

_DEFAULT_SECONDS = 20.0


def open_inputs(model: str, data: str) -> tuple[Bundle, Recordings]:
    """A model that clients can run, and recordings of its game."""
    found, recordings = bundle.load(model), Recordings.open(bundle.locate(data))
    if not found.spec.block_causal:
        raise InputError(f"{model}: is from stage {found.spec.stage}, which is not causal; use one from stage 3 or 4")
    found.require_game(model, recordings.game, data)
    return found, recordings


def open_heads(model: Bundle, states: str, name: str | None) -> tuple[StateSpec, Params] | None:
    """The state model and depth head, if clients are to predict their states."""
    if states == "recorded":
        if name:
            raise InputError("--state-model: recorded states need none; add --states predicted")
        return None
    found = state_bundle.load(name or state_bundle.DEFAULT, model)
    return found.spec, found.params


def _mosaic(played: Round, slots: list[int], stretch: Stretch, size: tuple[int, int]) -> Mosaic:
    states, mesh = stretch.states, layout.mesh_path(played.root, played.id.map)
    walls = np.zeros((0, 2, 2))
    if mesh.exists():
        walls = raycast.floor_plan(raycast.read_mesh(mesh), states[0, slots[0], 2] + played.game.eye_height)
    reach = states[:, list(played.ticks), :2].reshape(-1, 2)
    return Mosaic(played.game, slots, np.asarray(played.seat(slots[0]).teams), size, walls, reach)


def _warm_up(session: Session, model: Bundle, replay: Replay) -> float:
    """Runs every program once, and returns the seconds that took."""
    players = take(replay.players, slice(1 + BLOCK * (model.spec.sampling.opening_blocks + 1)))
    clock = time.perf_counter()
    list(generate(session, model.autoencoder, dataclasses.replace(replay, players=players), seed=0))
    return time.perf_counter() - clock


@contextlib.contextmanager
def _array_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends rows to a float32 .npy file, until it has `shape`."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda rows: file.write(rows.astype("<f4").tobytes())


def _write_views(out: Path, model: Bundle, session: Session, replay: Replay, mosaic: Mosaic, seed: int) -> float:
    """Generates and writes block by block. Returns the seconds spent generating and decoding."""
    fps, frames, slots = model.spec.game.fps, 1 + BLOCK * replay.blocks, replay.seats.slot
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
            )
            appends.append([stack.enter_context(writer) for writer in writers])

        seconds, clock = 0.0, time.perf_counter()
        blocks = tqdm(generate(session, model.autoencoder, replay, seed), "Generating", replay.blocks + 1, unit="block")
        for index, (latents, video, states) in enumerate(blocks):
            seconds += time.perf_counter() - clock
            if not np.isfinite(latents).all():
                raise InputError(f"--model: gave values that are not finite in block {index}; use other weights")
            for own, *parts in zip(appends, latents, video, states.swapaxes(0, 1)[slots], strict=True):
                for append, part in zip(own, parts, strict=True):
                    append(part)
            append_tiled(np.stack(list(map(mosaic.draw, video.swapaxes(0, 1), states))))
            clock = time.perf_counter()
    return seconds


def rollout(
    out: Path,
    model: str = bundle.DEFAULT,
    data: str = bundle.ROUNDS,
    round: str | None = None,
    clients: int | None = None,
    seconds: float | None = None,
    states: str = "recorded",
    state_model: str | None = None,
    seed: int = 0,
) -> None:
    require_new(out)
    found, recordings = open_inputs(model, data)
    game, played = recordings.game, recordings.find(round)
    slots = list(played.ticks)[:clients]
    if clients and len(slots) < clients:
        raise InputError(f"--clients: round {played.id} has {len(slots)} players; ask for no more than that")
    available = min(map(played.latent_frames, slots)) // BLOCK
    blocks = game.blocks(seconds) if seconds else max(1, min(game.blocks(_DEFAULT_SECONDS), available))
    if blocks > available:
        limit = int(10 * available * game.block_seconds) / 10
        raise InputError(f"--seconds: round {played.id} lasts {limit} s; ask for no more, or record a longer round")

    size, stretch = found.autoencoder.config.size, played.stretch(0, 1 + BLOCK * blocks)
    replay, mosaic = played.replay(slots, stretch, size), _mosaic(played, slots, stretch, size)
    mesh = client_mesh(len(slots))
    session = Session(found.spec, found.params, found.prompt, mesh, open_heads(found, states, state_model))
    with staged_folder(out) as draft:
        print(f"Compiling {len(slots)} client(s) for {mesh.size} x {mesh.devices[0].device_kind} ...", flush=True)
        compile_seconds = _warm_up(session, found, replay)
        spent = _write_views(draft, found, session, replay, mosaic, seed)
        summary = {
            "model": model,
            "round": str(played.id),
            "clients": len(slots),
            "seconds": blocks * game.block_seconds,
            "states": states,
            "seed": seed,
            "fps_per_client": video_frames(1 + BLOCK * blocks) / spent,
            "compile_seconds": compile_seconds,
            "retrieved_from_peers": 0,  # Clients share player state only.
        }
        write_json(draft / "summary.json", summary)
    print(f"Wrote {out / 'views.mp4'} ({summary['fps_per_client']:.0f} frames a second for each client)")


def demo(out: Path | None) -> None:
    names = (Path("runs") / ("demo" if n == 1 else f"demo-{n}") for n in itertools.count(1))
    rollout(out or next(name for name in names if not name.exists()))
