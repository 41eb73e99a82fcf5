"""Choosing a memory block for training: the teammate's block that best shows what a player is about to see anew.

This search has the recording and the map's mesh. It is unrelated to a client's retrieval.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from data_pipeline.appearance import PosedImage, token_matches
from wc_jax.arrays import Array
from wc_jax.data.clips import AFTER_FRAME_0, AFTER_RECENT, MemoryChoices
from wc_jax.data.raycast import Mesh, behind_player, in_frustum, view_rays
from wc_jax.game import BLOCK, VIDEO_PER_LATENT, Game
from wc_jax.world.frames import take
from wc_jax.world.players import PlayerState

_MIN_SHARE = 20 / 1008  # Of a block's tokens that the memory must add.
_SLACK = 4.0  # u by which a line of sight may fall short.
_MAX_DISTANCE = 420.0
_MIN_INCIDENCE = 0.1
_MIN_RESOLUTION = 0.25


class ClipView(NamedTuple):
    """What the search knows of a clip."""

    slot: int
    team: int
    times: np.ndarray  # [F], in source frames
    cameras: np.ndarray  # [T, 4, 4], for each video frame
    tan_half_fov: np.ndarray  # [F, 2]
    states: PlayerState  # [F, P]
    clear: np.ndarray  # [F]: neither flashed nor in an unknown zoom
    pictures: list[np.ndarray] | None = None  # Of each latent frame, if they must confirm what the mesh says.

    def images(self, start: int) -> list[PosedImage]:
        """Of the block at `start`."""
        frames = range(start, start + BLOCK) if self.pictures else ()
        return [PosedImage(self.cameras[VIDEO_PER_LATENT * f], self.tan_half_fov[f], self.pictures[f]) for f in frames]  # type: ignore[index]


class LatentFrames(NamedTuple):
    """Latent frames, each as its last picture."""

    slot: np.ndarray
    cameras: np.ndarray
    tan_half_fov: np.ndarray
    states: PlayerState

    @property
    def eyes(self) -> np.ndarray:
        return self.cameras[:, :3, 3]

    def take(self, index: np.ndarray | slice) -> "LatentFrames":
        return take(self, index)


class Hits(NamedTuple):
    """Points of the map that the target frames show."""

    points: np.ndarray
    normals: np.ndarray
    frame: np.ndarray


class Candidates(NamedTuple):
    places: np.ndarray  # [n, 2]: the view, and the block's first frame in it
    ends: np.ndarray  # [n], in source frames
    shots: LatentFrames  # [4n]


def _latent_frames(view: ClipView) -> LatentFrames:
    return LatentFrames(
        np.full(len(view.times), view.slot), view.cameras[::VIDEO_PER_LATENT], view.tan_half_fov, view.states
    )


def _blocked(game: Game, shots: LatentFrames, points: np.ndarray) -> np.ndarray:
    return behind_player(game, shots.eyes, points, shots.states, shots.slot)


def _line_of_sight(mesh: Mesh, eyes: np.ndarray, points: np.ndarray) -> np.ndarray:
    distance = np.linalg.norm(points - eyes, axis=-1)
    return (distance > _SLACK) & (mesh.cast(eyes, points - eyes)[0] * distance >= distance - _SLACK)


def _detail(shots: LatentFrames, points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distance and the incidence at which each shot sees its point, and its pixels on a facing unit of area."""
    line = points - shots.eyes
    distance = np.linalg.norm(line, axis=-1)
    return (
        distance,
        np.abs((line * normals).sum(-1)) / distance,
        1 / (np.square(distance) * shots.tan_half_fov.prod(-1)),
    )


def shows(game: Game, sources: LatentFrames, targets: LatentFrames, hits: Hits) -> np.ndarray:
    """[sources, hits]: whether a source would show a point sharply enough, if no wall is in the way."""
    found = in_frustum(sources.cameras, sources.tan_half_fov, hits.points)
    source, hit = np.nonzero(found)
    pairs = sources.take(source)
    points = hits.points[hit]
    _, target_incidence, target_pixels = _detail(targets.take(hits.frame), hits.points, hits.normals)
    distance, incidence, pixels = _detail(pairs, points, hits.normals[hit])
    resolution = pixels * incidence / (target_pixels * np.maximum(target_incidence, 0.05))[hit]
    good = (distance <= _MAX_DISTANCE) & (incidence >= _MIN_INCIDENCE) & (resolution >= _MIN_RESOLUTION)
    good[good] = ~_blocked(game, pairs.take(good), points[good])
    found[source, hit] = good
    return found


