"""Clips, the records of a training set: a few seconds of one player's view, with everything known about them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import flax.struct
import jax
import numpy as np

from data_pipeline import memory, raycast
from data_pipeline.controls import MisalignedError
from data_pipeline.rounds import Round, Stretch
from wc_jax import video
from wc_jax.arrays import Array
from wc_jax.errors import InputError
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.world.frames import Controls, Frames, Seat, state_cameras
from wc_jax.world.table import PlayerTable, by_latent_frame, with_history

CLIP_FRAMES = 41
DEPTH_SCALE = 2  # Depth cells along the side of a latent cell.
# Latent frames between clips. A window can start anywhere in a clip that has stills, and else only at its start.
_STRIDE_WITH_STILLS, _STRIDE = 32, 10

Skip = Callable[[str, InputError | None], None]
"""Is told why something is left out: the reason under which to count it, and any error that names a file."""

_cameras = jax.jit(state_cameras, static_argnums=0)


class Clip(flax.struct.PyTreeNode):
    seat: Seat
    frames: Frames
    pairs: Array  # How many times another player is visible, summed over the video frames.
    stills: Array = None  # [F, H, W, C]: each frame's last video frame encoded alone, for a window that starts there
    depth: Array = None  # [F, 4, rows, columns]
    choices: memory.Choices | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    autoencoder: Autoencoder
    search: memory.Search
    depth: bool  # Whether clips have it.


def _encoded(
    played: Round, slot: int, autoencoder: Autoencoder, usable: Callable[[int], bool], skip: Skip
) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
    """The first source frame, the latents and the stills of each `usable` clip. One clip's pictures are in memory."""
    view, config, stride = played.views[slot], autoencoder.config, played.game.frame_stride
    if view.file("latents.npz").exists():
        yield from ((start, x, None) for start, x in view.cached_latents(config, CLIP_FRAMES) if usable(start))
        return
    recorded = (video.describe(view.file("video.mp4")).frames - 1) // (stride * VIDEO_PER_LATENT) + 1
    length = min(played.latent_frames(slot), recorded)
    if length < CLIP_FRAMES:
        return skip(f"recordings shorter than {video_frames(CLIP_FRAMES)} frames", None)
    starts = [*range(0, length - CLIP_FRAMES, _STRIDE_WITH_STILLS if config.local else _STRIDE), length - CLIP_FRAMES]
    firsts = [VIDEO_PER_LATENT * start for start in starts]
    for first, pictures in zip(firsts, view.picture_windows(config, firsts, video_frames(CLIP_FRAMES)), strict=True):
        if usable(stride * first):
            stills = None
            if config.local:
                stills = np.asarray(autoencoder.encode(pictures[::VIDEO_PER_LATENT, None]), np.float16)[:, 0]
            yield stride * first, np.asarray(autoencoder.encode(pictures), np.float16), stills


def _clear_frames(played: Round, controls: Controls) -> np.ndarray:
    """Those that are known to be neither flashed nor zoomed by an unknown amount."""
    flashed, flash_known, scoped, _, scope_known = controls.signals.T > 0
    zoom_known = ~np.isclose(controls.tans[:, 0], played.game.tan_h)
    return (flash_known & ~flashed & scope_known & (zoom_known | ~scoped)) | (not played.game.screen_effects)


def _clip(
    played: Round, slot: int, recipe: Recipe, stretch: Stretch, players: PlayerTable, latents: np.ndarray
) -> tuple[Clip, memory.View]:
    game, seat, controls = played.game, played.seat(slot), played.controls(slot, stretch)
    cameras, visible = np.asarray(_cameras(game, stretch.players[slot].states)), played.visible(slot, stretch)
    frames = Frames(latents, controls, cameras[::VIDEO_PER_LATENT], players, by_latent_frame(visible).any(1))
    clip = Clip(seat, frames, np.int32(visible.sum()))
    grid = (DEPTH_SCALE * latents.shape[1], DEPTH_SCALE * latents.shape[2])
    if recipe.depth:
        if played.mesh is None:
            depth = played.views[slot].recorded_depth(stretch.source_frames, grid)
        else:
            tans = controls.tans.repeat(VIDEO_PER_LATENT, 0)[VIDEO_PER_LATENT - 1 :]
            depth = raycast.map_depth(game, played.mesh, cameras, grid, tans)
        clip = clip.replace(depth=by_latent_frame(depth.astype(np.float16)))
    times, clear = stretch.source_frames[::VIDEO_PER_LATENT], _clear_frames(played, controls)
    return clip, memory.View(slot, seat.teams[slot], times, cameras, controls.tans, players.states, clear)


def _with_pictures(played: Round, views: list[memory.View], size: tuple[int, int]) -> list[memory.View]:
    """Adds the last picture of each latent frame, to the views of one recording."""
    times = np.concatenate([view.times for view in views])
    found = video.pictures_at(played.file(views[0].slot, "video.mp4"), size, set(times.tolist()))
    return [view._replace(pictures=[found[time] for time in view.times]) for view in views]


def round_clips(played: Round, recipe: Recipe, skip: Skip) -> list[Clip]:
    """Every player's clips, in the order in which they must be stored."""
    config, game = recipe.autoencoder.config, played.game

    @functools.cache  # All players' clips from one start share it.
    def shared(start: int) -> tuple[Stretch, PlayerTable]:
        stretch = played.stretch(start, CLIP_FRAMES)
        return stretch, jax.device_get(with_history(game, stretch.table.replace(path=None)))

    def usable(start: int) -> bool:
        try:
            return bool(shared(start))
        except MisalignedError:
            skip("clips with missing ticks", None)
            return False

    clips, views = [], []
    for slot in played.ticks:
        if slot not in played.views:
            skip("recordings with neither video nor latents", None)
            continue
        try:
            own, seen = [], []
            for start, latents, stills in _encoded(played, slot, recipe.autoencoder, usable, skip):
                clip, view = _clip(played, slot, recipe, *shared(start), latents)
                own.append(clip.replace(stills=stills))
                seen.append(view)
            if seen and game.screen_effects and played.mesh and played.file(slot, "video.mp4").exists():
                seen = _with_pictures(played, seen, config.size)
        except InputError as error:
            skip("recordings with a file that cannot be used", error)
        else:
            clips += own
            views += seen
    grid = config.latent_shape[0] // recipe.search.patch, config.latent_shape[1] // recipe.search.patch
    chosen = memory.choose(game, played.mesh, views, recipe.search.recent, grid)
    return [clip.replace(choices=choices) for clip, choices in zip(clips, chosen, strict=True)]
