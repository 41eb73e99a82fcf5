"""Playing one match and writing it as a round. `record` runs this module as a process of its own."""

import contextlib
import dataclasses
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.doom import arena, engine
from data_pipeline.doom.bots import Bot
from wc_jax.files import write_json
from wc_jax.game import DOOM
from wc_jax.geometry import wrap_degrees
from wc_jax.video import video_writer

_WARM_UP = 40  # Frames dropped at the start, while the spawn fog clears.
_PATIENCE = 40  # Seconds without a frame, after which an alarm ends the process: one stuck engine blocks the rest.


def _tick_table(slot: int, poses: np.ndarray, velocities: np.ndarray, keys: list[set[str]]) -> pa.Table:
    """Returns one player's tick table. `poses` [T + 1, 4] starts a frame early, which gives the first turn."""
    # The engine rounds each turn, so the one that happened is stored.
    turns = wrap_degrees(np.diff(poses[:, 3]))
    ticks = np.arange(len(keys))
    zeros = np.zeros(len(keys))
    floats = {
        "t": ticks / DOOM.tick_rate,
        "pitch": zeros,
        "yaw": wrap_degrees(poses[1:, 3]),
        "delta_pitch": zeros,
        "delta_yaw": turns,
        **dict(zip("xyz", poses[1:, :3].T, strict=True)),
        "velocity_x": velocities[:, 0],
        "velocity_y": velocities[:, 1],
        "velocity_z": zeros,
    }
    return pa.table(
        {
            "tick": pa.array(ticks, pa.int32()),
            "active": pa.array([sorted(map(str, held)) for held in keys], pa.list_(pa.string())),
            "input_weapon": pa.array(["none"] * len(keys)).cast(pa.dictionary(pa.int16(), pa.string())),
            "team_num": pa.array([DOOM.teams[engine.team_index(slot)].id] * len(keys), pa.int8()),
            "is_alive": pa.array([True] * len(keys)),
            **{name: values.astype(np.float32) for name, values in floats.items()},
        }
    )


def play(folder: Path, seed: int, match: int, frames: int, retextured: int) -> None:
    """Plays a match of `frames` video frames, and writes it as a round into `folder`.

    The engines leave their own files in the working directory.
    """
    rng = np.random.default_rng([seed, match])
    paints = arena.sample_paints(rng)
    wad = Path("arena.wad").resolve()
    wad.write_bytes(arena.wad(arena.sample_starts(rng, DOOM.players), paints, retextured=bool(retextured)))
    bots = [Bot(slot, DOOM.players, rng) for slot in range(DOOM.players)]
    players = [folder / f"player={slot:02d}" for slot in range(DOOM.players)]
    for player in players:
        player.mkdir(parents=True)

    poses = []
    velocities = []
    pixels = []
    keys = []
    signal.alarm(_PATIENCE)
    with contextlib.ExitStack() as stack:
        step = stack.enter_context(engine.running_match(wad))
        videos = [
            stack.enter_context(video_writer(p / "video.mp4", DOOM.fps, engine.SIZE, quality=25)) for p in players
        ]
        upcoming = [engine.NO_ACTION] * DOOM.players
        now = step(upcoming)
        for frame in range(-_WARM_UP, frames):
            actions = upcoming
            upcoming = [bot.act(now.poses, np.hypot(*now.velocities[bot.slot]) / DOOM.fps) for bot in bots]
            now = step(upcoming)
            signal.alarm(_PATIENCE)
            if frame >= -1:
                poses.append(now.poses)
            if frame >= 0:
                velocities.append(now.velocities)
                pixels.append(now.pixels)
                keys.append([held for held, _ in actions])
                for append, screen in zip(videos, now.screens, strict=True):
                    append(screen[None])

    for slot, player in enumerate(players):
        table = _tick_table(slot, np.array(poses)[:, slot], np.array(velocities)[:, slot], [k[slot] for k in keys])
        pq.write_table(table, player / "ticks.parquet", compression="zstd")
        seen = np.array(pixels)[:, slot].T
        known = np.broadcast_to(np.arange(DOOM.players)[:, None] != slot, seen.shape)
        share = (seen / np.prod(engine.SIZE)).astype(np.float32)
        np.savez_compressed(player / "visibility.npz", _binary_visible=seen > 0, _binary_eval_valid=known, share=share)
    panels = [dataclasses.asdict(w) | {"paint": paints[w.surface]} for w in arena.WALLS if w.surface in paints]
    write_json(folder / "paint.json", panels)


if __name__ == "__main__":
    play(Path(sys.argv[1]), *map(int, sys.argv[2:]))
