"""The records of a training set's parts, of whose files only a few are open at a time."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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


class Records:
    """The records of some TFDS data sets with the same features, as one sequence. TFDS would keep every file open."""

    def __init__(self, parts: Sequence[Path]) -> None:
        infos = [tfds.builder_from_directory(part).info for part in parts]
        files = [file for info in infos for file in info.splits["clips"].file_instructions]
        self._features = infos[0].features
        self._paths = [file.filename for file in files]
        self._starts = np.cumsum([0, *(file.examples_in_shard for file in files)])

    @functools.cached_property
    def _reader(self) -> Callable[[str], ArrayRecordReader]:
        return functools.lru_cache(_OPEN_FILES)(_open)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the open files behind when the records are sent to a worker process."""
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = int(np.searchsorted(self._starts, index, side="right")) - 1
        (record,) = self._reader(self._paths[file]).read([int(index - self._starts[file])])
        return self._features.deserialize_example_np(record)
