"""Clips, the records of a training set: a few seconds of one player's view, with everything known about them."""

import collections
import functools
from collections.abc import Iterator

import flax.struct
import jax
import numpy as np

from data_pipeline import memory, raycast
from data_pipeline.controls import MisalignedError
from data_pipeline.recordings import Round, Stretch
from wc_jax.arrays import Array
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.world.frames import Frames, Seat, state_cameras
from wc_jax.world.table import PlayerTable, by_latent_frame, with_history

CLIP_FRAMES = 41
_STRIDE = 32  # Latent frames between clips. They overlap, so that every stretch of 10 frames lies within one.
DEPTH_SCALE = 2  # Depth cells along the side of a latent cell.

_cameras = jax.jit(state_cameras, static_argnums=0)


class Clip(flax.struct.PyTreeNode):
    seat: Seat
    frames: Frames
    stills: Array  # [F, H, W, C]: each frame's last video frame encoded alone, for a window that starts there
    depth: Array  # [F, 4, rows, columns]: of the map without players
    pairs: Array  # How many times another player is visible, summed over the video frames.
    choices: memory.Choices | None = None


def _clip(
    played: Round,
    slot: int,
    stretch: Stretch,
    players: PlayerTable,
    video: np.ndarray,
    autoencoder: Autoencoder,
    mesh: raycast.Mesh,
) -> tuple[Clip, memory.View]:
    game, seat, (height, width, _) = played.game, played.seat(slot), autoencoder.config.latent_shape
    cameras, visible = np.asarray(_cameras(game, stretch.players[slot].states)), played.visible(slot, stretch)
    depth = raycast.map_depth(game, mesh, cameras, (DEPTH_SCALE * height, DEPTH_SCALE * width))
    frames = Frames(
        latents=np.asarray(autoencoder.encode(video), np.float16),
        controls=played.controls(slot, stretch),
        cameras=cameras[::VIDEO_PER_LATENT],
        players=players,
        visible=by_latent_frame(visible).any(1),
    )
    stills = np.asarray(autoencoder.encode(video[::VIDEO_PER_LATENT, None]), np.float16)[:, 0]
    times, clear = stretch.source_frames[::VIDEO_PER_LATENT], np.ones(CLIP_FRAMES, bool)
    view = memory.View(slot, seat.teams[slot], times, cameras, frames.controls.tans, players.states, clear)
    return Clip(seat, frames, stills, by_latent_frame(depth.astype(np.float16)), np.int32(visible.sum())), view


def _clips(
    played: Round, autoencoder: Autoencoder, mesh: raycast.Mesh, skipped: collections.Counter[str]
) -> Iterator[tuple[Clip, memory.View]]:
    @functools.cache  # All players' clips from one start share it.
    def stretch_at(start: int) -> tuple[Stretch, PlayerTable]:
        stretch = played.stretch(start * played.game.frame_stride, CLIP_FRAMES)
        return stretch, jax.device_get(with_history(played.game, stretch.table.replace(path=None)))

    for slot in played.ticks:
        length = played.latent_frames(slot)
        if length < CLIP_FRAMES:
            skipped[f"recordings shorter than {video_frames(CLIP_FRAMES)} frames"] += 1
            continue
        video = played.video(slot, autoencoder.config.size, video_frames(length))
        for start in [*range(0, length - CLIP_FRAMES, _STRIDE), length - CLIP_FRAMES]:
            first = VIDEO_PER_LATENT * start
            try:
                shared = stretch_at(first)
            except MisalignedError:
                skipped["clips with missing ticks"] += 1
                continue
            yield _clip(played, slot, *shared, video[first : first + video_frames(CLIP_FRAMES)], autoencoder, mesh)


def round_clips(
    played: Round,
    autoencoder: Autoencoder,
    mesh: raycast.Mesh,
    search: memory.Search,
    skipped: collections.Counter[str],
) -> list[Clip]:
    """Every player's clips, in the order in which they must be stored. What cannot be used is counted in `skipped`."""
    made = list(_clips(played, autoencoder, mesh, skipped))
    height, width, _ = autoencoder.config.latent_shape
    grid = height // search.patch, width // search.patch
    chosen = memory.choose(played.game, mesh, [view for _, view in made], search.recent, grid)
    return [clip.replace(choices=choices) for (clip, _), choices in zip(made, chosen, strict=True)]
