"""Reading video by its timestamps, and writing H.264, a few frames at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wc_jax.errors import InputError
from wc_jax.system.files import require_content

_VIEW_HEIGHT = 216
_CAPTION_HEIGHT = 24
_BT601 = 6  # FFmpeg's numbers for a colour matrix and a range.
_LIMITED_RANGE = 1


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
        # These are what the conversion from RGB uses. Without the tags, a player would guess them from the size.
        stream.codec_context.colorspace = _BT601
        stream.codec_context.color_range = _LIMITED_RANGE

        def append(frames: np.ndarray) -> None:
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

        yield append
        container.mux(stream.encode())


@functools.lru_cache
def _caption(text: str, width: int) -> np.ndarray:
    """Returns a bar of white `text` on black, in a size at which it fits."""
    bar = Image.new("RGB", (width, _CAPTION_HEIGHT))
    size = min(16, 16 * (width - 12) / ImageFont.load_default(16).getlength(text))
    ImageDraw.Draw(bar).text((6, _CAPTION_HEIGHT / 2), text, "white", ImageFont.load_default(size), "lm")
    return np.asarray(bar)


def captioned(rows: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """Returns one picture of rows of frames [height, width, 3], each under its caption. Small frames are enlarged."""
    parts = []
    for text, frames in rows.items():
        zoom = max(1, _VIEW_HEIGHT // len(frames[0]))
        row = np.concatenate(frames, 1).repeat(zoom, 0).repeat(zoom, 1)
        parts += [_caption(text, row.shape[1]), row]
    return np.concatenate(parts)


def write_rows(path: Path, fps: float, rows: Mapping[str, Sequence[np.ndarray] | np.ndarray]) -> None:
    """Writes rows of videos [T, height, width, 3] as one video, whose frames are `captioned`."""

    def picture(time: int) -> np.ndarray:
        return captioned({text: [video[time] for video in videos] for text, videos in rows.items()})

    with video_writer(path, fps, picture(0).shape[:2]) as append:
        for time in range(len(next(iter(rows.values()))[0])):
            append(picture(time)[None])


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
    """A video's number of frames, the seconds for which it plays, and its height and width as it is shown."""

    frames: int
    seconds: float
    size: tuple[int, int]


def describe(path: Path) -> Description:
    """Returns the length and the size of a video. It decodes only the first frame."""
    with _opened(path) as container:
        stream = container.streams.video[0]
        # A video that was cut without being encoded again starts with packets that are not shown.
        stamps = sorted(x.pts for x in container.demux(stream) if x.pts is not None and not x.is_discard)
        unit = float(stream.time_base or 0)
        usual = np.median(np.diff(stamps)) * unit if len(stamps) > 1 else 1 / float(stream.average_rate or 1)
    first = next(_shown(path), None)
    if first is None or not stamps:
        raise InputError(f"{path}: has no frame with a timestamp; encode it again as MP4")
    size = (first.width, first.height) if _quarter_turns(first) % 2 else (first.height, first.width)
    return Description(len(stamps), float((stamps[-1] - stamps[0]) * unit + usual), size)


def _shown(path: Path) -> Iterator[av.VideoFrame]:
    with _opened(path) as container:
        yield from container.decode(video=0)


def _quarter_turns(frame: av.VideoFrame) -> int:
    """Returns how often a player would turn `frame` anticlockwise."""
    return round(frame.rotation / 90)


def decode(path: Path, rate: float | None = None) -> Iterator[av.VideoFrame]:
    """Yields a video's frames in order, or with a `rate` the one nearest to each of that many instants in a second.

    The first frame is at time 0. So a video that has dropped frames, or has another or a varying rate, stays in step.
    """
    frames = _shown(path)
    if rate is None:
        yield from frames
    elif first := next(frames, None):
        instant = 0
        current = first
        gap = 1 / rate
        for following in frames:
            gap = following.time - current.time
            while instant / rate < current.time - first.time + gap / 2:
                yield current
                instant += 1
            current = following
        while (instant + 0.49) / rate < current.time - first.time + max(gap, 1 / rate):
            yield current
            instant += 1


def upright(frame: av.VideoFrame, pixel_format: str = "rgb24") -> np.ndarray:
    """Returns the pixels of `frame`, turned as a player would show them."""
    return np.rot90(frame.to_ndarray(format=pixel_format), _quarter_turns(frame))


def resize_bilinear(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes `frame` [height, width, 3] without antialiasing or rounding, as the paper's latents were made."""
    for axis, length in enumerate(size):
        place = ((np.arange(length) + 0.5) * frame.shape[axis] / length - 0.5).clip(0, frame.shape[axis] - 1)
        before, after = (frame.take(edge(place).astype(int), axis).astype(np.float32) for edge in (np.floor, np.ceil))
        frame = before + (place % 1).astype(np.float32).reshape(-1, *[1] * (2 - axis)) * (after - before)
    return frame


def _averager(size: tuple[int, int]) -> Callable[[av.VideoFrame], np.ndarray]:
    """Returns a function that scales a decoded frame to `size` by area averaging, as upright uint8 RGB."""
    resize = av.video.reformatter.VideoReformatter().reformat

    def average(frame: av.VideoFrame) -> np.ndarray:
        turns = _quarter_turns(frame)
        height, width = size[::-1] if turns % 2 else size
        # Scaled in 4:4:4, because the direct route to RGB halves the colour resolution.
        scaled = resize(frame, width, height, "yuv444p", interpolation="AREA")
        return np.rot90(scaled.to_ndarray(format="rgb24"), turns)

    return average


class Reader(NamedTuple):
    """A video file, whose frames are numbered as `decode` yields them at `rate`."""

    path: Path
    rate: float | None = None

    def _frames(self, numbers: Collection[int]) -> Iterator[av.VideoFrame]:
        """Yields the frames with these `numbers` in order, and raises an error if the video ends before the last."""
        read = 0
        needed = max(numbers) + 1
        for read, frame in enumerate(itertools.islice(decode(self.path, self.rate), needed), 1):
            if read - 1 in numbers:
                yield frame
        if read < needed:
            raise InputError(f"{self.path}: ends after {read} of {needed} frames; record or copy it again")

    def pictures(
        self, size: tuple[int, int], count: int, *, start: int = 0, stride: int = 1, bilinear: bool = False
    ) -> Iterator[np.ndarray]:
        """Yields `count` frames [height, width, 3] of `size`, from `start` on and `stride` apart.

        They are area-averaged and uint8, or with `bilinear` interpolated and float32.
        """
        frames = self._frames(range(start, start + count * stride, stride))
        if bilinear:
            return (resize_bilinear(upright(frame), size) for frame in frames)
        return map(_averager(size), frames)

    def pictures_at(self, size: tuple[int, int], numbers: set[int]) -> dict[int, np.ndarray]:
        """Returns the frames with these `numbers`, area-averaged to `size` as uint8, by number."""
        return dict(zip(sorted(numbers), map(_averager(size), self._frames(numbers)), strict=True))

    def read(self, size: tuple[int, int], count: int, *, start: int = 0, stride: int = 1) -> np.ndarray:
        """Returns the frames of `pictures` as one uint8 array [count, height, width, 3]."""
        return np.stack(list(self.pictures(size, count, start=start, stride=stride)))
