"""One player's tick table: reading it, and the rules that tie its rows to frames."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_pipeline import jumps
from wc_jax.errors import InputError
from wc_jax.files import sha256
from wc_jax.game import Game

MAX_TICKS = 1 << 20
_MAX_BUTTONS = 128
LOOSE, STRICT = 2.5, 1.5  # The largest gap between rows, in ticks: single missing ticks are allowed, or none.

_STATE, _TURN = ("x", "y", "z", "yaw", "pitch", "is_alive"), ("delta_pitch", "delta_yaw")
_COLUMNS = {
    "tick": pa.int64(),
    "t": pa.float64(),
    "team_num": pa.int64(),
    "active": pa.list_(pa.string()),
    "input_weapon": pa.string(),
    **dict.fromkeys((*_STATE, *_TURN), pa.float32()),
}


@dataclasses.dataclass(frozen=True)
class Ticks:
    path: Path
    first_tick: int
    team: int
    offsets: np.ndarray  # [rows]: ticks since the first. Some may be missing, so this is not the row number.
    states: np.ndarray  # [rows, 6]: x, y, z, yaw, pitch, alive
    turns: np.ndarray  # [rows, 2]: degrees of pitch and yaw
    weapons: np.ndarray  # [rows]
    held: dict[str, np.ndarray]  # Button name to [rows]. Other names than the game's may occur.

    def buttons(self, names: tuple[str, ...]) -> np.ndarray:
        """[rows, names], as 0 and 1."""
        never = np.zeros(len(self.offsets), bool)
        return np.stack([self.held.get(name, never) for name in names], -1).astype(np.float32)

    def last_row(self, offsets: np.ndarray) -> np.ndarray:
        """The last row at or before each tick offset, or -1."""
        return np.searchsorted(self.offsets, offsets, side="right") - 1

    def covered(self, ends: np.ndarray, span: int, gap: float) -> int:
        """How many of the frames of `span` ticks that end at these offsets the table reaches."""
        return int(np.sum(ends <= self.offsets[-1] + min(gap, span - 1)))

    def aligned(self, ends: np.ndarray, span: int, gap: float) -> bool:
        """Whether consecutive frames of `span` ticks each own a row, with no longer break than `gap`."""
        before, last = self.last_row(ends - span), self.last_row(ends)
        steps = np.diff(self.offsets[max(before[0], 0) : last[-1] + 1])
        return bool(np.all(last > before) and np.all(ends - self.offsets[last] <= gap) and np.all(steps <= gap))


def _weapon_ids(names: list[str | None], game: Game) -> np.ndarray:
    """Blank names repeat the one before. Unknown names are id 1."""
    table = {name: index for index, name in enumerate(game.weapons)}
    table |= {alias: table[name] for alias, name in game.weapon_aliases} | {"none": 0, "null": 0}
    ids, current = np.zeros(len(names), np.int32), 0
    for row, raw in enumerate(names):
        name = (raw or "").strip().lower()
        if name not in ("", "nan"):
            current = table.get(name.removeprefix("weapon_"), 1)
        ids[row] = current
    return ids


def _held(path: Path, active: pa.ChunkedArray) -> dict[str, np.ndarray]:
    names = pc.list_flatten(active).combine_chunks().fill_null("null").dictionary_encode()
    if len(names.dictionary) > _MAX_BUTTONS:
        raise InputError(f"{path}: active holds {len(names.dictionary)} different names; it should list buttons")
    held = np.zeros((len(names.dictionary), len(active)), bool)
    held[names.indices.to_numpy(), pc.list_parent_indices(active).to_numpy()] = True
    return dict(zip(names.dictionary.to_pylist(), held, strict=True))


def _read_columns(path: Path) -> dict[str, pa.ChunkedArray]:
    try:
        with pq.ParquetFile(path) as file:
            if missing := [name for name in _COLUMNS if name not in file.schema_arrow.names]:
                raise InputError(f"{path}: has no column {', '.join(missing)}; add it")
            if not 0 < file.metadata.num_rows <= MAX_TICKS:
                raise InputError(f"{path}: has {file.metadata.num_rows} rows; a round needs 1 to {MAX_TICKS}")
            table = file.read(list(_COLUMNS))
        return {name: table[name].cast(kind, safe=kind != pa.float32()) for name, kind in _COLUMNS.items()}
    except (pa.ArrowException, OSError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: cannot be read as a tick table ({cause}); record or copy it again") from None


def read_ticks(path: Path, game: Game) -> Ticks:
    columns = _read_columns(path)
    numbers = {name: columns[name].to_numpy() for name in ("tick", "t", *_STATE, *_TURN)}
    for name, values in numbers.items():
        if not np.isfinite(values).all():
            raise InputError(f"{path}: {name} is empty or not finite in row {np.isfinite(values).argmin()}; correct it")
    offsets = numbers["tick"] - numbers["tick"][0]
    if np.any(np.diff(offsets) <= 0):
        raise InputError(f"{path}: tick does not increase at row {np.argmax(np.diff(offsets) <= 0) + 1}; sort the rows")
    if offsets[-1] > MAX_TICKS:
        raise InputError(f"{path}: spans {offsets[-1]} ticks; split it into rounds of at most {MAX_TICKS}")
    if not np.allclose(numbers["t"], offsets / game.tick_rate, rtol=2**-23, atol=1e-6):
        raise InputError(f"{path}: t does not advance at {game.tick_rate} ticks a second; correct it or tick_rate")
    team = columns["team_num"][0].as_py()
    if team not in range(max(t.id for t in game.teams) + 1):
        raise InputError(f"{path}: team_num is {team}, which is none of the game's teams; correct it or the teams")
    states, turns = (np.stack([numbers[name] for name in names], -1) for names in (_STATE, _TURN))
    weapons = _weapon_ids(columns["input_weapon"].to_pylist(), game)
    return Ticks(path, int(numbers["tick"][0]), team, offsets, states, turns, weapons, _held(path, columns["active"]))


def with_recalled_jumps(ticks: Ticks, game: Game) -> Ticks:
    """Adds the jumps that show in the height but not in the buttons, if the game has such."""
    if game.recalled_jump is None:
        return ticks
    recorded = ticks.buttons((game.recalled_jump,))[:, 0] > 0
    recalled = jumps.recall(ticks.states[:, 2], recorded, key=sha256(ticks.path))
    return dataclasses.replace(ticks, held=ticks.held | {game.recalled_jump: recalled})
