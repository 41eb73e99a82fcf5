"""Clips, the records of a training set: a few seconds of one player's view, with everything known about them."""

import collections
from collections.abc import Iterator

import flax.struct
import jax
import numpy as np

from data_pipeline import raycast
from data_pipeline.controls import MisalignedError
from data_pipeline.recordings import Round, Stretch
from wc_jax.arrays import Array
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder
from wc_jax.world.frames import Frames, Seat, state_cameras
from wc_jax.world.table import by_latent_frame, with_history

CLIP_FRAMES = 41
_STRIDE = 32  # Latent frames between clips. They overlap, so that every stretch of 10 frames lies within one.
DEPTH_SCALE = 2  # Depth cells along the side of a latent cell.

_cameras = jax.jit(state_cameras, static_argnums=0)


class Clip(flax.struct.PyTreeNode):
    seat: Seat
    frames: Frames
    stills: Array  # [F, H, W, C]: each frame's last video frame encoded alone, for a window that starts there
    depth: Array  # [F, 4, rows, columns]: of the map without players


def _clip(
    played: Round, slot: int, stretch: Stretch, video: np.ndarray, autoencoder: Autoencoder, mesh: np.ndarray
) -> Clip:
    game, (height, width, _) = played.game, autoencoder.config.latent_shape
    cameras = _cameras(game, stretch.players[slot].states)
    grid = DEPTH_SCALE * height, DEPTH_SCALE * width
    depth = raycast.map_depth(mesh, cameras, (game.tan_h, game.tan_v), grid, game.far)
    frames = Frames(
        latents=np.asarray(autoencoder.encode(video), np.float16),
        controls=played.controls(slot, stretch),
        cameras=np.asarray(cameras)[::VIDEO_PER_LATENT],
        players=jax.device_get(with_history(game, stretch.table.replace(path=None))),
        visible=by_latent_frame(played.visible(slot, stretch)).any(1),
    )
    stills = np.asarray(autoencoder.encode(video[::VIDEO_PER_LATENT, None]), np.float16)[:, 0]
    return Clip(played.seat(slot), frames, stills, by_latent_frame(np.asarray(depth, np.float16)))


def round_clips(
    played: Round, autoencoder: Autoencoder, mesh: np.ndarray, skipped: collections.Counter[str]
) -> Iterator[tuple[str, Clip]]:
    """Every player's clips, by name. Stretches that cannot be used are counted in `skipped`."""
    for slot in played.ticks:
        length = played.latent_frames(slot)
        if length < CLIP_FRAMES:
            skipped[f"recordings shorter than {video_frames(CLIP_FRAMES)} frames"] += 1
            continue
        video = played.video(slot, autoencoder.config.size, video_frames(length))
        for start in [*range(0, length - CLIP_FRAMES, _STRIDE), length - CLIP_FRAMES]:
            first = VIDEO_PER_LATENT * start
            try:
                stretch = played.stretch(first * played.game.frame_stride, CLIP_FRAMES)
            except MisalignedError:
                skipped["clips with missing ticks"] += 1
                continue
            frames = video[first : first + video_frames(CLIP_FRAMES)]
            yield f"{played.id}-p{slot:02d}-f{start}", _clip(played, slot, stretch, frames, autoencoder, mesh)
