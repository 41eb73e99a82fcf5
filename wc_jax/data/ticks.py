"""One player's tick table, and the rules that tie its rows to frames."""

import dataclasses
from pathlib import Path

import numpy as np

from wc_jax.data import jumps
from wc_jax.data.tables import read_table
from wc_jax.errors import InputError
from wc_jax.files import sha256
from wc_jax.game import Game
from wc_jax.world.players import PlayerState

LOOSE, STRICT = 2.5, 1.5  # The largest gap between rows, in ticks: single missing ticks are allowed, or none.

_STATE = "x", "y", "z", "yaw", "pitch", "is_alive"


@dataclasses.dataclass(frozen=True)
class Ticks:
    path: Path
    first_tick: int
    team: int
    offsets: np.ndarray  # [rows]: ticks since the first. Some may be missing, so this is not the row number.
    states: PlayerState  # [rows]
    turns: np.ndarray  # [rows, 2]: degrees of pitch and yaw
    weapons: np.ndarray  # [rows]: a blank name repeats the one before
    weapon_named: np.ndarray  # [rows]: whether it is not blank
    held: dict[str, np.ndarray]  # Button name to [rows]. Other names than the game's may occur.

    def buttons(self, names: tuple[str, ...]) -> np.ndarray:
        """[rows, names], as 0 and 1."""
        never = np.zeros(len(self.offsets), bool)
        return np.stack([self.held.get(name, never) for name in names], -1).astype(np.float32)

    def unknown_buttons(self, game: Game) -> list[str]:
        return sorted(self.held.keys() - {*game.buttons, *game.other_buttons, *game.ignored_buttons})

    def last_row(self, offsets: np.ndarray) -> np.ndarray:
        """The last row at or before each tick offset, or -1."""
        return np.searchsorted(self.offsets, offsets, side="right") - 1

    def covered(self, ends: np.ndarray, span: int, gap: float) -> int:
        """How many of the frames of `span` ticks that end at these offsets the table reaches."""
        return int(np.sum(ends <= self.offsets[-1] + min(gap, span - 1)))

    def aligned(self, ends: np.ndarray, span: int, gap: float) -> bool:
        """Whether consecutive frames of `span` ticks each own a row, with no longer break than `gap`."""
        before = self.last_row(ends - span)
        last = self.last_row(ends)
        steps = np.diff(self.offsets[max(before[0], 0) : last[-1] + 1])
        return bool(np.all(last > before) and np.all(ends - self.offsets[last] <= gap) and np.all(steps <= gap))


def _weapon_ids(names: list[str | None], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """Unknown names are id 1."""
    table = {name: index for index, name in enumerate(game.weapons)}
    table |= {alias: table[name] for alias, name in game.weapon_aliases} | {"none": 0, "null": 0, "": -1, "nan": -1}
    ids = np.array([table.get((name or "").strip().lower().removeprefix("weapon_"), 1) for name in names], np.int32)
    last_named = np.maximum.accumulate(np.arange(len(ids)) * (ids >= 0))
    return np.maximum(ids[last_named], 0), ids >= 0


def read_ticks(path: Path, game: Game) -> Ticks:
    table = read_table(path, game)
    if table.problems:
        raise InputError(f"{path}: {table.problems[0]}")
    numbers = table.numbers
    states = PlayerState.from_columns(np.stack([numbers[name] for name in _STATE], -1).astype(np.float32))
    turns = np.stack([numbers["delta_pitch"], numbers["delta_yaw"]], -1).astype(np.float32)
    tick = numbers["tick"].astype(np.int64)
    team = int(numbers["team_num"][0])
    return Ticks(path, int(tick[0]), team, tick - tick[0], states, turns, *_weapon_ids(table.weapons, game), table.held)


def with_recalled_jumps(ticks: Ticks, game: Game) -> Ticks:
    """Adds the jumps that show in the height but not in the buttons, if the game has such."""
    if game.recalled_jump is None:
        return ticks
    recorded = ticks.buttons((game.recalled_jump,))[:, 0] > 0
    recalled = jumps.recall(ticks.states.position[:, 2], recorded, key=sha256(ticks.path))
    return dataclasses.replace(ticks, held=ticks.held | {game.recalled_jump: recalled})
