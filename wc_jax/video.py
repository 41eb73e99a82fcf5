"""Reading and writing H.264 video, a few frames at a time."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wc_jax.errors import InputError
from wc_jax.files import require_content

_VIEW_HEIGHT = 216
_CAPTION_HEIGHT = 24


@contextlib.contextmanager
def video_writer(
    path: Path, fps: float, size: tuple[int, int], *, quality: int = 18
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends uint8 frames [T, height, width, 3]. A lower `quality` (x264's CRF) is better."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": str(quality), "preset": "veryfast"})
        stream.height, stream.width = size
        stream.thread_count = 1  # Several videos are usually written at once.
        stream.pix_fmt = "yuv420p"

        def append(frames: np.ndarray) -> None:
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

        yield append
        container.mux(stream.encode())


def _caption(text: str, width: int) -> np.ndarray:
    """Returns a bar of white `text` on black, in a size at which it fits."""
    bar = Image.new("RGB", (width, _CAPTION_HEIGHT))
    size = min(16, 16 * (width - 12) / ImageFont.load_default(16).getlength(text))
    ImageDraw.Draw(bar).text((6, _CAPTION_HEIGHT / 2), text, "white", ImageFont.load_default(size), "lm")
    return np.asarray(bar)


def write_rows(path: Path, fps: float, rows: Mapping[str, Sequence[np.ndarray] | np.ndarray]) -> None:
    """Writes rows of videos [T, height, width, 3] as one, each row under its caption. Small frames are enlarged."""
    first = next(iter(rows.values()))
    frames, height, width, _ = first[0].shape
    zoom = max(1, _VIEW_HEIGHT // height)
    size = len(rows) * (zoom * height + _CAPTION_HEIGHT), zoom * len(first) * width
    captions = [_caption(text, size[1]) for text in rows]
    with video_writer(path, fps, size) as append:
        for time in range(frames):
            parts = []
            for caption, videos in zip(captions, rows.values(), strict=True):
                row = np.concatenate([video[time] for video in videos], 1)
                parts += [caption, row.repeat(zoom, 0).repeat(zoom, 1)]
            append(np.concatenate(parts)[None])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[av.container.InputContainer]:
    require_content(path)
    try:
        with av.open(str(path)) as container:
            yield container
    except (av.FFmpegError, IndexError) as error:
        cause = getattr(error, "strerror", "it has no picture")
        raise InputError(f"{path}: cannot be read as a video ({cause}); record or copy it again") from None


class Description(NamedTuple):
    """A video's number of frames, its frames in a second, and its height and width."""

    frames: int
    rate: float
    size: tuple[int, int]


def describe(path: Path) -> Description:
    """Returns the length, rate and size of a video, without decoding it."""
    with _opened(path) as container:
        stream = container.streams.video[0]
        frames = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        return Description(frames, float(stream.average_rate or 0), (stream.height, stream.width))


def decode(path: Path) -> Iterator[av.VideoFrame]:
    """Yields a video's frames in order."""
    with _opened(path) as container:
        yield from container.decode(video=0)


def resize_bilinear(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes `frame` [height, width, 3] without antialiasing or rounding, as the paper's latents were made."""
    for axis, length in enumerate(size):
        place = ((np.arange(length) + 0.5) * frame.shape[axis] / length - 0.5).clip(0, frame.shape[axis] - 1)
        before, after = (frame.take(edge(place).astype(int), axis).astype(np.float32) for edge in (np.floor, np.ceil))
        frame = before + (place % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis)) * (after - before)
    return frame


def _averager(size: tuple[int, int]) -> Callable[[av.VideoFrame], np.ndarray]:
    """Returns a function that scales a decoded frame to `size` by area averaging, as uint8 RGB."""
    # Scaled in 4:4:4, because the direct route to RGB halves the colour resolution.
    resize = av.video.reformatter.VideoReformatter().reformat
    return lambda frame: resize(frame, size[1], size[0], "yuv444p", interpolation="AREA").to_ndarray(format="rgb24")


def _frames(path: Path, numbers: Collection[int]) -> Iterator[av.VideoFrame]:
    """Yields the frames with these `numbers` in order, and raises an error if the video ends before the last."""
    read = 0
    needed = max(numbers) + 1
    for read, frame in enumerate(itertools.islice(decode(path), needed), 1):
        if read - 1 in numbers:
            yield frame
    if read < needed:
        raise InputError(f"{path}: ends after {read} of {needed} frames; record or copy it again")


def pictures(
    path: Path, size: tuple[int, int], count: int, *, start: int = 0, stride: int = 1, bilinear: bool = False
) -> Iterator[np.ndarray]:
    """Yields `count` frames [height, width, 3] of `size`, from `start` on and `stride` apart.

    They are area-averaged and uint8, or with `bilinear` interpolated and float32.
    """
    frames = _frames(path, range(start, start + count * stride, stride))
    if bilinear:
        return (resize_bilinear(frame.to_ndarray(format="rgb24"), size) for frame in frames)
    return map(_averager(size), frames)


def pictures_at(path: Path, size: tuple[int, int], numbers: set[int]) -> dict[int, np.ndarray]:
    """Returns the frames with these `numbers`, area-averaged to `size` as uint8, by number."""
    return dict(zip(sorted(numbers), map(_averager(size), _frames(path, numbers)), strict=True))


def read_video(path: Path, size: tuple[int, int], count: int, *, start: int = 0, stride: int = 1) -> np.ndarray:
    """Returns the frames of `pictures` as one uint8 array [count, height, width, 3]."""
    return np.stack(list(pictures(path, size, count, start=start, stride=stride)))
