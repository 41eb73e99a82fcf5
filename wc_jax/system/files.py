"""Atomic writes, output folders that are locked for one job, and typed JSON."""

import contextlib
import hashlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock
import pydantic

from wc_jax.errors import InputError

T = TypeVar("T")

Record = dict[str, Any]
"""A JSON object."""

MAX_JSON_BYTES = 1 << 22
_PARTIAL = ".partial-"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        draft.replace(path)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder whose contents move to `folder` if the block ends without an error.

    `folder` may exist and be empty. It then stays in place, as it may be a mount point. A second writer is refused at
    once, and the scratch folder of one that was killed is removed.
    """
    exists = folder.is_dir()
    scratch = folder / f"{_PARTIAL}output" if exists else folder.with_name(f"{_PARTIAL}{folder.name}")
    scratch.mkdir(parents=True, exist_ok=True)
    with _locked(scratch / ".lock", folder):
        try:
            require_new(folder)
            draft = scratch / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
            if exists:
                for path in list(draft.iterdir()):
                    path.replace(folder / path.name)
            else:
                draft.replace(folder)
        finally:
            shutil.rmtree(scratch)


def _locked(path: Path, folder: Path, *, wait: bool = False) -> contextlib.AbstractContextManager:
    """Takes the lock `path`, which guards `folder`."""
    try:
        return filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise InputError(f"{folder}: another process is writing here; wait for it, or choose a new folder") from None


def numbered_folder(name: str) -> Path:
    """Returns the first of runs/NAME, runs/NAME-2, ... that does not exist."""
    folders = (Path("runs") / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def require_content(path: Path) -> None:
    """Raises an error if a file is missing, empty, or only a Git LFS pointer."""
    if not path.is_file():
        raise InputError(f"{path}: is missing; copy or download it")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"{path}: is empty; copy or download it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: is a Git LFS pointer and not the file itself; run `git lfs pull`")


def require_space(needs: Mapping[Path, int]) -> None:
    """Raises an error unless each folder's disk has room for what all folders on it need. They may not exist yet."""
    places = {folder: next(x for x in (folder, *folder.resolve().parents) if x.exists()) for folder in needs}
    for folder, place in places.items():
        needed = sum(needs[other] for other in needs if places[other].stat().st_dev == place.stat().st_dev)
        if (free := shutil.disk_usage(place).free) < needed:
            raise InputError(
                f"{folder}: its disk has {free / 1e9:.1f} GB free and needs {needed / 1e9:.1f}; free some, or move it"
            )


def require_new(folder: Path) -> None:
    """Raises an error unless the output `folder` is missing or empty. A draft does not count."""
    if folder.exists() and (not folder.is_dir() or any(not x.name.startswith(_PARTIAL) for x in folder.iterdir())):
        raise InputError(f"{folder}: already holds other files; choose a new folder, or remove this one")


@contextlib.contextmanager
def lock_workdir(
    folder: Path,
    name: str,
    job: Record,
    *,
    free: tuple[str, ...] = (),
    wait: bool = False,
    read: Callable[[Path], Record] | None = None,
) -> Iterator[None]:
    """Locks `folder` for a resumable job, whose settings are kept in the file `name`.

    The folder must be new, empty, or hold the same `job`. Only the keys in `free` may differ, and nested ones are
    written with dots. `read` replaces the plain JSON reader, for stored settings that may need an upgrade. If another
    process holds the lock, this raises an error unless it may `wait`.
    """
    record = folder / name
    if not record.exists() and not (folder / ".lock").exists():
        require_new(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / ".lock", folder, wait=wait):
        if record.exists():
            stored = read(record) if read else read_json(record, dict)
            there, here = json.loads(json.dumps([stored, job]))
            if changes := differences(there, here, ("format", *free)):
                raise InputError(
                    f"{folder}: holds another run ({changes}); choose a new folder, or repeat its settings"
                )
        elif any(not path.name.startswith((".lock", _PARTIAL)) for path in folder.iterdir()):
            require_new(folder)
        else:
            write_json(record, job)
        for leftover in folder.glob(f"{_PARTIAL}*"):
            shutil.rmtree(leftover)
        yield


def differences(there: Record, here: Record, free: tuple[str, ...] = ()) -> str:
    """Describes the first few keys in which two nested dicts differ, or returns "". It skips the keys in `free`."""
    old = dict(_leaves(there))
    new = dict(_leaves(here))
    skipped = tuple(f"{key}." for key in free)
    keys = [key for key in new | old if old.get(key) != new.get(key) and not f"{key}.".startswith(skipped)]
    shown = [f"{key} is {old.get(key)!r:.60}, not {new.get(key)!r:.60}" for key in keys[:3]]
    if len(keys) > len(shown):
        shown.append(f"{len(keys) - len(shown)} more")
    return "; ".join(shown)


def _leaves(tree: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse(value: object, kind: type[T], source: object) -> T:
    """Builds the dataclass `kind` from plain values. Unknown, missing and mistyped keys are errors."""
    # A standard dataclass takes its pydantic settings from an enclosing type.
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    adapter = pydantic.TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
    try:
        return adapter.validate_python([value])[0]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][1:]))
        cause = first["msg"].removeprefix("Value error, ").replace("Unexpected keyword argument", "unknown key")
        place = f"{source}: {key}" if key else source
        raise InputError(f"{place}: {cause}; correct it") from None


def read_json(path: Path, kind: type[T], version: int | None = None) -> T:
    """Reads a JSON file as `kind`. With `version`, the file's `format` key must have that value."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: larger than {MAX_JSON_BYTES >> 20} MB; check that it is the right file")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); correct or restore the file") from None
    if version is not None and isinstance(value, dict):
        pop_format(value, path, range(version, version + 1))
    return parse(value, kind, path)


def pop_format(record: Record, source: object, known: range) -> int:
    """Removes and returns the `format` of a record, which must be one of those `known`."""
    if "format" not in record:
        raise InputError(f'{source}: has no format; add "format": {known[-1]}')
    found = parse(str(record.pop("format")), int, f"{source}: format")
    if found not in known:
        reads = f"{known[0]} to {known[-1]}" if len(known) > 1 else known[0]
        raise InputError(f"{source}: format is {found}, but this release reads {reads}; correct it or upgrade wc_jax")
    return found


def write_json(path: Path, value: object) -> None:
    """Writes `value` atomically as indented JSON."""
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    """Returns a file's SHA-256 digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
