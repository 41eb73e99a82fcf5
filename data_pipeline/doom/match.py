"""Playing one match and writing it as a round. `record` runs this module as a process of its own."""

import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.doom import arena, combat, engine
from data_pipeline.doom.bots import Bot
from data_pipeline.doom.fight import Fight
from data_pipeline.doom.process import PATIENCE
from data_pipeline.doom.settings import Settings
from wc_jax.game import DOOM, Team
from wc_jax.system.files import parse, write_json
from wc_jax.system.video import video_writer
from wc_jax.world.geometry import wrap_degrees

_QUALITY = 25  # x264's CRF.
_FIGHT_QUALITY = 18  # Flashes cost many bits, which would be taken from the colour of far players.


class _Row(NamedTuple):
    """What is kept of one frame. Every field has an entry for each player."""

    poses: np.ndarray
    turns: np.ndarray
    velocities: np.ndarray
    pixels: np.ndarray
    keys: list[list[str]]
    health: np.ndarray
    shots: np.ndarray
    victims: np.ndarray


def _row(settings: Settings, before: engine.Snapshot, actions: list[engine.Action], now: engine.Snapshot) -> _Row:
    """Returns what happened in a frame, and raises an error if the engines have not fought as they were told."""
    shots = before.alive & (now.ammunition < before.ammunition)
    acted = before.alive & (now.alive | shots)
    keys = [sorted(map(str, action.keys)) if able else [] for action, able in zip(actions, acted, strict=True)]
    if shots.tolist() != ["attack" in held for held in keys]:
        raise RuntimeError("an engine has not fired in the frame of the attack")
    if (now.alive & ~before.alive).tolist() != [action.respawn is not None for action in actions]:
        raise RuntimeError("an engine has not respawned a player in the right frame")
    lost = np.where(before.alive, before.health, combat.RULE.health * now.alive) - now.health
    victims = combat.victims(now.poses, settings.teams, now.damage_dealt > before.damage_dealt, lost)
    turns = wrap_degrees(now.poses[:, 3] - before.poses[:, 3])  # The engine rounds each turn that it is given.
    return _Row(now.poses, np.asarray(turns), now.velocities, now.pixels, keys, now.health, shots, victims)


def _tick_table(settings: Settings, team: Team, own: _Row) -> pa.Table:
    """Returns a player's tick table. Each field of `own` has that player's entry for every frame."""
    ticks = np.arange(len(own.keys))
    zeros = np.zeros(len(ticks))
    floats = {
        "t": ticks / DOOM.tick_rate,
        "pitch": zeros,
        "yaw": wrap_degrees(own.poses[:, 3]),
        "delta_pitch": zeros,
        "delta_yaw": own.turns,
        **dict(zip("xyz", own.poses[:, :3].T, strict=True)),
        "velocity_x": own.velocities[:, 0],
        "velocity_y": own.velocities[:, 1],
        "velocity_z": zeros,
    }
    fighting = {"health": own.health.astype(np.int16), "shot": own.shots, "hit": own.victims.astype(np.int8)}
    return pa.table(
        {
            "tick": pa.array(ticks, pa.int32()),
            "active": pa.array(own.keys, pa.list_(pa.string())),
            "input_weapon": pa.array([team.weapon or "none"] * len(ticks)).cast(pa.dictionary(pa.int16(), pa.string())),
            "team_num": pa.array([team.id] * len(ticks), pa.int8()),
            "is_alive": own.health > 0,
            **{name: values.astype(np.float32) for name, values in floats.items()},
            **(fighting if settings.deathmatch else {}),
        }
    )


def _write_player(folder: Path, settings: Settings, slot: int, rows: list[_Row]) -> None:
    """Writes a player's tick table and visibility labels."""
    columns = {name: [getattr(row, name)[slot] for row in rows] for name in _Row._fields}
    keys = columns.pop("keys")
    own = _Row(keys=keys, **{name: np.array(column) for name, column in columns.items()})
    table = _tick_table(settings, settings.game.teams[settings.teams[slot]], own)
    pq.write_table(table, folder / "ticks.parquet", compression="zstd")
    seen = own.pixels.T
    known = np.broadcast_to(np.arange(settings.players)[:, None] != slot, seen.shape)
    share = (seen / np.prod(settings.size)).astype(np.float32)
    np.savez_compressed(folder / "visibility.npz", _binary_visible=seen > 0, _binary_eval_valid=known, share=share)


def _frames(
    settings: Settings, wad: Path, layout: arena.Layout, rng: np.random.Generator
) -> Generator[tuple[np.ndarray, _Row], None, None]:
    """Lets the bots play, and yields the screens and the row of each frame. Nobody fights during the warm-up."""
    bots = [Bot(slot, settings.players, layout, rng) for slot in range(settings.players)]
    fight = Fight(bots, settings.teams, layout, rng) if settings.deathmatch else None
    signal.alarm(PATIENCE)
    with engine.running_match(settings, wad) as step:
        upcoming = [engine.Action()] * settings.players
        now = step(upcoming, upcoming)
        for frame in range(-engine.WARM_UP, settings.frames):
            before = now
            actions = upcoming
            if fight and frame >= 0:
                upcoming = fight.act(now)
            else:
                speeds = np.hypot(*now.velocities.T) / DOOM.fps
                upcoming = [engine.Action(*bot.act(now.poses, speeds[bot.slot])) for bot in bots]
            now = step(actions, upcoming)
            signal.alarm(PATIENCE)
            if frame >= 0:
                yield now.screens, _row(settings, before, actions, now)


def play(folder: Path, match: int, settings: Settings) -> None:
    """Plays a match, and writes it as a round into `folder`. The engines leave files in the working directory."""
    rng = np.random.default_rng([settings.seed, match])
    layout = arena.make_layout(settings.layout_of(match))
    paints = arena.sample_paints(rng)
    wad = engine.write_wad(settings, layout, paints, rng)
    players = [folder / f"player={slot:02d}" for slot in range(settings.players)]
    for player in players:
        player.mkdir(parents=True)

    rows = []
    with contextlib.ExitStack() as stack:
        quality = _FIGHT_QUALITY if settings.deathmatch else _QUALITY
        writers = (video_writer(player / "video.mp4", DOOM.fps, settings.size, quality=quality) for player in players)
        videos = [stack.enter_context(writer) for writer in writers]
        for screens, row in stack.enter_context(contextlib.closing(_frames(settings, wad, layout, rng))):
            rows.append(row)
            for append, screen in zip(videos, screens, strict=True):
                append(screen[None])

    for slot, player in enumerate(players):
        _write_player(player, settings, slot, rows)
    panels = [dataclasses.asdict(w) | {"paint": paints[w.surface]} for w in layout.walls if w.surface in paints]
    write_json(folder / "paint.json", panels)


if __name__ == "__main__":
    play(Path(sys.argv[1]), int(sys.argv[2]), parse(json.loads(sys.argv[3]), Settings, "the match's settings"))
