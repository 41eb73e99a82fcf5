"""Reading a tick table, which has a row for each tick of one player, from Parquet or CSV, and listing its problems."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from wc_jax.errors import InputError
from wc_jax.game import Game
from wc_jax.system.files import require_content
from wc_jax.world.geometry import wrap_degrees

MAX_TICKS = 1 << 20
_MAX_CSV_BYTES = 1 << 28
_MAX_BUTTONS = 128
_MAX_TITLE_ROWS = 8
_NAMES_ROW = re.compile(rb"""(?i)(^|[,;\t])[\s"']*team_num[\s"']*($|[,;\t])""")
_ENOUGH_WALKING = 16  # The ticks of walking forward from which the unit of yaw is judged.
_REQUIRED = "tick", "x", "y", "yaw", "team_num"
_DEFAULTS = {"z": 0.0, "pitch": 0.0, "is_alive": 1.0}
_DERIVED = "t", "delta_yaw", "delta_pitch"  # Optional columns that follow from the others.


@dataclasses.dataclass
class Table:
    """The columns of a tick table, each with a value for every row. They may be incomplete if there are `problems`."""

    numbers: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    held: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # By button name.
    weapons: list[str | None] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)  # Each names its column and its remedy.


def _read_csv(path: Path) -> pa.Table:
    """Reads a CSV file with every column as trimmed text. The delimiter may be a comma, a semicolon or a tab."""
    if path.stat().st_size > _MAX_CSV_BYTES:
        raise InputError(f"{path}: is larger than {_MAX_CSV_BYTES >> 20} MB; split it into rounds")
    try:
        lines = [line.encode() for line in path.read_text("utf-8-sig").split("\n") if line.strip()] or [b""]
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as CSV in UTF-8") from None
    # Excel's `sep=` line, or a title, may stand above the names.
    names_row = next((n for n, line in enumerate(lines[:_MAX_TITLE_ROWS]) if _NAMES_ROW.search(line)), 0)
    lines = lines[names_row:]
    text = pa.py_buffer(b"\n".join([*lines, b""]))
    layout = pyarrow.csv.ParseOptions(delimiter=max(",;\t", key=lambda mark: lines[0].count(mark.encode())))
    names = pyarrow.csv.open_csv(text, parse_options=layout).schema.names
    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    columns = [pc.utf8_trim_whitespace(c) for c in pyarrow.csv.read_csv(text, None, layout, types).columns]
    if layout.delimiter == ";":  # As spreadsheets write it where the decimal mark is a comma.
        columns = [
            pc.replace_substring_regex(column, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2") for column in columns
        ]
    filled = np.any([pc.not_equal(column, "").to_numpy() for column in columns], 0)
    return pa.Table.from_arrays(columns, names).filter(filled)


def _read(path: Path) -> pa.Table:
    require_content(path)
    try:
        if path.suffix == ".csv":
            return _read_csv(path)
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_TICKS:
                raise InputError(f"{path}: has {file.metadata.num_rows} rows; split it into rounds of {MAX_TICKS}")
            return file.read()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).splitlines()[0][:200]
        raise InputError(f"{path}: cannot be read as a tick table ({cause}); export or copy it again") from None


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Returns a column as float64. In text, "true" is 1, "false" is 0 and an empty cell is NaN."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        for text, number in ("true", "1"), ("false", "0"), ("", "nan"):
            column = pc.if_else(pc.equal(pc.utf8_lower(column), text), number, column)
    return column.cast(pa.float64(), safe=False).to_numpy()


def _held(active: pa.ChunkedArray, game: Game) -> dict[str, np.ndarray]:
    """Returns the rows in which each button is held, given the column `active`.

    A cell is a list of names, or text in which they are separated by any marks that no button's name has.
    """
    if pa.types.is_dictionary(active.type):
        active = active.cast(active.type.value_type)
    if pa.types.is_string(active.type) or pa.types.is_large_string(active.type):
        marks = re.sub(r"[\w\s]", "", "".join([*game.buttons, *game.other_buttons, *game.ignored_buttons]))
        active = pc.split_pattern_regex(active, rf"[^\pL\pN_{re.escape(marks)}]+")
    active = active.cast(pa.list_(pa.string()))
    names = pc.list_flatten(active).combine_chunks().fill_null("").dictionary_encode()
    if len(names.dictionary) > _MAX_BUTTONS:
        raise pa.ArrowInvalid(f"it holds {len(names.dictionary)} different names")
    held = np.zeros((len(names.dictionary), len(active)), bool)
    held[names.indices.to_numpy(), pc.list_parent_indices(active).to_numpy()] = True
    return {name: rows for name, rows in zip(names.dictionary.to_pylist(), held, strict=True) if name}


