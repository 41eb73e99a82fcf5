"""The record of the files from which a part of a training set was made, which tells when it must be made again."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from wc_jax.system.files import read_json, sha256, write_json

_FILE = "sources.json"


class Stamp(NamedTuple):
    """A file's hash, with the size and the time that it had when it was hashed."""

    size: int
    modified_ns: int
    sha256: str


Stamps = dict[str, Stamp]


def of_files(files: Mapping[str, Path], known: Stamps) -> Stamps:
    """Returns the stamps of `files`. One whose size and time are `known` is not read again."""
    found = {}
    for name, path in files.items():
        status = path.stat()
        now = status.st_size, status.st_mtime_ns
        found[name] = known[name] if name in known and known[name][:2] == now else Stamp(*now, sha256(path))
    return found


def read(part: Path) -> Stamps | None:
    """Returns the stamps that a part records, or None if it has no record, as in format 1."""
    return read_json(part / _FILE, Stamps) if (part / _FILE).exists() else None


def write(part: Path, made_from: Stamps) -> None:
    """Records in a part's folder what it was made from."""
    write_json(part / _FILE, made_from)


def changed(part: Path, files: Mapping[str, Path]) -> list[str]:
    """Returns the names of the files that were added, removed or given other content since a part was made."""
    if (before := read(part)) is None:
        return []
    now = of_files(files, before)
    old, new = ({(name, stamp.sha256) for name, stamp in some.items()} for some in (before, now))
    if old == new and now != before:  # They were copied or touched.
        write(part, now)
    return sorted({name for name, _ in old ^ new})


def digest(parts: Iterable[Path]) -> str:
    """Returns one hash of the files of all `parts`, or "" if any has no record of them."""
    records = [read(part) for part in parts]
    if None in records:
        return ""
    hashes = (stamp.sha256 for record in records if record for stamp in record.values())
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
