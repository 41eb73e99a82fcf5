"""Finds each map's floor from the paths of a training set's players."""

import numpy as np
from scipy import ndimage

from wc_jax.data.dataset import Split
from wc_jax.game import Game
from wc_jax.world.floor import Floor

_CLIPS = 1024  # The most that are read. Each has the paths of all its players.
_FINEST = 1 / 16  # The side of a cell, in body widths,
_MOST_CELLS = 1024  # unless a table would then have more cells along a side than this.
_MARGIN = 2.0  # Body widths of a table beyond its paths.
_COVERED = 0.99  # The share of the later clips' places that the floor of the earlier clips must hold.


def _places(game: Game, split: Split) -> list[list[np.ndarray]]:
    """Returns, for each map and each of some clips, the places [n, 2] at which its living players stand."""
    distinct = np.sort(np.unique(split.index.moment, return_index=True)[1])
    found: list[list[np.ndarray]] = [[] for _ in game.maps]
    for number in distinct[:: -(-len(distinct) // _CLIPS)]:
        clip = split.clips[int(number)]
        states = clip.frames.players.states
        found[clip.info.map_id].append(states.position[states.alive][:, :2])
    return found


def _covered(game: Game, places: np.ndarray, corner: np.ndarray, cell: float, side: int) -> np.ndarray:
    """Returns in which cells the `places` [n, 2] lie, with the gaps between them closed.

    Every obstacle keeps a body's centre out of a square as wide as a body. So a narrower gap is no obstacle.
    """
    visited = np.zeros((side, side), bool)
    visited[*((places - corner) // cell).astype(int).T] = True
    width = 2 * int((game.body_width / cell - 1) / 2) + 1
    return ndimage.minimum_filter(ndimage.maximum_filter(visited, width), width)


def fit_floors(game: Game, split: Split) -> Floor | None:
    """Returns the floor of every map, or None if the players have not covered them.

    With too few paths, places where nobody happened to walk would become invisible walls.
    """
    paths = _places(game, split)
    if min(map(len, paths)) < 2:
        return None
    everyone = [np.concatenate(clips) for clips in paths]
    margin = _MARGIN * game.body_width
    span = max(np.ptp(places, axis=0).max() for places in everyone) + 2 * margin
    cell = max(_FINEST * game.body_width, span / _MOST_CELLS)
    side = int(span / cell) + 2
    floors = []
    for clips, places in zip(paths, everyone, strict=True):
        corner = ((places.min(0) - margin) // cell - 0.5) * cell  # Walls tend to be at round numbers.
        earlier, later = (np.concatenate(half) for half in (clips[: len(clips) // 2], clips[len(clips) // 2 :]))
        near = ndimage.binary_dilation(_covered(game, earlier, corner, cell, side), iterations=2)
        if near[*((later - corner) // cell).astype(int).T].mean() < _COVERED:
            return None
        inside = _covered(game, places, corner, cell, side)
        # The edge runs through the centres of the outermost cells.
        cells = np.where(inside, ndimage.distance_transform_edt(inside) - 1, -ndimage.distance_transform_edt(~inside))
        floors.append((cell * cells, corner, cell))
    return Floor._make(np.array(part, np.float32) for part in zip(*floors, strict=True))
