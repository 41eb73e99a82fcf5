"""Doom's files: a WAD, which is a list of named lumps, and the pictures in it, which index one palette."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

CLEAR = -1
"""The index of a transparent pixel."""

_END_OF_COLUMN = 255


class Picture(NamedTuple):
    """A sprite. Its origin, which is between a player's feet, lies `left` columns and `top` rows into it."""

    pixels: np.ndarray  # [height, width]: indices of the palette, or `CLEAR`
    left: int
    top: int

    @classmethod
    def decode(cls, lump: bytes) -> "Picture":
        """Reads a lump, which holds runs of pixels for each column."""
        width, height, left, top = struct.unpack_from("<4h", lump)
        pixels = np.full((height, width), CLEAR)
        for column, at in enumerate(struct.unpack_from(f"<{width}i", lump, 8)):
            while lump[at] != _END_OF_COLUMN:
                row, count = lump[at : at + 2]
                pixels[row : row + count, column] = list(lump[at + 3 : at + 3 + count])
                at += count + 4
        return cls(pixels, left, top)

    def encode(self) -> bytes:
        """Returns the lump that `decode` reads."""
        height, width = self.pixels.shape
        columns = []
        for column in self.pixels.T:
            edges = np.flatnonzero(np.diff(column != CLEAR, prepend=False, append=False)).reshape(-1, 2).tolist()
            runs = [bytes([start, end - start, 0, *column[start:end].tolist(), 0]) for start, end in edges]
            columns.append(b"".join(runs) + bytes([_END_OF_COLUMN]))
        offsets = 8 + 4 * width + np.cumsum([0, *map(len, columns[:-1])])
        return struct.pack(f"<4h{width}i", width, height, self.left, self.top, *offsets) + b"".join(columns)


def read(path: Path) -> dict[str, bytes]:
    """Returns the lumps of a WAD by name. Of several with one name, it keeps the last."""
    data = path.read_bytes()
    _, count, start = struct.unpack_from("<4sii", data)
    entries = struct.iter_unpack("<ii8s", data[start : start + 16 * count])
    return {name.rstrip(b"\0").decode(): data[at : at + size] for at, size, name in entries}


def pack(lumps: Mapping[str, bytes]) -> bytes:
    """Returns a PWAD file, which adds `lumps` to the game's own."""
    body = b""
    directory = b""
    for name, data in lumps.items():
        directory += struct.pack("<ii8s", 12 + len(body), len(data), name.encode())
        body += data
    return struct.pack("<4sii", b"PWAD", len(lumps), 12 + len(body)) + body + directory
