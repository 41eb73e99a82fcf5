"""OpenCS2's index of its recordings, and the authors' list of the rounds that they evaluate on."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from wc_jax.data import layout
from wc_jax.data.layout import RoundId
from wc_jax.errors import InputError
from wc_jax.system.files import read_json

_RECORDING = re.compile(r"(\d+)-(\w+)-r(\d+)-p\d+")


class Listed(NamedTuple):
    """What the index says of one recording. The fields are named as its columns."""

    capture_start_tick: int
    video_frames: int
    media_bytes: int


@functools.lru_cache(maxsize=1)
def _index(path: Path, modified: int) -> dict[tuple[RoundId, int], Listed]:
    try:
        table = pq.read_table(path, columns=["match_id", "map_name", "round", "player_slot", *Listed._fields])
    except pa.ArrowException as error:
        raise InputError(f"{path}: cannot be read ({str(error).splitlines()[0]}); remove it, and fetch again") from None
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return {(RoundId(int(match), name, number), slot): Listed(*rest) for match, name, number, slot, *rest in rows}


def listed(root: Path, round_id: RoundId, slot: int) -> Listed | None:
    """Returns the index's row for a recording, or None if the recordings in `root` have no index or no such row."""
    path = root / layout.OPENCS2_INDEX
    return _index(path, path.stat().st_mtime_ns).get((round_id, slot)) if path.exists() else None


def reserved(root: Path) -> frozenset[RoundId]:
    """Returns the rounds in the manifest of the authors' evaluation data, if `root` has it."""
    path = next((root / name for name in (layout.RESERVE, Path(layout.RESERVE).name) if (root / name).is_file()), None)
    names = _RECORDING.findall(str(read_json(path, dict))) if path else []
    return frozenset(RoundId(int(match), name, int(number)) for match, name, number in names)
