"""A folder of recordings, read round by round. One reader serves every game."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from data_pipeline import controls, labels, layout
from data_pipeline.layout import RoundId
from data_pipeline.ticks import LOOSE, Ticks, read_ticks, with_recalled_jumps
from wc_jax.client.block import Inputs
from wc_jax.client.replay import Replay
from wc_jax.errors import InputError
from wc_jax.files import read_json, sha256
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.video import read_video
from wc_jax.world import table
from wc_jax.world.frames import Controls, Seat

HELD_OUT_EVERY = 8


def is_held_out(match: int) -> bool:
    """Matches 1, 9, 17, ... are held out. The rule depends on the id alone, so more recordings move no match."""
    return match % HELD_OUT_EVERY == 1


class Stretch(NamedTuple):
    """Consecutive frames of a round, for all players."""

    source_frames: np.ndarray  # [T]
    players: list[controls.PlayerFrames]

    @property
    def states(self) -> np.ndarray:
        """[T, P, 6]"""
        return np.stack([player.states for player in self.players], 1)

    @property
    def table(self) -> table.PlayerTable:
        rows = controls.PlayerFrames(*(np.stack(column, 1) for column in zip(*self.players, strict=True)))
        return table.fold(rows.states, rows.substeps, rows.substep_valid, rows.weapons)


@dataclasses.dataclass(frozen=True)
class Round:
    root: Path
    game: Game
    id: RoundId
    _visibility: dict[int, labels.Labels] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def file(self, slot: int, name: str) -> Path:
        return self.id.player(self.root, slot) / name

    @functools.cached_property
    def ticks(self) -> dict[int, Ticks]:
        """By slot. A round may lack a player."""
        slots = [slot for slot in range(self.game.players) if self.id.player(self.root, slot).exists()]
        tables = {slot: read_ticks(self.file(slot, "ticks.parquet"), self.game) for slot in slots}
        if len({ticks.first_tick for ticks in tables.values()}) != 1:
            raise InputError(f"{self.id.folder(self.root)}: its players must start at one tick; trim their tables")
        return tables

    @functools.cached_property
    def _recalled(self) -> dict[int, Ticks]:
        """As the generator takes them. The state model takes them as recorded."""
        return {slot: with_recalled_jumps(ticks, self.game) for slot, ticks in self.ticks.items()}

    def latent_frames(self, slot: int) -> int:
        """The length of a player's recording, cut to frame 0 and whole blocks."""
        ticks, span = self.ticks[slot], self.game.substeps
        frames = ticks.covered(np.arange(0, ticks.offsets[-1] + span, span), span, LOOSE)
        return 1 + (frames - 1) // (VIDEO_PER_LATENT * BLOCK) * BLOCK

    def seat(self, slot: int) -> Seat:
        teams = [self.ticks[other].team if other in self.ticks else 0 for other in range(self.game.players)]
        map_id = [m.name for m in self.game.maps].index(self.id.map)
        return Seat(*(np.asarray(value, np.int32) for value in (slot, teams, map_id)))

    def stretch(self, start: int, latent_frames: int) -> Stretch:
        """From source frame `start` on."""
        frames = video_frames(latent_frames)
        players = [
            controls.player_frames(self._recalled[slot], self.game, start, frames)
            if slot in self.ticks
            else controls.absent_player(self.game, frames)
            for slot in range(self.game.players)
        ]
        return Stretch(start + self.game.frame_stride * np.arange(frames), players)

    def visibility_labels(self, slot: int) -> labels.Labels:
        """Read once, because every clip of the recording needs them."""
        if slot in self._visibility:
            return self._visibility[slot]
        path = self.file(slot, "visibility.npz")
        found = labels.read_labels(path, "_binary_visible", "_binary_eval_valid")
        shape = found["_binary_visible"].shape
        if shape[:-1] != (self.game.players,) or not shape[-1] or found["_binary_eval_valid"].shape != shape:
            raise InputError(f"{path}: its arrays must be [{self.game.players} players, frames]; correct them")
        self._visibility[slot] = found
        return found

    def visible(self, slot: int, stretch: Stretch) -> np.ndarray:
        """[T, P]"""
        return labels.visibility(self.visibility_labels(slot), stretch.source_frames)[0]

    def screen_share(self, slot: int, stretch: Stretch) -> np.ndarray:
        """How much of the picture each player fills, [T, P]. Only scoring needs it."""
        return labels.read_labels(self.file(slot, "visibility.npz"), "share")["share"][:, stretch.source_frames].T

    def controls(self, slot: int, stretch: Stretch) -> Controls:
        paths = self.file(slot, "flash.npz"), self.file(slot, "scope.npz")
        flash, scope = (labels.read_labels(path) if path.exists() else {} for path in paths)
        length = self.visibility_labels(slot)["_binary_visible"].shape[1]
        signals = labels.observer_signals(flash, scope, stretch.source_frames, length)
        own = stretch.players[slot]
        buttons, turns, weapon = map(table.by_latent_frame, (own.buttons, own.turns, own.weapons))
        ticks = controls.state_controls(self.ticks[slot], self.game, stretch.source_frames[0], len(weapon), gap=None)
        return Controls(buttons, turns, weapon, signals, labels.view_tangents(self.game, signals, weapon[:, -1]), ticks)

    def video(self, slot: int, size: tuple[int, int], frames: int, start: int = 0) -> np.ndarray:
        return read_video(self.file(slot, "video.mp4"), size, frames, start, self.game.frame_stride)

    def replay(self, slots: list[int], stretch: Stretch, first_latents: np.ndarray) -> Replay:
        """The stretch as a control source for clients in `slots`, who start from `first_latents` [N, 1, H, W, C]."""

        def client(slot: int) -> tuple[Seat, Inputs]:
            visible = table.by_latent_frame(self.visible(slot, stretch)).any(1)
            return self.seat(slot), Inputs(self.controls(slot, stretch), visible)

        seats, inputs = jax.tree.map(lambda *rows: np.stack(rows), *map(client, slots))
        return Replay(seats, np.asarray(first_latents), inputs, stretch.table)

    def first_latents(self, slots: list[int], autoencoder: Autoencoder) -> np.ndarray:
        return np.stack([autoencoder.encode(self.video(slot, autoencoder.config.size, 1)) for slot in slots])


