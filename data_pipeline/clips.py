"""Cutting a round into clips: encoding its videos, and adding its labels, its depth and its memory blocks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from data_pipeline import memory_search
from wc_jax.data import raycast
from wc_jax.data.clips import CLIP_FRAMES, DEPTH_SCALE, Clip, MemorySearch
from wc_jax.data.controls import MisalignedError
from wc_jax.data.rounds import Round, Segment
from wc_jax.errors import InputError
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder
from wc_jax.world.controls import Controls
from wc_jax.world.frames import Frames
from wc_jax.world.players import PlayerState
from wc_jax.world.table import PlayerTable

# Latent frames between the starts of clips. A window can start anywhere in a clip that has `Clip.stills`, but only at
# the start of any other, so those clips lie closer together.
_STRIDE_WITH_STILLS = 32
_STRIDE = 10

Skip = Callable[[str, InputError | None], None]
"""A callback for what is left out. It takes the reason under which to count it, and any error that names a file."""

_cameras = jax.jit(PlayerState.camera, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings with which a round is turned into clips."""

    autoencoder: Autoencoder
    search: MemorySearch
    depth: bool  # Whether the clips store depth.
    clock: Clock


def _starts(first: int, end: int, stride: int) -> list[int]:
    """Returns the starts of clips that cover the latent frames from `first` up to `end`, if one fits there.

    All but the outer two are multiples of `stride`, so that the players of a round have clips of the same moments.
    """
    last = end - CLIP_FRAMES
    return sorted({first, *range(first + -first % stride, last, stride), last}) if last >= first else []


def _encoded(
    game_round: Round, slot: int, recipe: Recipe, usable: Callable[[int], bool], skip: Skip
) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
    """Yields the first source frame, the latents and the `Clip.stills` of each of a player's `usable` clips.

    Cached latents are used if there are any. Otherwise the video is encoded, with one clip of it in memory at a time.
    """
    view = game_round.views[slot]
    autoencoder = recipe.autoencoder
    clock = recipe.clock
    config = autoencoder.config
    stride = game_round.game.frame_stride
    if view.file("latents.npz").exists():
        yield from ((start, x, None) for start, x in view.cached_latents(config, CLIP_FRAMES) if usable(start))
        return
    recorded = view.latent_frames(clock)
    starts = []
    for life in game_round.lives(slot, clock):
        if not (
            found := _starts(life.start, min(life.stop, recorded), _STRIDE_WITH_STILLS if config.local else _STRIDE)
        ):
            kind = "lives" if game_round.game.respawns else "recordings"
            skip(f"{kind} shorter than {clock.video_frames(CLIP_FRAMES)} frames", None)
        starts += found
    if not starts:
        return
    firsts = [clock.video_per_latent * start for start in starts]
    for first, pictures in zip(
        firsts, view.picture_windows(config, firsts, clock.video_frames(CLIP_FRAMES)), strict=True
    ):
        if usable(stride * first):
            stills = None
            if config.local and clock.video_per_latent > 1:
                stills = np.asarray(autoencoder.encode(pictures[:: clock.video_per_latent, None]), np.float16)[:, 0]
            yield stride * first, np.asarray(autoencoder.encode(pictures), np.float16), stills


def _clear_frames(game_round: Round, controls: Controls) -> np.ndarray:
    """Returns which latent frames [F] are known to be neither flashed nor zoomed by an unknown amount."""
    signals = jax.tree.map(lambda x: x > 0, controls.signals)
    zoom_known = ~np.isclose(controls.tan_half_fov[:, 0], game_round.game.tan_h)
    clear = signals.flash_valid & ~signals.flash & signals.scope_valid & (zoom_known | ~signals.scope)
    return clear if game_round.game.screen_effects else np.ones_like(clear)


def _clip(
    game_round: Round, slot: int, recipe: Recipe, segment: Segment, players: PlayerTable, latents: np.ndarray
) -> tuple[Clip, memory_search.ClipView]:
    """Returns a player's clip, still without stills and memory choices, and what the memory search needs of it."""
    game = game_round.game
    clock = recipe.clock
    info = game_round.info(slot)
    controls = game_round.controls(slot, segment)
    cameras = np.asarray(_cameras(segment.players[slot].states, game))
    visible = game_round.visible(slot, segment)
    frames = Frames(
        latents, controls, cameras[:: clock.video_per_latent], players, segment.by_latent_frame(visible).any(1)
    )
    clip = Clip(info, frames, np.int32(visible.sum()))
    grid = (DEPTH_SCALE * latents.shape[1], DEPTH_SCALE * latents.shape[2])
    if recipe.depth:
        if game_round.mesh is None:
            depth = game_round.views[slot].recorded_depth(segment.source_frames, grid)
        else:
            tan_half_fov = controls.tan_half_fov.repeat(clock.video_per_latent, 0)[clock.video_per_latent - 1 :]
            depth = raycast.map_depth(game, game_round.mesh, cameras, grid, np.asarray(tan_half_fov))
        clip = clip.replace(depth=segment.by_latent_frame(depth.astype(np.float16)))
    times = segment.source_frames[:: clock.video_per_latent]
    clear = _clear_frames(game_round, controls)
    return clip, memory_search.ClipView(
        slot, int(info.teams[slot]), times, cameras, np.asarray(controls.tan_half_fov), players.states, clear, clock
    )


def _with_pictures(
    game_round: Round, views: list[memory_search.ClipView], size: tuple[int, int]
) -> list[memory_search.ClipView]:
    """Returns the `views` of one recording with the last video frame of each latent frame added."""
    times = np.concatenate([view.times for view in views])
    found = game_round.views[views[0].slot].video.pictures_at(size, set(times.tolist()))
    return [view._replace(pictures=[found[time] for time in view.times]) for view in views]


def round_clips(game_round: Round, recipe: Recipe, skip: Skip) -> list[Clip]:
    """Returns every player's clips. They must be stored in this order, because memory choices refer to it."""
    config = recipe.autoencoder.config
    game = game_round.game

    @functools.cache  # All players' clips with the same start share the segment and the player table.
    def shared(start: int) -> tuple[Segment, PlayerTable]:
        segment = game_round.segment(start, CLIP_FRAMES, recipe.clock)
        return segment, game_round.players_with_history(segment)

    def usable(start: int) -> bool:
        try:
            return bool(shared(start))
        except MisalignedError:
            skip("clips with missing ticks", None)
            return False

    clips = []
    views = []
    for slot in game_round.ticks:
        if slot not in game_round.views:
            skip("recordings with neither video nor latents", None)
            continue
        try:
            own = []
            seen = []
            for start, latents, stills in _encoded(game_round, slot, recipe, usable, skip):
                clip, view = _clip(game_round, slot, recipe, *shared(start), latents)
                own.append(clip.replace(stills=stills))
                seen.append(view)
            if seen and game.screen_effects and game_round.mesh and game_round.file(slot, "video.mp4").exists():
                seen = _with_pictures(game_round, seen, config.size)
        except InputError as error:
            skip("recordings with a file that cannot be used", error)
        else:
            clips += own
            views += seen
    grid = config.latent_shape[0] // recipe.search.patch, config.latent_shape[1] // recipe.search.patch
    chosen = memory_search.choose(game, game_round.mesh, views, recipe.search.recent, grid)
    return [clip.replace(choices=choices) for clip, choices in zip(clips, chosen, strict=True)]
