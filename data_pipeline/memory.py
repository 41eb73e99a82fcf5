"""Choosing a memory block for training: the teammate's block that best shows what a player is about to see anew.

This search has the recording and the map's mesh. It is unrelated to a client's retrieval.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.struct
import numpy as np

from data_pipeline.appearance import Photo, token_matches
from data_pipeline.raycast import Mesh, in_frustum, view_rays
from wc_jax.arrays import Array
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.spec import ModelConfig

_MIN_SHARE = 20 / 1008  # Of a block's tokens that the memory must add.
_SLACK = 4.0  # u by which a line of sight may fall short.
_BODY_RADIUS = 42 / 72  # In body heights, around the body's centre.
_MAX_DISTANCE, _MIN_INCIDENCE, _MIN_RESOLUTION = 420.0, 0.1, 0.25

AFTER_FRAME_0, AFTER_RECENT = 0, 1
"""What counts as seen already: only frame 0, as in stage 2s, or the recent frames too, as in stage 3."""


@dataclasses.dataclass(frozen=True)
class Search:
    """The settings of the model that the choices are made for."""

    recent: int
    patch: int

    @classmethod
    def of(cls, model: ModelConfig) -> "Search":
        return cls(model.sampling.recent, model.generator.patch)


class Choices(flax.struct.PyTreeNode):
    """For both kinds of context and each block of a clip as the target: [2, blocks]. An empty mask means none."""

    source: Array  # The clip that holds the memory block, counted in records from this one.
    start: Array  # The block's first frame there.
    mask: Array  # [2, blocks, 4, h, w]: the target's tokens that only the memory shows


class View(NamedTuple):
    """What the search knows of a clip."""

    slot: int
    team: int
    times: np.ndarray  # [F], in source frames
    cameras: np.ndarray  # [T, 4, 4], for each video frame
    tans: np.ndarray  # [F, 2]
    states: np.ndarray  # [F, P, 6]
    clear: np.ndarray  # [F]: neither flashed nor in an unknown zoom
    pictures: list[np.ndarray] | None = None  # Of each latent frame, if they must confirm what the mesh says.

    def photos(self, start: int) -> list[Photo]:
        """Of the block at `start`."""
        frames = range(start, start + BLOCK) if self.pictures else ()
        return [Photo(self.cameras[VIDEO_PER_LATENT * f], self.tans[f], self.pictures[f]) for f in frames]  # type: ignore[index]


class Shots(NamedTuple):
    """Latent frames, each as its last picture."""

    slot: np.ndarray
    cameras: np.ndarray
    tans: np.ndarray
    states: np.ndarray

    @property
    def eyes(self) -> np.ndarray:
        return self.cameras[:, :3, 3]

    def take(self, index: np.ndarray | slice) -> "Shots":
        return Shots(*(column[index] for column in self))


class Hits(NamedTuple):
    """Points of the map that the target frames show."""

    points: np.ndarray
    normals: np.ndarray
    frame: np.ndarray


class Candidates(NamedTuple):
    places: np.ndarray  # [n, 2]: the view, and the block's first frame in it
    ends: np.ndarray  # [n], in source frames
    shots: Shots  # [4n]


def _shots(view: View) -> Shots:
    return Shots(np.full(len(view.times), view.slot), view.cameras[::VIDEO_PER_LATENT], view.tans, view.states)


def blocked(game: Game, shots: Shots, points: np.ndarray) -> np.ndarray:
    """Whether another living player stands between each shot's eye and its row of `points` [n, 3]."""
    line = (points - shots.eyes)[:, None]
    centres = shots.states[..., :3] + (0, 0, game.body_height / 2) - shots.eyes[:, None]
    along = ((centres * line).sum(-1) / np.square(line).sum(-1)).clip(0, 1)
    near = np.linalg.norm(centres - along[..., None] * line, axis=-1) < _BODY_RADIUS * game.body_height
    others = (shots.states[..., 5] > 0.5) & (np.arange(shots.states.shape[1]) != shots.slot[:, None])
    return (near & others & (along < 0.999)).any(-1)


