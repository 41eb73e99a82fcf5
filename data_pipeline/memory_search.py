"""Choosing memory blocks for training: for each target block, the teammate's block that best shows what is new in it.

A point of the map is new if the target shows it and the context does not. This offline search uses the recording and
the map's mesh, and is separate from the retrieval that a client does while it generates.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from data_pipeline.appearance import PosedImage, token_matches
from wc_jax.arrays import Array
from wc_jax.data.clips import AFTER_FRAME_0, AFTER_RECENT, MemoryChoices
from wc_jax.data.raycast import Mesh, behind_player, in_frustum, view_rays
from wc_jax.game import Game
from wc_jax.game.clock import Clock
from wc_jax.world.frames import take
from wc_jax.world.players import PlayerState

_MIN_SHARE = 20 / 1008  # The fraction of the target's tokens that a memory block must newly show.
_SLACK = 4.0  # A wall that is at most this many u in front of a point does not hide it.
_MAX_DISTANCE = 420.0  # The farthest that a source frame may be from a point, in u.
_MIN_INCIDENCE = 0.1  # The least cosine between a line of sight and the surface's normal.
_CANDIDATE_FRAMES = 16  # The fewest video frames between two candidate blocks. Closer ones would be alike.
_MIN_RESOLUTION = 0.25  # The fewest pixels that a source frame must have on a surface, relative to the target.


class ClipView(NamedTuple):
    """The cameras, times and player states of one clip, which are all that the search needs of it."""

    slot: int
    team: int
    times: np.ndarray  # [F], in source frames
    cameras: np.ndarray  # [T, 4, 4], for each video frame
    tan_half_fov: np.ndarray  # [F, 2]
    states: PlayerState  # [F, P]
    clear: np.ndarray  # [F]: neither flashed nor in an unknown zoom
    clock: Clock
    pictures: list[np.ndarray] | None = None  # One for each latent frame, if the video must confirm the mesh.

    def images(self, start: int) -> list[PosedImage]:
        """Returns the posed images of the block at latent frame `start`, or none if the view has no images."""
        frames = range(start, start + self.clock.block) if self.pictures else ()
        cameras = self.cameras[:: self.clock.video_per_latent]
        return [PosedImage(cameras[f], self.tan_half_fov[f], self.pictures[f]) for f in frames]  # type: ignore[index]


class LatentFrames(NamedTuple):
    """The viewpoints of n latent frames, each of which is represented by its last video frame."""

    slot: np.ndarray  # [n]: the player whose view it is
    cameras: np.ndarray  # [n, 4, 4]
    tan_half_fov: np.ndarray  # [n, 2]
    states: PlayerState  # [n, P]

    @property
    def eyes(self) -> np.ndarray:
        """The positions of the cameras, [n, 3]."""
        return self.cameras[:, :3, 3]

    def take(self, index: np.ndarray | slice) -> "LatentFrames":
        """Returns the frames at `index`."""
        return take(self, index)


class Hits(NamedTuple):
    """The n points of the map that the tokens of the target frames show."""

    points: np.ndarray  # [n, 3]
    normals: np.ndarray  # [n, 3]
    frame: np.ndarray  # [n]: the frame of the target block that shows the point


class Candidates(NamedTuple):
    """The n blocks of teammates from which a player's memory blocks are chosen."""

    places: np.ndarray  # [n, 2]: the index of the clip's view, and the block's first latent frame in it
    ends: np.ndarray  # [n]: the source frame at which the block ends
    frames: LatentFrames  # [Kn]: the blocks' frames, in order


def _latent_frames(view: ClipView) -> LatentFrames:
    """Returns the viewpoints of all latent frames of a clip."""
    return LatentFrames(
        np.full(len(view.times), view.slot),
        view.cameras[:: view.clock.video_per_latent],
        view.tan_half_fov,
        view.states,
    )


