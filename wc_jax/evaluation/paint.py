"""A test of scene state: whether a client draws the right paint on a wall panel that only a peer has seen."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from wc_jax.data import raycast
from wc_jax.game import Game
from wc_jax.system.files import read_json
from wc_jax.world import geometry
from wc_jax.world.players import PlayerState

PAINTS = {"blue": (83, 83, 255), "yellow": (215, 187, 67), "white": (219, 219, 219)}
"""The colours of the Doom arena's panels. Red and green belong to the players' suits, so no wall has them."""

COLOURS = "blue", "yellow"
"""The paints that are not right by default. A model that is unsure draws the paints' mean, which is nearly white."""

PANEL_HEIGHT = 128
_SIGHT_FRAMES = 16
_GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 7)] * 2), -1).reshape(-1, 2)
_INNER = (np.abs(_GRID - 0.5) < 0.2).all(-1)  # Well inside the panel, where a blurred frame still has its colour.
_MIN_WIDTH = 5  # Pixels.


@dataclasses.dataclass(frozen=True)
class Panel:
    """A painted part of a wall, between two points of the floor plan."""

    start: tuple[float, float]
    end: tuple[float, float]
    surface: str
    paint: Literal["blue", "yellow", "white"]


class Sight(NamedTuple):
    """The paint that a panel has, and the one that a client drew when it first saw it."""

    true: str
    drawn: str


def read_panels(folder: Path) -> list[Panel]:
    """Returns the panels of the round in `folder`. Only Doom's rounds have any."""
    return read_json(folder / "paint.json", list[Panel]) if (folder / "paint.json").exists() else []


def _look(
    game: Game, mesh: raycast.Mesh, panel: Panel, states: PlayerState, slot: int, video: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns what the view of `slot` shows of a panel in each frame.

    That is whether any of it is in view [T], whether its middle is in plain view [T], and that middle's summed colour
    [T, 3].
    """
    start = np.array(panel.start)
    end = np.array(panel.end)
    points = np.column_stack([start + _GRID[:, :1] * (end - start), _GRID[:, 1] * PANEL_HEIGHT])
    cameras = np.asarray(states[:, slot].camera(game))
    eyes = cameras[:, :3, 3]
    projected = geometry.project(cameras[:, None], points, game.tan_half_fov)
    in_view = projected.in_view & (mesh.cast(eyes[:, None], points - eyes[:, None])[0] > 0.99)
    slots = np.full(len(eyes), slot)
    hidden = np.stack([raycast.behind_player(game, eyes, point, states, slots) for point in points[_INNER]], -1)
    usable = in_view[:, _INNER] & ~hidden

    size = np.array(video.shape[2:0:-1])
    pixels = np.stack(projected.pixel(video.shape[1:3]), -1)
    wide = np.ptp(pixels[..., 0], axis=1) >= _MIN_WIDTH
    column, row = np.moveaxis(pixels[:, _INNER].clip(0, size - 1).astype(int), -1, 0)
    colours = (video[np.arange(len(video))[:, None], row, column] * usable[..., None]).sum(1)
    return np.any(in_view, 1), wide & (usable.mean(1) > 0.5), colours


def _name(colour: np.ndarray) -> str:
    """Returns the paint that is nearest to `colour`. It goes by hue alone, because Doom darkens with distance."""
    return max(PAINTS, key=lambda name: colour @ PAINTS[name] / np.linalg.norm(PAINTS[name]))


def first_sights(
    game: Game, mesh: raycast.Mesh, panels: list[Panel], states: PlayerState, videos: Mapping[int, np.ndarray]
) -> list[Sight]:
    """Returns the first sights of a panel in `videos`, which are given by slot.

    A sight counts if a peer's recorded first frame shows the panel, and none of it was in the client's own view until
    after the first 16 frames. Its paint is the mean of the first 16 frames that show it plainly.
    """
    sights = []
    for panel in panels:
        looks = [_look(game, mesh, panel, states, slot, video) for slot, video in videos.items()]
        if any(plain[0] for _, plain, _ in looks):
            sights += [
                Sight(panel.paint, _name(colours[plain][:_SIGHT_FRAMES].sum(0)))
                for glimpsed, plain, colours in looks
                if plain.any() and glimpsed.argmax() > _SIGHT_FRAMES
            ]
    return sights


def right_terms(sights: Sequence[Sight], paints: Collection[str] = PAINTS) -> tuple[int, int]:
    """Returns how many of the sights of a panel with one of these `paints` show it, and how many there are."""
    chosen = [sight for sight in sights if sight.true in paints]
    return sum(sight.drawn == sight.true for sight in chosen), len(chosen)
