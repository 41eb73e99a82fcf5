"""One player's tick table, and the rules that tie its rows to frames."""

import dataclasses
from pathlib import Path

import numpy as np

from wc_jax.data import jumps
from wc_jax.data.tables import read_table
from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.system.files import sha256
from wc_jax.world.players import PlayerState

# Limits on the gap between consecutive rows, in ticks.
MAX_GAP_LOOSE = 2.5  # It allows single missing ticks.
MAX_GAP_STRICT = 1.5  # It allows no missing tick.

_STATE = "x", "y", "z", "yaw", "pitch", "is_alive"


@dataclasses.dataclass(frozen=True)
class Ticks:
    """One player's tick table as arrays, with a row for each recorded tick."""

    path: Path
    first_tick: int
    team: int
    offsets: np.ndarray  # [rows]: ticks since the first. Some may be missing, so this is not the row number.
    states: PlayerState  # [rows]
    turns: np.ndarray  # [rows, 2]: degrees of pitch and yaw
    weapons: np.ndarray  # [rows]: indices of `Game.weapons`; a blank name repeats the one before
    weapon_named: np.ndarray  # [rows]: whether the row names a weapon
    held: dict[str, np.ndarray]  # Button name to [rows].
    hits: np.ndarray | None = None  # [rows]: whom the engine says that the player has hit, or -1

    def buttons(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns 1 where each of the buttons `names` is held and 0 elsewhere, [rows, names]."""
        never = np.zeros(len(self.offsets), bool)
        return np.stack([self.held.get(name, never) for name in names], -1).astype(np.float32)

    def last_row(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the last row at or before each tick offset, or -1 if there is none."""
        return np.searchsorted(self.offsets, offsets, side="right") - 1

    def covered(self, ends: np.ndarray, span: int, gap: float) -> int:
        """Returns how many of the frames of `span` ticks that end at the offsets `ends` the table reaches.

        The last of them may end up to `gap` ticks after the table, provided that it has a row.
        """
        return int(np.sum(ends <= self.offsets[-1] + min(gap, span - 1)))

    def aligned(self, ends: np.ndarray, span: int, gap: float) -> bool:
        """Returns whether each frame of `span` ticks that ends at `ends` has a row, with no gap above `gap` ticks."""
        before = self.last_row(ends - span)
        last = self.last_row(ends)
        steps = np.diff(self.offsets[max(before[0], 0) : last[-1] + 1])
        return bool(np.all(last > before) and np.all(ends - self.offsets[last] <= gap) and np.all(steps <= gap))


def _weapon_ids(names: list[str | None], game: Game) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's weapon index, and whether the row names a weapon.

    A blank name repeats the weapon before it, and an unknown name has index 1.
    """
    table = {name: index for index, name in enumerate(game.weapons)}
    table |= {alias: table[name] for alias, name in game.weapon_aliases} | {"none": 0, "null": 0, "": -1, "nan": -1}
    ids = np.array([table.get((name or "").strip().lower().removeprefix("weapon_"), 1) for name in names], np.int32)
    last_named = np.maximum.accumulate(np.arange(len(ids)) * (ids >= 0))
    return np.maximum(ids[last_named], 0), ids >= 0


def read_ticks(path: Path, game: Game) -> Ticks:
    """Reads a player's tick table, and raises an error for its first problem if it has any."""
    table = read_table(path, game)
    if table.problems:
        raise InputError(f"{path}: {table.problems[0]}")
    numbers = table.numbers | {axis: game.scale * table.numbers[axis] for axis in "xyz"}
    states = PlayerState.from_columns(np.stack([numbers[name] for name in _STATE], -1).astype(np.float32))
    turns = np.stack([numbers["delta_pitch"], numbers["delta_yaw"]], -1).astype(np.float32)
    tick = numbers["tick"].astype(np.int64)
    team = int(numbers["team_num"][0])
    weapons = _weapon_ids(table.weapons, game)
    return Ticks(path, int(tick[0]), team, tick - tick[0], states, turns, *weapons, table.held, numbers.get("hit"))


def with_recalled_jumps(ticks: Ticks, game: Game) -> Ticks:
    """Adds the jumps that show in the height but not in the buttons, if the game has a `recalled_jump` button."""
    if game.recalled_jump is None:
        return ticks
    recorded = ticks.buttons((game.recalled_jump,))[:, 0] > 0
    recalled = jumps.recall(ticks.states.position[:, 2], recorded, key=sha256(ticks.path))
    return dataclasses.replace(ticks, held=ticks.held | {game.recalled_jump: recalled})
