"""The index of a training set, which describes its clips without reading them, and the clips' sampling weights."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wc_jax.data.clips import Clip
from wc_jax.models.spec import Extent

PLACE_UNIT = 16  # The spacing of the lattice of `Index.places`, in u.
_FILE = "index.npz"
_EMPTY_SHARE = 0.15  # The least share of draws for clips that show no other player, if there are any.


class Index(NamedTuple):
    """A summary of each clip, in the order of the records, and the places that the clips cover."""

    map_id: np.ndarray  # [clips]
    pairs: np.ndarray  # [clips]: `Clip.pairs`
    has_memory: np.ndarray  # [clips, 2, blocks]: whether `Clip.choices` holds a memory block
    moment: np.ndarray  # [clips]: a hash that is equal for clips that show the same seconds of a round
    places: np.ndarray  # [n, 4]: the map and the x, y, z lattice index of each place where a player has stood

    @classmethod
    def of(cls, clip: Clip) -> "Index":
        """Returns the index of a single clip."""
        assert clip.choices is not None
        feet = clip.frames.players.states.position[:, clip.info.slot] // PLACE_UNIT
        places = np.insert(feet, 0, clip.info.map_id, 1).astype(np.int32)
        moment = np.frombuffer(hashlib.sha256(clip.frames.players.states.columns().tobytes()).digest(), np.int64, 1)
        has_memory = np.any(clip.choices.mask, (2, 3, 4))
        return cls(np.array([clip.info.map_id]), np.array([clip.pairs]), np.array([has_memory]), moment, places)

    @classmethod
    def join(cls, parts: Sequence["Index"]) -> "Index":
        """Concatenates indices, and drops repeated places."""
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        return joined._replace(places=np.unique(joined.places, axis=0))

    def extents(self, maps: int) -> tuple[Extent, ...]:
        """Returns the box around each map's places. A map that no clip shows gets that of all maps."""
        boxes = []
        for map_id in range(maps):
            own = self.places[self.places[:, 0] == map_id]
            cells = (own if len(own) else self.places)[:, 1:]
            low, high = (tuple((PLACE_UNIT * (x + 0.5)).tolist()) for x in (cells.min(0), cells.max(0)))
            boxes.append((low, high))
        return tuple(boxes)

    @classmethod
    def load(cls, folder: Path) -> "Index":
        """Reads the index in a part's folder."""
        with np.load(folder / _FILE) as file:
            return cls(**file)

    def save(self, folder: Path) -> None:
        """Writes the index into a part's folder."""
        np.savez_compressed(folder / _FILE, **self._asdict())


def sampling_weights(map_factor: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns the paper's sampling weight of each clip, which favours clips with other players in view.

    `map_factor` [clips] is the factor of each clip's map, and `pairs` [clips] is `Clip.pairs`.
    """
    weights = map_factor * np.sqrt(1.0 + pairs)
    empty = pairs == 0
    if 0 < weights[empty].sum() < _EMPTY_SHARE * weights.sum():
        weights[empty] *= _EMPTY_SHARE / (1 - _EMPTY_SHARE) * weights[~empty].sum() / weights[empty].sum()
    return weights


def balanced_weights(index: Index) -> np.ndarray:
    """Returns `sampling_weights` with the map factors that give every map the same share of the draws."""
    factors = np.ones(index.map_id.max() + 1)
    for _ in range(20):
        weights = sampling_weights(factors[index.map_id], index.pairs)
        factors /= np.maximum(np.bincount(index.map_id, weights) / weights.mean(), 1) / len(weights)
    return weights