def _line_of_sight(mesh: Mesh, eyes: np.ndarray, points: np.ndarray) -> np.ndarray:
    distance = np.linalg.norm(points - eyes, axis=-1)
    return (distance > _SLACK) & (mesh.cast(eyes, points - eyes)[0] * distance >= distance - _SLACK)


def _detail(shots: Shots, points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distance and the incidence at which each shot sees its point, and its pixels on a facing unit of area."""
    line = points - shots.eyes
    distance = np.linalg.norm(line, axis=-1)
    return distance, np.abs((line * normals).sum(-1)) / distance, 1 / (np.square(distance) * shots.tans.prod(-1))


def shows(game: Game, sources: Shots, targets: Shots, hits: Hits) -> np.ndarray:
    """[sources, hits]: whether a source would show a point sharply enough, if no wall is in the way."""
    found = in_frustum(sources.cameras, sources.tans, hits.points)
    source, hit = np.nonzero(found)
    pairs, points = sources.take(source), hits.points[hit]
    _, target_incidence, target_pixels = _detail(targets.take(hits.frame), hits.points, hits.normals)
    distance, incidence, pixels = _detail(pairs, points, hits.normals[hit])
    resolution = pixels * incidence / (target_pixels * np.maximum(target_incidence, 0.05))[hit]
    good = (distance <= _MAX_DISTANCE) & (incidence >= _MIN_INCIDENCE) & (resolution >= _MIN_RESOLUTION)
    good[good] = ~blocked(game, pairs.take(good), points[good])
    found[source, hit] = good
    return found


def _unobstructed(mesh: Mesh, eyes: np.ndarray, points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`chosen` [eyes, points], less the pairs with a wall between them."""
    eye, point = np.nonzero(chosen)
    chosen[eye, point] = _line_of_sight(mesh, eyes[eye], points[point])
    return chosen


def _seen(mesh: Mesh, view: View, video_frames: np.ndarray, points: np.ndarray) -> Array:
    cameras, tans = view.cameras[video_frames], view.tans[-(-video_frames // VIDEO_PER_LATENT)]
    return _unobstructed(mesh, cameras[:, :3, 3], points, in_frustum(cameras, tans, points)).any(0)


def _candidates(views: Sequence[View], own: View) -> Candidates | None:
    """Each usable block of a teammate, once."""
    found: dict[tuple[int, int], tuple[int, int]] = {}
    for index, view in enumerate(views):
        if view.team == own.team and view.slot != own.slot:
            usable, step = view.clear & (view.states[:, view.slot, 5] > 0.5), view.times[1] - view.times[0]
            for start in range(1, len(usable), BLOCK):
                if usable[start : start + BLOCK].all():
                    found.setdefault((view.slot, view.times[start] // step), (index, start))
    if not found:
        return None
    blocks = [(views[index], slice(start, start + BLOCK)) for index, start in found.values()]
    shots = Shots(*map(np.concatenate, zip(*(_shots(view).take(frames) for view, frames in blocks), strict=True)))
    return Candidates(np.array(list(found.values())), np.array([view.times[at][-1] for view, at in blocks]), shots)


def _new_hits(game: Game, mesh: Mesh, view: View, targets: Shots, grid: tuple[int, int]) -> tuple[np.ndarray, Hits]:
    """The tokens of `targets` that show a part of the map which frame 0 does not, as flat indices, and their hits."""
    eyes, rays = view_rays(targets.cameras, targets.tans, grid)
    distance, faces = mesh.cast(eyes, rays)
    hit = np.isfinite(distance)
    frame = np.nonzero(hit)[0]
    points = targets.eyes[frame] + distance[hit, None] * rays[hit]
    new = ~blocked(game, targets.take(frame), points) & ~_seen(mesh, view, np.zeros(1, int), points)
    return np.flatnonzero(hit)[new], Hits(points[new], mesh.normals(faces[hit][new]), frame[new])


def _measurable(photos: list[Photo], points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`chosen` [4, points], less what a block's pictures do not confirm. Without pictures, that is nothing."""
    chosen = chosen.copy()
    for photo, row in zip(photos, chosen, strict=False):
        row[row] = photo.measurable(points[row]) if row.any() else False
    return chosen


def _looks_the_same(
    targets: list[Photo], sources: list[Photo], hits: Hits, covered: np.ndarray, grid: tuple[int, int]
) -> bool:
    """Whether any pair in `covered` [4, hits] passes the appearance check."""
    return not (targets and sources) or any(
        token_matches(targets[hits.frame[hit]], sources[frame], hits.points[hit], hits.normals[hit], grid)
        for frame, hit in np.argwhere(covered)
    )


def _choose_for(
    game: Game,
    mesh: Mesh,
    views: Sequence[View],
    view: View,
    start: int,
    candidates: Candidates,
    recent: int,
    grid: tuple[int, int],
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For the target at `start` and each kind of context that has one: the best block's place, and its tokens."""
    earlier = np.flatnonzero(candidates.ends <= view.times[start + BLOCK - 1])
    if not len(earlier) or not view.clear[[0, *range(max(start - recent, 0), start + BLOCK)]].all():
        return
    targets, photos = _shots(view).take(slice(start, start + BLOCK)), view.photos(start)
    tokens, hits = _new_hits(game, mesh, view, targets, grid)
    wanted = _measurable(photos, hits.points, hits.frame == np.arange(BLOCK)[:, None]).any(0)
    sources = candidates.shots.take((BLOCK * earlier[:, None] + np.arange(BLOCK)).ravel())
    places = candidates.places[earlier]
    in_sight = _unobstructed(mesh, sources.eyes, hits.points, shows(game, sources, targets, hits) & wanted)
    in_sight = in_sight.reshape(len(earlier), BLOCK, len(tokens))
    source_photos = [views[index].photos(first) for index, first in places]
    covered = np.stack(
        [_measurable(some, hits.points, rows) for some, rows in zip(source_photos, in_sight, strict=True)]
    )

    last = VIDEO_PER_LATENT * (start - 1)
    lately = _seen(mesh, view, np.arange(max(last - VIDEO_PER_LATENT * recent, 0), last) + 1, hits.points)
    for kind, new in (AFTER_FRAME_0, wanted), (AFTER_RECENT, ~lately):
        confirmed, seen = ((pairs.any(1) & new).sum(1) for pairs in (covered, in_sight))
        best = np.lexsort((-seen, -confirmed))[0]
        enough = confirmed[best] >= _MIN_SHARE * BLOCK * grid[0] * grid[1] - 1e-6
        if enough and _looks_the_same(photos, source_photos[best], hits, covered[best] & new, grid):
            yield kind, places[best], tokens[covered[best].any(0) & new]


def choose(game: Game, mesh: Mesh | None, views: Sequence[View], recent: int, grid: tuple[int, int]) -> list[Choices]:
    """The choices of each of a round's clips, which are in the order of their records. They need a mesh."""
    candidates = {slot: _candidates(views, view) for slot, view in {view.slot: view for view in views}.items()}
    chosen = []
    for index, view in enumerate(views):
        shape = 2, len(view.times) // BLOCK
        choices = Choices(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros((*shape, BLOCK, *grid), bool))
        chosen.append(choices)
        if mesh is None or (found := candidates[view.slot]) is None:
            continue
        for start in range(1 + BLOCK, len(view.times), BLOCK):
            for kind, (source, first), tokens in _choose_for(game, mesh, views, view, start, found, recent, grid):
                where = kind, start // BLOCK
                choices.source[where], choices.start[where] = source - index, first
                choices.mask[where].flat[tokens] = True
    return chosen