def _unobstructed(mesh: Mesh, eyes: np.ndarray, points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`chosen` [eyes, points], less the pairs with a wall between them."""
    eye, point = np.nonzero(chosen)
    chosen[eye, point] = _line_of_sight(mesh, eyes[eye], points[point])
    return chosen


def _seen(mesh: Mesh, view: ClipView, video_frames: np.ndarray, points: np.ndarray) -> Array:
    cameras = view.cameras[video_frames]
    tan_half_fov = view.tan_half_fov[-(-video_frames // VIDEO_PER_LATENT)]
    return _unobstructed(mesh, cameras[:, :3, 3], points, in_frustum(cameras, tan_half_fov, points)).any(0)


def _candidates(views: Sequence[ClipView], own: ClipView) -> Candidates | None:
    """Each usable block of a teammate, once."""
    found: dict[tuple[int, int], tuple[int, int]] = {}
    for index, view in enumerate(views):
        if view.team == own.team and view.slot != own.slot:
            usable = view.clear & view.states.alive[:, view.slot]
            step = view.times[1] - view.times[0]
            for start in range(1, len(usable), BLOCK):
                if usable[start : start + BLOCK].all():
                    found.setdefault((view.slot, view.times[start] // step), (index, start))
    if not found:
        return None
    blocks = [(views[index], slice(start, start + BLOCK)) for index, start in found.values()]
    shots = jax.tree.map(lambda *x: np.concatenate(x), *(_latent_frames(view).take(frames) for view, frames in blocks))
    return Candidates(np.array(list(found.values())), np.array([view.times[at][-1] for view, at in blocks]), shots)


def _new_hits(
    game: Game, mesh: Mesh, view: ClipView, targets: LatentFrames, grid: tuple[int, int]
) -> tuple[np.ndarray, Hits]:
    """The tokens of `targets` that show a part of the map which frame 0 does not, as flat indices, and their hits."""
    eyes, rays = view_rays(targets.cameras, targets.tan_half_fov, grid)
    distance, faces = mesh.cast(eyes, rays)
    hit = np.isfinite(distance)
    frame = np.nonzero(hit)[0]
    points = targets.eyes[frame] + distance[hit, None] * rays[hit]
    new = ~_blocked(game, targets.take(frame), points) & ~_seen(mesh, view, np.zeros(1, int), points)
    return np.flatnonzero(hit)[new], Hits(points[new], mesh.normals(faces[hit][new]), frame[new])


def _measurable(images: list[PosedImage], points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """`chosen` [4, points], less what a block's pictures do not confirm. Without pictures, that is nothing."""
    chosen = chosen.copy()
    for image, row in zip(images, chosen, strict=False):
        row[row] = image.measurable(points[row]) if row.any() else False
    return chosen


def _looks_the_same(
    targets: list[PosedImage], sources: list[PosedImage], hits: Hits, covered: np.ndarray, grid: tuple[int, int]
) -> bool:
    """Whether any pair in `covered` [4, hits] passes the appearance check."""
    return not (targets and sources) or any(
        token_matches(targets[hits.frame[hit]], sources[frame], hits.points[hit], hits.normals[hit], grid)
        for frame, hit in np.argwhere(covered)
    )


def _choose_for(
    game: Game,
    mesh: Mesh,
    views: Sequence[ClipView],
    view: ClipView,
    start: int,
    *,
    candidates: Candidates,
    recent: int,
    grid: tuple[int, int],
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For the target at `start` and each kind of context that has one: the best block's place, and its tokens."""
    earlier = np.flatnonzero(candidates.ends <= view.times[start + BLOCK - 1])
    if not len(earlier) or not view.clear[[0, *range(max(start - recent, 0), start + BLOCK)]].all():
        return
    targets = _latent_frames(view).take(slice(start, start + BLOCK))
    images = view.images(start)
    tokens, hits = _new_hits(game, mesh, view, targets, grid)
    wanted = _measurable(images, hits.points, hits.frame == np.arange(BLOCK)[:, None]).any(0)
    sources = candidates.shots.take((BLOCK * earlier[:, None] + np.arange(BLOCK)).ravel())
    places = candidates.places[earlier]
    in_sight = _unobstructed(mesh, sources.eyes, hits.points, shows(game, sources, targets, hits) & wanted)
    in_sight = in_sight.reshape(len(earlier), BLOCK, len(tokens))
    source_photos = [views[index].images(first) for index, first in places]
    covered = np.stack(
        [_measurable(some, hits.points, rows) for some, rows in zip(source_photos, in_sight, strict=True)]
    )

    last = VIDEO_PER_LATENT * (start - 1)
    lately = _seen(mesh, view, np.arange(max(last - VIDEO_PER_LATENT * recent, 0), last) + 1, hits.points)
    for kind, new in (AFTER_FRAME_0, wanted), (AFTER_RECENT, ~lately):
        confirmed, seen = ((pairs.any(1) & new).sum(1) for pairs in (covered, in_sight))
        best = np.lexsort((-seen, -confirmed))[0]
        enough = confirmed[best] >= _MIN_SHARE * BLOCK * grid[0] * grid[1] - 1e-6
        if enough and _looks_the_same(images, source_photos[best], hits, covered[best] & new, grid):
            yield kind, places[best], tokens[covered[best].any(0) & new]


def choose(
    game: Game, mesh: Mesh | None, views: Sequence[ClipView], recent: int, grid: tuple[int, int]
) -> list[MemoryChoices]:
    """The choices of each of a round's clips, which are in the order of their records. They need a mesh."""
    candidates = {slot: _candidates(views, view) for slot, view in {view.slot: view for view in views}.items()}
    chosen = []
    for index, view in enumerate(views):
        shape = 2, len(view.times) // BLOCK
        choices = MemoryChoices(
            np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros((*shape, BLOCK, *grid), bool)
        )
        chosen.append(choices)
        if mesh is None or (found := candidates[view.slot]) is None:
            continue
        for start in range(1 + BLOCK, len(view.times), BLOCK):
            for kind, (source, first), tokens in _choose_for(
                game, mesh, views, view, start, candidates=found, recent=recent, grid=grid
            ):
                where = kind, start // BLOCK
                choices.source[where] = source - index
                choices.start[where] = first
                choices.mask[where].flat[tokens] = True
    return chosen
