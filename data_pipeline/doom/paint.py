"""Scene state's own test: does a client draw the right paint on a panel that only a peer has seen?"""

import dataclasses
from pathlib import Path
from typing import Literal

import numpy as np

from data_pipeline import memory, raycast
from data_pipeline.doom import arena
from wc_jax.files import read_json
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.world.frames import state_cameras

_BLOCK_FRAMES = BLOCK * VIDEO_PER_LATENT
_GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 7)] * 2), -1).reshape(-1, 2)
_INNER = (np.abs(_GRID - 0.5) < 0.2).all(-1)  # Well inside the panel, where a blurred picture still has its colour.
_MIN_WIDTH = 5  # Pixels.


@dataclasses.dataclass(frozen=True)
class Panel:
    start: tuple[float, float]
    end: tuple[float, float]
    surface: str
    paint: Literal["blue", "yellow", "white"]


def read_panels(folder: Path) -> list[Panel]:
    """Those of the round in `folder`. Other games have none."""
    return read_json(folder / "paint.json", list[Panel]) if (folder / "paint.json").exists() else []


def _look(
    game: Game, mesh: raycast.Mesh, panel: Panel, states: np.ndarray, slot: int, video: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each frame [T]: whether any of the panel is in view, whether its middle is in plain view, and its colour."""
    start, end = np.array(panel.start), np.array(panel.end)
    points = np.column_stack([start + _GRID[:, :1] * (end - start), _GRID[:, 1] * arena.CEILING])
    cameras, tans = np.asarray(state_cameras(game, states[:, slot])), np.array(game.tans)
    eyes = cameras[:, None, :3, 3]
    in_view = raycast.in_frustum(cameras, tans, points) & (mesh.cast(eyes, points - eyes)[0] > 0.99)
    shots = memory.Shots(np.full(len(states), slot), cameras, cameras[:, 0, :2], states)
    hidden = np.stack([memory.blocked(game, shots, point) for point in points[_INNER]], -1)
    usable = in_view[:, _INNER] & ~hidden

    seen, size = (points - eyes) @ cameras[:, :3, :3], np.array(video.shape[2:0:-1])
    pixels = (seen[..., :2] / np.maximum(seen[..., 2:], 1) / tans + 1) / 2 * size
    wide = np.ptp(pixels[..., 0], axis=1) >= _MIN_WIDTH
    column, row = np.moveaxis(pixels[:, _INNER].clip(0, size - 1).astype(int), -1, 0)
    colours = (video[np.arange(len(video))[:, None], row, column] * usable[..., None]).sum(1)
    return in_view.any(1), wide & (usable.mean(1) > 0.5), colours


def _name(colour: np.ndarray) -> str:
    """By hue alone, because Doom darkens with distance."""
    return max(arena.PAINTS, key=lambda name: colour @ arena.PAINTS[name] / np.linalg.norm(arena.PAINTS[name]))


def first_sights(
    game: Game, mesh: raycast.Mesh, panels: list[Panel], states: np.ndarray, videos: np.ndarray
) -> tuple[int, int]:
    """How many first sights of a panel have the right paint, and how many there are, in `videos` [P, T, ...].

    A sight counts if a peer's recorded first picture shows the panel, and none of it was in the client's own view
    until after the first block. Its paint is the mean of the first 16 frames that show it plainly.
    """
    right = []
    for panel in panels:
        looks = [_look(game, mesh, panel, states, slot, video) for slot, video in enumerate(videos)]
        if any(plain[0] for _, plain, _ in looks):
            right += [
                _name(colours[plain][:_BLOCK_FRAMES].sum(0)) == panel.paint
                for glimpsed, plain, colours in looks
                if plain.any() and glimpsed.argmax() > _BLOCK_FRAMES
            ]
    return sum(right), len(right)
