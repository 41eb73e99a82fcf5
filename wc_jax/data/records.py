"""The records of a training set's parts, of whose files only a few are open at a time."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader

from wc_jax.errors import InputError

_OPEN_FILES = 32  # A set may have thousands, and most logins let a process open 1,024.


def _open(path: str) -> ArrayRecordReader:
    reader = ArrayRecordReader(path, "readahead_buffer_size:0", file_reader_buffer_size=32768)
    if not reader.ok():
        raise InputError(f"{path}: cannot be read; delete its folder, and run `wc-jax prepare` again")
    return reader


def _locate(starts: np.ndarray, index: int) -> tuple[int, int]:
    """Returns the piece that has the record `index`, and its place there, given where each piece `starts`."""
    piece = int(np.searchsorted(starts, index, side="right")) - 1
    return piece, int(index - starts[piece])


class _Part:
    """What TFDS says about one data set."""

    def __init__(self, folder: Path) -> None:
        info = tfds.builder_from_directory(folder).info
        files = info.splits["clips"].file_instructions
        self.features = info.features
        self.paths = [file.filename for file in files]
        self.starts = np.cumsum([0, *(file.examples_in_shard for file in files)])


class Records:
    """The records of some TFDS data sets of known `sizes`, as one sequence. A part is opened when it is first read.

    TFDS would keep every file open.
    """

    def __init__(self, parts: Sequence[Path], sizes: Sequence[int]) -> None:
        self._folders = parts
        self._starts = np.cumsum([0, *sizes])

    @functools.cached_property
    def _opened(self) -> tuple[Callable[[Path], _Part], Callable[[str], ArrayRecordReader]]:
        return functools.cache(_Part), functools.lru_cache(_OPEN_FILES)(_open)

    def __getstate__(self) -> dict:
        """Leaves the open files behind when the records are sent to a worker process."""
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict:
        part_in, reader_of = self._opened
        number, index = _locate(self._starts, index)
        part = part_in(self._folders[number])
        file, index = _locate(part.starts, index)
        (record,) = reader_of(part.paths[file]).read([index])
        return part.features.deserialize_example_np(record)
