"""The arena: a walled square with pillars, in its usual layout or a generated one, as a Doom map and as a mesh."""

import dataclasses
import io
from collections.abc import Sequence

import numpy as np
import trimesh
from PIL import Image

from wc_jax.evaluation.paint import PAINTS, PANEL_HEIGHT
from wc_jax.game import DOOM

HALF = 320  # The floor spans -HALF..HALF on both axes.
CEILING = PANEL_HEIGHT
# The texture of each pillar, by its centre.
PILLARS = {(-144, 144): "COMPBLUE", (144, 144): "WOOD1", (144, -144): "SHAWN2", (-144, -144): "COMPSPAN"}
PILLAR_HALF = 32  # Half the side of a pillar, in u.

PANELS = ("north", "east", "south")  # The sections of wall that are painted anew for each match.

_PILLAR_PLACES = np.arange(-208, 209, 16)  # Where a generated pillar's centre may be, on either axis.
_PILLAR_SPACING = 144  # The least distance between two such centres, which leaves room to pass.
_START_THINGS = 1, 2, 3, 4, 4001, 4002, 4003, 4004  # The engine's numbers for the players' starts.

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
_BOUNDARY = _ring([
    ((-HALF, HALF), "STARTAN2"), ((-48, HALF), "north"), ((48, HALF), "STONE2"),
    ((HALF, HALF), "GRAY5"), ((HALF, 48), "east"), ((HALF, -48), "BROWN1"),
    ((HALF, -HALF), "COMPBLUE"), ((48, -HALF), "south"), ((-48, -HALF), "GRAY1"),
    ((-HALF, -HALF), "WOOD1"), ((-HALF, -48), "LITEBLU4"), ((-HALF, 48), "SHAWN2"),
])  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Layout:
    """A floor plan: the outer walls, and the texture of each pillar by its centre."""

    boundary: list[Wall]
    pillars: dict[Point, str]

    @property
    def walls(self) -> list[Wall]:
        """All walls, with those of the pillars."""
        return self.boundary + [wall for centre, texture in self.pillars.items() for wall in _pillar(centre, texture)]


USUAL = Layout(_BOUNDARY, PILLARS)
WALLS = USUAL.walls

_FIXED_TEXTURES = sorted({wall.surface for wall in WALLS} - set(PANELS))
_OTHER_TEXTURES = dict(zip(_FIXED_TEXTURES, _FIXED_TEXTURES[3:] + _FIXED_TEXTURES[:3], strict=True))
"""A changed arena to fine-tune on, in which every wall has the texture of some other."""


def layout_name(index: int) -> str:
    """Returns the name of the map that has the layout of this index."""
    return DOOM.maps[0].name + (str(index + 1) if index else "")


def make_layout(index: int) -> Layout:
    """Returns the usual layout for index 0, and otherwise one with three to six pillars and its textures shuffled.

    It depends on the index alone, so that recordings with different seeds show the same maps. The panels do not move.
    """
    if not index:
        return USUAL
    rng = np.random.default_rng(index)
    textures = dict(zip(_FIXED_TEXTURES, rng.permutation(_FIXED_TEXTURES).tolist(), strict=True))
    boundary = [dataclasses.replace(wall, surface=textures.get(wall.surface, wall.surface)) for wall in _BOUNDARY]
    places = np.stack(np.meshgrid(_PILLAR_PLACES, _PILLAR_PLACES), -1).reshape(-1, 2)
    pillars = {}
    for texture in rng.permutation(_FIXED_TEXTURES)[: rng.integers(3, 7)].tolist():
        if len(places):
            x, y = rng.choice(places).tolist()
            pillars[x, y] = texture
            places = places[np.abs(places - (x, y)).max(axis=1) >= _PILLAR_SPACING]
    return Layout(boundary, pillars)


def in_sight(layout: Layout, start: np.ndarray, end: np.ndarray) -> bool:
    """Returns whether no pillar stands between two points of the floor."""
    line = np.linspace(start, end, 64)[:, None]
    return bool(np.abs(line - np.array(list(layout.pillars))).max(axis=-1).min() > PILLAR_HALF)


def free_point(rng: np.random.Generator, layout: Layout = USUAL) -> np.ndarray:
    """Returns the x and y of a random point on the floor that is clear of walls and pillars."""
    while True:
        point = rng.uniform(48 - HALF, HALF - 48, 2)
        if np.abs(point - np.array(list(layout.pillars))).max(axis=1).min() > PILLAR_HALF + 24:
            return point


def lonely_point(rng: np.random.Generator, layout: Layout, others: Sequence[np.ndarray], gap: float) -> np.ndarray:
    """Returns a free point that is more than `gap` from each of the points `others`, on one axis at least."""
    while True:
        point = free_point(rng, layout)
        if all(np.abs(point - other).max() > gap for other in others):
            return point


def sample_starts(rng: np.random.Generator, layout: Layout, players: int) -> np.ndarray:
    """Returns random starts [P, 3] as x, y and yaw, at which no two players touch."""
    points: list[np.ndarray] = []
    while len(points) < players:
        points.append(lonely_point(rng, layout, points, 64))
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


def _text_map(walls: list[Wall], starts: np.ndarray, textures: dict[str, str]) -> bytes:
    """Returns the arena and the players' starts in UDMF, Doom's text format, with some `textures` replaced."""
    lines = [
        'namespace = "zdoom";',
        f"sector {{ heightfloor = 0; heightceiling = {CEILING}; lightlevel = 224;",
        'texturefloor = "FLAT19"; textureceiling = "CEIL3_5"; }',
    ]
    vertices = [wall.start for wall in walls]
    for index, wall in enumerate(walls):
        texture = textures.get(wall.surface, wall.surface).upper()
        lines += [
            f"vertex {{ x = {wall.start[0]}.0; y = {wall.start[1]}.0; }}",
            f'sidedef {{ sector = 0; texturemiddle = "{texture}"; }}',
            f"linedef {{ v1 = {index}; v2 = {vertices.index(wall.end)}; sidefront = {index}; blocking = true; }}",
        ]
    for player, (x, y, yaw) in zip(_START_THINGS, starts, strict=False):
        lines.append(f"thing {{ x = {x:.1f}; y = {y:.1f}; angle = {yaw:.0f}; type = {player}; coop = true; }}")
    return "\n".join(lines).encode()


def lumps(layout: Layout, starts: np.ndarray, paints: dict[str, str], *, retextured: bool) -> dict[str, bytes]:
    """Returns the lumps of the map and of its panels' textures."""
    textures = {panel.upper(): _paint_texture(PAINTS[paint]) for panel, paint in paints.items()}
    text_map = _text_map(layout.walls, starts, _OTHER_TEXTURES if retextured else {})
    return {"MAP01": b"", "TEXTMAP": text_map, "ENDMAP": b"", "TX_START": b"", **textures, "TX_END": b""}


def mesh(layout: Layout = USUAL) -> trimesh.Trimesh:
    """Returns the mesh of the walls, the floor and the ceiling, in the game's units."""
    quads = [[(*w.start, 0), (*w.end, 0), (*w.end, CEILING), (*w.start, CEILING)] for w in layout.walls]
    square = (-HALF, -HALF), (HALF, -HALF), (HALF, HALF), (-HALF, HALF)
    quads += [[(*corner, 0) for corner in square], [(*corner, CEILING) for corner in square[::-1]]]
    triangles = np.array(quads, float)[:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3, 3)
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))
