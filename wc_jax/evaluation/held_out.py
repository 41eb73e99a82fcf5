"""Segments of held-out rounds, read one at a time from videos or from the authors' cached latents."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wc_jax.data import labels
from wc_jax.data.controls import MisalignedError
from wc_jax.data.layout import RoundId
from wc_jax.data.recordings import Recordings
from wc_jax.data.rounds import Round, Segment
from wc_jax.game.clock import Clock
from wc_jax.models.autoencoders.autoencoder import Autoencoder


class SegmentId(NamedTuple):
    """Where a segment starts, how long it is, and which players have a view of it."""

    round: RoundId
    start: int  # A source frame.
    length: int  # The latent frames after its frame 0.
    slots: tuple[int, ...]  # The players whose views cover the whole segment.

    def __str__(self) -> str:
        return f"{self.round}:{self.start}"


class EvalExample(NamedTuple):
    """A segment of a round, with the recorded video and the latents of the N views in `slots`."""

    game_round: Round
    slots: list[int]
    segment: Segment
    recorded: np.ndarray  # [N, T, height, width, 3]
    latents: np.ndarray  # [N, F, H, W, C]


def _starts(game_round: Round, slot: int, length: int, clock: Clock) -> Iterator[int]:
    """Yields the source frames at which a player's segments start: back to back in a video, or as they were cached."""
    step = clock.video_per_latent * game_round.game.frame_stride
    if game_round.file(slot, "video.mp4").exists():
        yield from range(0, step * (game_round.views[slot].latent_frames(clock) - length), step * length)
        return
    with labels.open_archive(game_round.file(slot, "latents.npz")) as archive:
        starts = [int(name[4:]) for name in archive if name.removeprefix("win_").isdecimal()]
        yield from (n for n in starts if archive[f"win_{n:06d}"].shape[1] > length)


def _within_lives(game_round: Round, length: int, clock: Clock) -> Iterator[tuple[int, list[int]]]:
    """Yields the first source frame of each segment of a round with respawns, and the players who live through it.

    A segment starts as soon after the one before as everyone is alive, because a new client knows of no corpse.
    """
    lives = {slot: game_round.lives(slot, clock) for slot in game_round.ticks}
    step = clock.video_per_latent * game_round.game.frame_stride
    filmed = {slot: view.latent_frames(clock) for slot, view in game_round.views.items()}
    free = 0
    for start in range(max(game_round.latent_frames(slot, clock) for slot in lives)):
        ends = {slot: life.stop for slot, some in lives.items() for life in some if start in life}
        survivors = [slot for slot, end in filmed.items() if min(ends.get(slot, 0), end) > start + length]
        if start >= free and len(ends) == len(lives) and survivors:
            yield step * start, survivors
            free = start + length


def _views_by_start(game_round: Round, length: int, clock: Clock) -> dict[int, list[int]]:
    """Returns the players who have a view of each of a round's segments, by its first source frame."""
    if game_round.game.respawns:
        return dict(_within_lives(game_round, length, clock))
    found = collections.defaultdict(list)
    for slot in game_round.views:
        for start in _starts(game_round, slot, length, clock):
            found[start].append(slot)
    return found


def _whole(game_round: Round, start: int, length: int, clock: Clock) -> bool:
    """Returns whether the round's tick tables can be read for the whole segment."""
    try:
        return bool(game_round.segment(start, 1 + length, clock))
    except MisalignedError:
        return False


def segment_ids(
    recordings: Recordings, length: int, clock: Clock, *, views: int = 1, limit: int | None = None
) -> list[SegmentId]:
    """Returns the held-out segments of frame 0 and `length` latent frames, each with a multiple of `views` views.

    With a `limit`, it takes one segment from each round in turn until it has that many.
    """
    by_round = []
    for game_round in map(recordings.round, recordings.split(held_out=True)):
        found = _views_by_start(game_round, length, clock)
        usable = (
            start for start in sorted(found) if len(found[start]) >= views and _whole(game_round, start, length, clock)
        )
        by_round.append(
            [SegmentId(game_round.id, n, length, tuple(found[n][: len(found[n]) // views * views])) for n in usable]
        )
    return sorted(
        [segment_id for turn in itertools.zip_longest(*by_round) for segment_id in turn if segment_id][:limit]
    )


def _views(game_round: Round, slot: int, starts: list[int], length: int, autoencoder: Autoencoder) -> Iterator[tuple]:
    """Yields the video and the latents of each of a player's segments. Its video file is decoded only once."""
    view = game_round.views[slot]
    count = 1 + autoencoder.config.video_per_latent * length
    if not game_round.file(slot, "video.mp4").exists():
        for start, latents in view.cached_latents(autoencoder.config, 1 + length):
            if start in starts:
                yield np.asarray(autoencoder.decode(latents[None].astype(np.float32))[0][0]), latents.astype(np.float32)
        return
    for pictures in view.picture_windows(
        autoencoder.config, [n // game_round.game.frame_stride for n in starts], count
    ):
        yield np.round(pictures).astype(np.uint8), np.asarray(autoencoder.encode(pictures))


def examples(
    recordings: Recordings, chosen: list[SegmentId], clock: Clock, autoencoder: Autoencoder
) -> Iterator[EvalExample]:
    """Yields an example for each of the `chosen` segments, which are sorted as `segment_ids` returns them."""
    for round_id, group in itertools.groupby(chosen, lambda segment_id: segment_id.round):
        game_round = recordings.round(round_id)
        here = list(group)
        length = here[0].length
        starts = {
            slot: [segment_id.start for segment_id in here if slot in segment_id.slots] for slot in game_round.views
        }
        views = {slot: _views(game_round, slot, some, length, autoencoder) for slot, some in starts.items()}
        for segment_id in here:
            recorded, latents = map(np.stack, zip(*(next(views[slot]) for slot in segment_id.slots), strict=True))
            yield EvalExample(
                game_round,
                list(segment_id.slots),
                game_round.segment(segment_id.start, 1 + length, clock),
                recorded,
                latents,
            )
