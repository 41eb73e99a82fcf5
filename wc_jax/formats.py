"""The version of everything that is stored, and the migration of what earlier releases wrote.

Each stored thing has one JSON record. An older record is upgraded as it is read, and its files are left as they are.

Version 2 differs from version 1 in these ways:

- A game says how fast its players can turn, which values of `team_num` stand for no team, and its `scale`.
- The video frames in a latent frame and the latent frames in a block are settings. Both were 4, which is their default.
- A run has no `strips` setting. One that had it goes on with whole windows.
- The shipped bundles are others. A run that started from the earlier ones names them by their commit.
- An ablation's record has all of its scoring options, and not only those that were typed. Its `lpips` is `perceptual`.
- A client turns through the engine's steps of a tick. An earlier Doom state bundle has `tracking.turns_at_once`.

Version 3 differs from version 2 in one way: a run has no `inherits`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from wc_jax.system.files import Record, parse, pop_format, read_json, write_json

VERSION = 3

T = TypeVar("T")
Kind = Literal["recordings", "preparation", "training_set", "run", "bundle", "ablation"]
"""What a record describes. A state bundle counts as a bundle."""

_WITHOUT_A_NUMBER = ("preparation", "ablation")  # In version 1, these records had no version number.


def _game_from_1(game: Any) -> Any:
    """Adds the keys that a game has gained. The built-in games have values of their own."""
    if not isinstance(game, dict):
        return game
    added: Record = {"max_yaw_per_frame": 20.0, "max_pitch_per_frame": 20.0, "unassigned_teams": [], "scale": 1.0}
    if game.get("name") == "doom":
        added |= {"max_yaw_per_frame": 10.0, "max_pitch_per_frame": 0.0}
    if game.get("name") == "counter-strike-2":
        added |= {"unassigned_teams": [0, 1]}
    return added | game


def _with_game_from_1(record: Any) -> Any:
    if not isinstance(record, dict) or "game" not in record:
        return record
    return record | {"game": _game_from_1(record["game"])}


def _preparation_from_1(record: Record) -> Record:
    return _with_game_from_1(record) | {"video_per_latent": 4, "memory": record.get("memory", {}) | {"block": 4}}


def _bundle_from_1(record: Record) -> Record:
    model = _with_game_from_1(record.get("model"))
    with contextlib.suppress(KeyError, TypeError):  # It is not a state bundle, or it is damaged and will be refused.
        if model["game"]["name"] == "doom":
            model["tracking"]["turns_at_once"] = True
    return record | {"model": model}


def _run_from_1(record: Record) -> Record:
    shipped = {key: x for key, x in record.items() if isinstance(x, str) and x.startswith("shipped:")}
    pinned = {key: name.replace("shipped", "shipped@1a7940e", 1) for key, name in shipped.items()}
    return {key: value for key, value in record.items() if key != "strips"} | pinned


def _ablation_from_1(record: Record) -> Record:
    scoring = {"perceptual" if key == "lpips" else key: value for key, value in record.get("scoring", {}).items()}
    return record | {"scoring": {"seconds": 10.0} | scoring}


def _run_from_2(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "inherits"}


_UPGRADES: dict[int, dict[Kind, Callable[[Record], Record]]] = {
    1: {
        "recordings": _game_from_1,
        "preparation": _preparation_from_1,
        "training_set": _with_game_from_1,
        "run": _run_from_1,
        "bundle": _bundle_from_1,
        "ablation": _ablation_from_1,
    },
    2: {"run": _run_from_2},
}
"""For each earlier version, what turns its records into those of the next."""


def read_record(path: Path, kind: Kind) -> Record:
    """Returns the record in `path` as this release would have written it, without its version number."""
    record = read_json(path, dict)
    if kind in _WITHOUT_A_NUMBER:
        record.setdefault("format", 1)
    version = pop_format(record, path, range(1, VERSION + 1))
    for earlier in range(version, VERSION):
        record = _UPGRADES[earlier].get(kind, dict)(record)
    return record


def read(path: Path, kind: Kind, into: type[T]) -> T:
    """Returns the record in `path` as the dataclass `into`. A key that has a default may be missing."""
    return parse(read_record(path, kind), into, path)


def numbered(record: Any) -> Record:
    """Returns a dataclass or a mapping as a record of this version."""
    return {"format": VERSION, **(record if isinstance(record, Mapping) else dataclasses.asdict(record))}


def write(path: Path, record: Any) -> None:
    """Writes a dataclass or a mapping as a record of this version."""
    write_json(path, numbered(record))