def _problems(game: Game, numbers: dict[str, np.ndarray]) -> Iterator[str]:
    """Yields the problems of the numeric columns that could be read. The messages count rows from 1."""
    if "tick" in numbers:
        offsets = numbers["tick"] - numbers["tick"][0]
        if (wrong := np.append(False, np.diff(offsets) <= 0) | (offsets % 1 != 0)).any():
            yield f"tick does not increase by a whole number in row {wrong.argmax() + 1}; sort, and drop repeats"
        elif offsets[-1] > MAX_TICKS:
            yield f"tick spans {offsets[-1]:.0f} ticks; split the table into rounds of at most {MAX_TICKS}"
        elif "t" in numbers and not np.allclose(numbers["t"], offsets / game.tick_rate, 0, 0.1 / game.tick_rate):
            yield f"t does not run from 0 at {game.tick_rate} ticks a second; correct it or tick_rate"
    teams = [team.id for team in game.teams]
    if "team_num" in numbers and (team := numbers["team_num"][0]) not in (*teams, *game.unassigned_teams):
        yield f"team_num is {team:g}, which is none of the game's teams {teams}; correct it or the teams"
    if "pitch" in numbers and (steep := np.abs(wrap_degrees(numbers["pitch"])) > 90.01).any():
        yield f"pitch is {numbers['pitch'][steep][0]:g} in row {steep.argmax() + 1}; make it degrees below the horizon"


def _misreadings(game: Game, table: Table) -> Iterator[str]:
    """Yields a message for each sign that a complete table has other buttons, units or axes than it should."""
    if unknown := sorted(table.held.keys() - {*game.buttons, *game.other_buttons, *game.ignored_buttons}):
        yield f"active holds the unknown button {', '.join(map(repr, unknown))}; list it in the game's buttons"
    yaw = table.numbers["yaw"]
    moves = np.diff(table.numbers["x"] + 1j * table.numbers["y"])
    forward, *others = (table.held.get(name, np.zeros(len(yaw), bool))[1:] for name in game.walk_buttons)
    walking = forward & ~np.any(others, 0) & (np.abs(moves) > 0)
    agreement = np.zeros(3, complex)
    if walking.sum() >= _ENOUGH_WALKING:
        # The mean turn from the way that it faces to the way that it walks, as yaw is read in each of these ways.
        readings = np.stack([np.radians(yaw), -np.radians(yaw), yaw])[:, 1:]
        agreement = np.exp(1j * (np.angle(moves) - readings))[:, walking].mean(1)
    as_given, mirrored, in_radians = agreement
    could_be_radians = np.abs(yaw).max() <= 2 * np.pi + 0.01 and np.ptp(yaw) > 1
    if could_be_radians and (in_radians.real > as_given.real or (not as_given and np.ptp(yaw) > 6)):
        yield "yaw stays within a few degrees, as if it were in radians; convert it to degrees"
    elif (
        walking.sum() >= max(2 * game.tick_rate, 48) and as_given.real < 0.3 and max(abs(as_given), abs(mirrored)) > 0.6
    ):
        yield (
            f"x, y and yaw disagree: with {game.walk_buttons[0]!r} held, the player does not move as it faces; "
            "make z point up, and yaw turn from +x towards +y"
        )


def read_table(path: Path, game: Game) -> Table:
    """Reads a tick table and lists its problems.

    It raises an error only if the file cannot be read at all, or has no rows or too many.
    """
    raw = _read(path)
    table = Table()
    names = [name.strip().lower() for name in raw.column_names]
    columns = dict(zip(names, raw.columns, strict=True))
    if not 0 < raw.num_rows <= MAX_TICKS:
        raise InputError(f"{path}: has {raw.num_rows} rows; a round needs 1 to {MAX_TICKS}")
    buttons = [] if "active" in columns else [*game.buttons, *game.other_buttons]
    if missing := [name for name in _REQUIRED if name not in columns]:
        table.problems.append(f"has no column {', '.join(missing)} in its first row; add it")
    if missing := [name for name in buttons if name.lower() not in columns]:
        table.problems.append(f"has neither a column active nor one for the button {', '.join(missing)}; add it")

    def read(name: str) -> None:
        column = columns[name.lower()]
        if name == "active":
            table.held = _held(column, game)
        elif name == "input_weapon":
            table.weapons = column.cast(pa.string()).to_pylist()
        elif not (finite := np.isfinite(values := _numbers(column))).all():
            table.problems.append(f"{name} is empty or not finite in row {finite.argmin() + 1}; correct it")
        else:
            table.numbers[name] = values

    for name in (*_REQUIRED, *_DEFAULTS, *_DERIVED, "active", "input_weapon", *buttons, *["hit"] * bool(game.combat)):
        if names.count(name.lower()) > 1:
            table.problems.append(f"has more than one column {name}; keep one")
        elif name.lower() in columns:
            try:
                read(name)
            except pa.ArrowException as error:
                table.problems.append(f"{name} cannot be read ({str(error)[:120]}); correct it")
    table.problems += _problems(game, table.numbers)
    if not table.problems:
        table.held |= {name: table.numbers.pop(name) > 0.5 for name in buttons}
        table.numbers = {name: np.full(raw.num_rows, value) for name, value in _DEFAULTS.items()} | table.numbers
        pitch = table.numbers["pitch"]
        table.numbers["pitch"] = np.where(np.abs(pitch) > 180, wrap_degrees(pitch), pitch)
        for name in ("yaw", "pitch"):
            angles = table.numbers[name]
            table.numbers.setdefault(f"delta_{name}", np.asarray(wrap_degrees(np.diff(angles, prepend=angles[0]))))
        table.weapons = table.weapons or [None] * raw.num_rows
        table.problems += _misreadings(game, table)
    return table
