"""Stretches of held-out rounds with their pictures, one at a time: from videos, or from the authors' cached latents."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_pipeline import labels
from data_pipeline.controls import MisalignedError
from data_pipeline.layout import RoundId
from data_pipeline.recordings import Recordings
from data_pipeline.rounds import Round, Stretch
from wc_jax.game import VIDEO_PER_LATENT, video_frames
from wc_jax.models.autoencoder import Autoencoder


class Place(NamedTuple):
    round: RoundId
    start: int  # A source frame.
    slots: tuple[int, ...]  # Of those who have a view of it all.

    def __str__(self) -> str:
        return f"{self.round}:{self.start}"


class Case(NamedTuple):
    played: Round
    slots: list[int]
    stretch: Stretch
    recorded: np.ndarray  # [N, T, height, width, 3]
    latents: np.ndarray  # [N, F, H, W, C]


def _starts(played: Round, slot: int, length: int) -> Iterator[int]:
    step = VIDEO_PER_LATENT * played.game.frame_stride
    if played.file(slot, "video.mp4").exists():
        yield from range(0, step * (played.latent_frames(slot) - length), step * length)
        return
    with labels.open_archive(played.file(slot, "latents.npz")) as archive:
        starts = [int(name[4:]) for name in archive if name.removeprefix("win_").isdecimal()]
        yield from (n for n in starts if archive[f"win_{n:06d}"].shape[1] > length)


def _whole(played: Round, start: int, length: int) -> bool:
    try:
        return bool(played.stretch(start, 1 + length))
    except MisalignedError:
        return False


def places(recordings: Recordings, length: int, views: int = 1, limit: int | None = None) -> list[Place]:
    """Stretches of frame 0 and `length` latent frames, each with a multiple of `views` views.

    With a `limit`, the rounds take turns.
    """
    by_round = []
    for played in map(recordings.round, recordings.split(held_out=True)):
        found = collections.defaultdict(list)
        for slot in played.views:
            for start in _starts(played, slot, length):
                found[start].append(slot)
        usable = (start for start in sorted(found) if len(found[start]) >= views and _whole(played, start, length))
        by_round.append([Place(played.id, n, tuple(found[n][: len(found[n]) // views * views])) for n in usable])
    return sorted([place for turn in itertools.zip_longest(*by_round) for place in turn if place][:limit])


def _views(played: Round, slot: int, starts: list[int], length: int, codec: Autoencoder) -> Iterator[tuple]:
    """The pictures and the latents of each of a player's stretches. A video is decoded once."""
    view, count = played.views[slot], video_frames(1 + length)
    if not played.file(slot, "video.mp4").exists():
        for start, latents in view.cached_latents(codec.config, 1 + length):
            if start in starts:
                yield np.asarray(codec.decode(latents[None].astype(np.float32))[0][0]), latents.astype(np.float32)
        return
    for pictures in view.picture_windows(codec.config, [n // played.game.frame_stride for n in starts], count):
        yield np.round(pictures).astype(np.uint8), np.asarray(codec.encode(pictures))


def cases(recordings: Recordings, chosen: list[Place], length: int, codec: Autoencoder) -> Iterator[Case]:
    for round_id, group in itertools.groupby(chosen, lambda place: place.round):
        played, here = recordings.round(round_id), list(group)
        starts = {slot: [place.start for place in here if slot in place.slots] for slot in played.views}
        views = {slot: _views(played, slot, some, length, codec) for slot, some in starts.items()}
        for place in here:
            recorded, latents = map(np.stack, zip(*(next(views[slot]) for slot in place.slots), strict=True))
            yield Case(played, list(place.slots), played.stretch(place.start, 1 + length), recorded, latents)
