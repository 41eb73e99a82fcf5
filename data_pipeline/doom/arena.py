"""The arena: a walled square with four pillars, written as a Doom WAD and as a mesh."""

import dataclasses
import io
import struct

import numpy as np
import trimesh
from PIL import Image

from wc_jax.evaluation.paint import PAINTS, PANEL_HEIGHT

HALF = 320  # The floor spans -HALF..HALF on both axes.
CEILING = PANEL_HEIGHT
# The texture of each pillar, by its centre.
PILLARS = {(-144, 144): "COMPBLUE", (144, 144): "WOOD1", (144, -144): "SHAWN2", (-144, -144): "COMPSPAN"}
PILLAR_HALF = 32  # Half the side of a pillar, in u.

PANELS = ("north", "east", "south")  # The sections of wall that are painted anew for each match.

Point = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Wall:
    """A wall from `start` to `end`, which faces to its right. `surface` is a Freedoom texture or one of `PANELS`."""

    start: Point
    end: Point
    surface: str


def _ring(corners: list[tuple[Point, str]]) -> list[Wall]:
    """Returns a closed loop of walls, given each corner and the surface of the wall that starts there."""
    ends = corners[1:] + corners[:1]
    return [Wall(start, end, surface) for (start, surface), (end, _) in zip(corners, ends, strict=True)]


def _pillar(centre: Point, texture: str) -> list[Wall]:
    signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
    return _ring([((centre[0] + a * PILLAR_HALF, centre[1] + b * PILLAR_HALF), texture) for a, b in signs])


# Every section of wall looks different, so that a frame shows where it was taken.
WALLS = _ring([
    ((-HALF, HALF), "STARTAN2"), ((-48, HALF), "north"), ((48, HALF), "STONE2"),
    ((HALF, HALF), "GRAY5"), ((HALF, 48), "east"), ((HALF, -48), "BROWN1"),
    ((HALF, -HALF), "COMPBLUE"), ((48, -HALF), "south"), ((-48, -HALF), "GRAY1"),
    ((-HALF, -HALF), "WOOD1"), ((-HALF, -48), "LITEBLU4"), ((-HALF, 48), "SHAWN2"),
]) + [wall for centre, texture in PILLARS.items() for wall in _pillar(centre, texture)]  # fmt: skip


_FIXED_TEXTURES = sorted({wall.surface for wall in WALLS} - set(PANELS))
_OTHER_TEXTURES = dict(zip(_FIXED_TEXTURES, _FIXED_TEXTURES[3:] + _FIXED_TEXTURES[:3], strict=True))
"""A changed arena to fine-tune on, in which every wall has the texture of some other."""


def free_point(rng: np.random.Generator) -> np.ndarray:
    """Returns the x and y of a random point on the floor that is clear of walls and pillars."""
    while True:
        point = rng.uniform(48 - HALF, HALF - 48, 2)
        if np.abs(point - np.array(list(PILLARS))).max(axis=1).min() > PILLAR_HALF + 24:
            return point


def sample_starts(rng: np.random.Generator, players: int) -> np.ndarray:
    """Returns random starts [P, 3] as x, y and yaw, at which no two players touch."""
    points: list[np.ndarray] = []
    while len(points) < players:
        point = free_point(rng)
        if all(np.abs(point - other).max() > 64 for other in points):
            points.append(point)
    return np.column_stack([points, rng.integers(0, 8, players) * 45]).round()


def sample_paints(rng: np.random.Generator) -> dict[str, str]:
    """Returns a random paint for each panel. A model can memorise the rest of the map, but has to see these."""
    return {panel: str(rng.choice(list(PAINTS))) for panel in PANELS}


def _paint_texture(colour: tuple[int, int, int]) -> bytes:
    """Returns the PNG texture of a panel in this colour, with a darker border."""
    image = Image.new("RGB", (96, CEILING), tuple(value // 2 for value in colour))
    image.paste(colour, (6, 6, 90, CEILING - 6))
    file = io.BytesIO()
    image.save(file, "png")
    return file.getvalue()


def _text_map(starts: np.ndarray, textures: dict[str, str]) -> bytes:
    """Returns the arena and the players' starts in UDMF, Doom's text format, with some `textures` replaced."""
    lines = [
        'namespace = "zdoom";',
        f"sector {{ heightfloor = 0; heightceiling = {CEILING}; lightlevel = 224;",
        'texturefloor = "FLAT19"; textureceiling = "CEIL3_5"; }',
    ]
    vertices = [wall.start for wall in WALLS]
    for index, wall in enumerate(WALLS):
        texture = textures.get(wall.surface, wall.surface).upper()
        lines += [
            f"vertex {{ x = {wall.start[0]}.0; y = {wall.start[1]}.0; }}",
            f'sidedef {{ sector = 0; texturemiddle = "{texture}"; }}',
            f"linedef {{ v1 = {index}; v2 = {vertices.index(wall.end)}; sidefront = {index}; blocking = true; }}",
        ]
    for player, (x, y, yaw) in enumerate(starts, 1):
        lines.append(f"thing {{ x = {x:.1f}; y = {y:.1f}; angle = {yaw:.0f}; type = {player}; coop = true; }}")
    return "\n".join(lines).encode()


def wad(starts: np.ndarray, paints: dict[str, str], *, retextured: bool = False) -> bytes:
    """Returns the arena as a PWAD file with one map, for up to four players."""
    textures = {panel.upper(): _paint_texture(PAINTS[paint]) for panel, paint in paints.items()}
    text_map = _text_map(starts, _OTHER_TEXTURES if retextured else {})
    lumps = {"MAP01": b"", "TEXTMAP": text_map, "ENDMAP": b"", "TX_START": b"", **textures, "TX_END": b""}
    body = b""
    directory = b""
    for name, data in lumps.items():
        directory += struct.pack("<ii8s", 12 + len(body), len(data), name.encode())
        body += data
    return struct.pack("<4sii", b"PWAD", len(lumps), 12 + len(body)) + body + directory


def mesh() -> trimesh.Trimesh:
    """Returns the mesh of the walls, the floor and the ceiling, in the game's units."""
    quads = [[(*w.start, 0), (*w.end, 0), (*w.end, CEILING), (*w.start, CEILING)] for w in WALLS]
    square = (-HALF, -HALF), (HALF, -HALF), (HALF, HALF), (-HALF, HALF)
    quads += [[(*corner, 0) for corner in square], [(*corner, CEILING) for corner in square[::-1]]]
    triangles = np.array(quads, float)[:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3, 3)
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))
