"""Tests of scene state: whether clients agree on a panel's paint, and draw the one that only a peer has seen."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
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

MIXED = "mixed"
"""Stands for a colour that is none of the paints."""

PANEL_HEIGHT = 128
_OFF_HUE = 8  # The degrees between two colours beyond which they are not the same paint.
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


class Sights(NamedTuple):
    """What the views of one video show of the panels."""

    first: Sequence[Sight] = ()
    joint: Sequence[tuple[str, str]] = ()  # The paints that two clients drew on one panel at the same time.
    unseen: Sequence[str] = ()  # The paint, or `MIXED`, that each panel got which was in nobody's first frame.
    settled: Sequence[bool] = ()  # For each look at a panel after all clients have agreed on it, whether that holds.


class _Look(NamedTuple):
    """What one view shows of a panel in each of T frames."""

    glimpsed: np.ndarray  # Whether any of it is in view.
    plain: np.ndarray  # Whether its middle is in plain view.
    colours: np.ndarray  # [T, 3]: that middle's summed colour, where it is.


def read_panels(folder: Path) -> list[Panel]:
    """Returns the panels of the round in `folder`. Only Doom's rounds have any."""
    return read_json(folder / "paint.json", list[Panel]) if (folder / "paint.json").exists() else []


def _look(game: Game, mesh: raycast.Mesh, panel: Panel, states: PlayerState, slot: int, video: np.ndarray) -> _Look:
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
    plain = wide & (usable.mean(1) > 0.5)
    return _Look(np.any(in_view, 1), plain, colours * plain[:, None])


def _degrees_off(colour: np.ndarray, paint: str) -> float:
    """Returns the angle between `colour` and a paint. Brightness is left out, because Doom darkens with distance."""
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(colour, PAINTS[paint])), colour @ PAINTS[paint]))


def _name(colour: np.ndarray) -> str:
    """Returns the paint that is nearest to `colour`."""
    return min(PAINTS, key=lambda paint: _degrees_off(colour, paint))


def _first_sights(panel: Panel, looks: list[_Look]) -> list[Sight]:
    """Returns the first sights of a panel that a peer's recorded first frame shows.

    One counts if none of the panel was in the client's own view until after the first 16 frames. Its paint is the mean
    of the first 16 frames that show it plainly.
    """
    if not any(look.plain[0] for look in looks):
        return []
    return [
        Sight(panel.paint, _name(colours[plain][:_SIGHT_FRAMES].sum(0)))
        for glimpsed, plain, colours in looks
        if plain.any() and glimpsed.argmax() > _SIGHT_FRAMES
    ]


def _unseen_sights(looks: list[_Look]) -> list[str]:
    """Returns what the first client to see a panel plainly made of it, unless some first frame shows any of it."""
    seeing = [look for look in looks if look.plain.any()]
    if not seeing or any(look.glimpsed[0] for look in looks):
        return []
    _, plain, colours = min(seeing, key=lambda look: look.plain.argmax())
    colour = colours[plain][:_SIGHT_FRAMES].sum(0)
    return [_name(colour) if _degrees_off(colour, _name(colour)) < _OFF_HUE else MIXED]


def _by_span(looks: list[_Look]) -> Iterator[dict[int, str]]:
    """Yields, for each 16 frames after frame 0, the paint of each view that shows the panel plainly in them."""
    for start in range(1, len(looks[0].plain), _SIGHT_FRAMES):
        span = slice(start, start + _SIGHT_FRAMES)
        yield {view: _name(look.colours[span].sum(0)) for view, look in enumerate(looks) if look.plain[span].any()}


def _settled_sights(looks: list[_Look]) -> list[bool]:
    """Waits until all clients have last drawn one paint, and returns whether each later sight has that paint."""
    latest: dict[int, str] = {}
    spans = _by_span(looks)
    for paints in spans:
        latest |= paints
        if len(latest) == len(looks) and len(agreed := set(latest.values())) == 1:
            return [paint in agreed for later in spans for paint in later.values()]
    return []


def sights(
    game: Game, mesh: raycast.Mesh, panels: list[Panel], states: PlayerState, videos: Mapping[int, np.ndarray]
) -> Sights:
    """Returns the sights of the `panels` in `videos`, which are given by slot."""
    first: list[Sight] = []
    joint: list[tuple[str, str]] = []
    unseen: list[str] = []
    settled: list[bool] = []
    for panel in panels:
        looks = [_look(game, mesh, panel, states, slot, video) for slot, video in videos.items()]
        first += _first_sights(panel, looks)
        joint += (pair for paints in _by_span(looks) for pair in itertools.combinations(paints.values(), 2))
        unseen += _unseen_sights(looks)
        settled += _settled_sights(looks)
    return Sights(first, joint, unseen, settled)


def right_terms(seen: Sights, paints: Collection[str] = PAINTS) -> tuple[int, int]:
    """Returns how many of the first sights of a panel with one of these `paints` show it, and how many there are."""
    chosen = [sight for sight in seen.first if sight.true in paints]
    return sum(sight.drawn == sight.true for sight in chosen), len(chosen)


def agreement_terms(seen: Sights, paint: str) -> tuple[int, int]:
    """Returns the number of joint sights in which both clients drew `paint`, and that in which either did."""
    return seen.joint.count((paint, paint)), sum(paint in pair for pair in seen.joint)


def terms(seen: Sights) -> dict[str, tuple[int, int]]:
    """Returns the numerator and the denominator of every measure of paint."""
    return {
        "right_paint": right_terms(seen),
        "right_colour": right_terms(seen, COLOURS),
        "paint_disagreement": (sum(ours != theirs for ours, theirs in seen.joint), len(seen.joint)),
        "paint_changes": (seen.settled.count(False), len(seen.settled)),
        **{f"agree_on_{name}": agreement_terms(seen, name) for name in PAINTS},
        **{f"unseen_{name}": (seen.unseen.count(name), len(seen.unseen)) for name in (*PAINTS, MIXED)},
    }