def _blocked(game: Game, frames: LatentFrames, points: np.ndarray) -> np.ndarray:
    """Returns whether another player hides each of `points` [n, 3] from the frame in the same row of `frames`."""
    return behind_player(game, frames.eyes, points, frames.states, frames.slot)


def _line_of_sight(mesh: Mesh, eyes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns whether no wall stands between each of `eyes` [n, 3] and its row of `points`."""
    distance = np.linalg.norm(points - eyes, axis=-1)
    return (distance > _SLACK) & (mesh.cast(eyes, points - eyes)[0] * distance >= distance - _SLACK)


def _detail(frames: LatentFrames, points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns how well each frame sees its row of `points`.

    The results are the distance, the cosine of the angle of incidence, and a number proportional to the pixels on a
    unit of area that faces the camera.
    """
    line = points - frames.eyes
    distance = np.linalg.norm(line, axis=-1)
    return (
        distance,
        np.abs((line * normals).sum(-1)) / distance,
        1 / (np.square(distance) * frames.tan_half_fov.prod(-1)),
    )


def shows(game: Game, sources: LatentFrames, targets: LatentFrames, hits: Hits) -> np.ndarray:
    """Returns whether each source frame shows each hit sharply enough, [sources, hits].

    Other players can hide a hit. Walls are not tested here.
    """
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
    """Clears the pairs of `chosen` [eyes, points] that have a wall between them, in place, and returns it."""
    eye, point = np.nonzero(chosen)
    chosen[eye, point] = _line_of_sight(mesh, eyes[eye], points[point])
    return chosen


def _seen(mesh: Mesh, view: ClipView, video_frames: np.ndarray, points: np.ndarray) -> Array:
    """Returns whether any of these video frames of `view` has each of `points` in view, with no wall in the way."""
    cameras = view.cameras[video_frames]
    tan_half_fov = view.tan_half_fov[-(-video_frames // view.clock.video_per_latent)]
    return _unobstructed(mesh, cameras[:, :3, 3], points, in_frustum(cameras, tan_half_fov, points)).any(0)


def _candidates(views: Sequence[ClipView], own: ClipView) -> Candidates | None:
    """Returns each block in which a teammate of `own` is alive and has a clear view, or None if there is none.

    A block that several overlapping clips hold is listed once.
    """
    block = own.clock.block
    spacing = block * max(_CANDIDATE_FRAMES // own.clock.block_frames, 1)
    found: dict[tuple[int, int], tuple[int, int]] = {}
    for index, view in enumerate(views):
        if view.team == own.team and view.slot != own.slot:
            usable = view.clear & view.states.alive[:, view.slot]
            step = view.times[1] - view.times[0]
            for start in range(1, len(usable) - block + 1, spacing):
                if usable[start : start + block].all():
                    found.setdefault((view.slot, view.times[start] // step), (index, start))
    if not found:
        return None
    blocks = [(views[index], slice(start, start + block)) for index, start in found.values()]
    frames = jax.tree.map(lambda *x: np.concatenate(x), *(_latent_frames(view).take(at) for view, at in blocks))
    return Candidates(np.array(list(found.values())), np.array([view.times[at][-1] for view, at in blocks]), frames)


def _new_hits(
    game: Game, mesh: Mesh, view: ClipView, targets: LatentFrames, grid: tuple[int, int]
) -> tuple[np.ndarray, Hits]:
    """Returns the flat indices and the hits of the tokens of `targets` that show map which frame 0 does not show."""
    eyes, rays = view_rays(targets.cameras, targets.tan_half_fov, grid)
    distance, faces = mesh.cast(eyes, rays)
    hit = np.isfinite(distance)
    frame = np.nonzero(hit)[0]
    points = targets.eyes[frame] + distance[hit, None] * rays[hit]
    new = ~_blocked(game, targets.take(frame), points) & ~_seen(mesh, view, np.zeros(1, int), points)
    return np.flatnonzero(hit)[new], Hits(points[new], mesh.normals(faces[hit][new]), frame[new])


def _measurable(images: list[PosedImage], points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns `chosen` [K, points] without the points that have no texture in a block's `images`, if there are any."""
    chosen = chosen.copy()
    for image, row in zip(images, chosen, strict=False):
        row[row] = image.measurable(points[row]) if row.any() else False
    return chosen


def _looks_the_same(
    targets: list[PosedImage], sources: list[PosedImage], hits: Hits, covered: np.ndarray, grid: tuple[int, int]
) -> bool:
    """Returns whether any pair in `covered` [K, hits] passes the appearance check. Without images, it is true."""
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
    """Yields the best memory block for the target block at latent frame `start`, for each kind of context that has one.

    Each result is the kind, the block's row of `Candidates.places`, and the flat indices of the target's tokens that
    only this block shows.
    """
    block = view.clock.block
    earlier = np.flatnonzero(candidates.ends <= view.times[start + block - 1])
    if not len(earlier) or not view.clear[[0, *range(max(start - recent, 0), start + block)]].all():
        return
    targets = _latent_frames(view).take(slice(start, start + block))
    images = view.images(start)
    tokens, hits = _new_hits(game, mesh, view, targets, grid)
    wanted = _measurable(images, hits.points, hits.frame == np.arange(block)[:, None]).any(0)
    sources = candidates.frames.take((block * earlier[:, None] + np.arange(block)).ravel())
    places = candidates.places[earlier]
    in_sight = _unobstructed(mesh, sources.eyes, hits.points, shows(game, sources, targets, hits) & wanted)
    in_sight = in_sight.reshape(len(earlier), block, len(tokens))
    source_images = [views[index].images(first) for index, first in places]
    covered = np.stack(
        [_measurable(some, hits.points, rows) for some, rows in zip(source_images, in_sight, strict=True)]
    )

    last = view.clock.video_per_latent * (start - 1)
    seen_recently = _seen(
        mesh, view, np.arange(max(last - view.clock.video_per_latent * recent, 0), last) + 1, hits.points
    )
    for kind, new in (AFTER_FRAME_0, wanted), (AFTER_RECENT, ~seen_recently):
        confirmed, seen = ((pairs.any(1) & new).sum(1) for pairs in (covered, in_sight))
        best = np.lexsort((-seen, -confirmed))[0]
        enough = confirmed[best] >= _MIN_SHARE * block * grid[0] * grid[1] - 1e-6
        if enough and _looks_the_same(images, source_images[best], hits, covered[best] & new, grid):
            yield kind, places[best], tokens[covered[best].any(0) & new]


def choose(
    game: Game, mesh: Mesh | None, views: Sequence[ClipView], recent: int, grid: tuple[int, int]
) -> list[MemoryChoices]:
    """Returns the memory choices of each clip of a round. Without a mesh, they are all empty.

    `views` must be in the order in which the clips are stored, because a choice names its source by an offset. `recent`
    is the number of recent latent frames in the context, and `grid` is the token grid (h, w).
    """
    candidates = {slot: _candidates(views, view) for slot, view in {view.slot: view for view in views}.items()}
    chosen = []
    for index, view in enumerate(views):
        block = view.clock.block
        shape = 2, (len(view.times) - 1) // block
        choices = MemoryChoices(
            np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros((*shape, block, *grid), bool)
        )
        chosen.append(choices)
        if mesh is None or (found := candidates[view.slot]) is None:
            continue
        for start in range(1 + block, len(view.times) - block + 1, block):
            for kind, (source, first), tokens in _choose_for(
                game, mesh, views, view, start, candidates=found, recent=recent, grid=grid
            ):
                where = kind, (start - 1) // block
                choices.source[where] = source - index
                choices.start[where] = first
                np.asarray(choices.mask[where]).flat[tokens] = True
    return chosen