@dataclasses.dataclass(frozen=True)
class Recordings:
    root: Path
    game: Game
    ids: tuple[RoundId, ...]

    @classmethod
    def open(cls, root: Path) -> "Recordings":
        if not (root / layout.GAME).is_file():
            raise InputError(f"{root}: not a folder of recordings (no {layout.GAME}); make one with `wc-jax record`")
        game, ids = read_json(root / layout.GAME, Game, layout.FORMAT), layout.find_rounds(root)
        if not ids:
            raise InputError(f"{root}: holds no rounds; add some with `wc-jax record`")
        if unknown := {round_id.map for round_id in ids} - {m.name for m in game.maps}:
            raise InputError(f"{root / layout.GAME}: maps does not list {', '.join(sorted(unknown))}; add it")
        return cls(root, game, tuple(ids))

    def round(self, round_id: RoundId) -> Round:
        return Round(self.root, self.game, round_id)

    def split(self, held_out: bool) -> list[RoundId]:
        return [round_id for round_id in self.ids if is_held_out(round_id.match) == held_out]

    def find(self, name: str | None) -> Round:
        """The round of this name, or the first one that is held out."""
        ids = (
            [round_id for round_id in self.ids if str(round_id) == name]
            if name
            else self.split(held_out=True) or self.ids
        )
        if not ids:
            raise InputError(
                f"{self.root}: has no round {name!r}; name one such as {', '.join(map(str, self.ids[:4]))}"
            )
        return self.round(ids[0])

    def digest(self) -> str:
        """Tells these rounds from others of the same names, by their tick tables."""
        folders = (round_id.folder(self.root) for round_id in self.ids)
        paths = (path for folder in folders for path in sorted(folder.glob("player=*/ticks.parquet")))
        return hashlib.sha256("".join(map(sha256, paths)).encode()).hexdigest()
