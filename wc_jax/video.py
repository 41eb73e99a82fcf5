"""Reading and writing H.264 video, a few frames at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from wc_jax.errors import InputError


@contextlib.contextmanager
def video_writer(
    path: Path, fps: float, size: tuple[int, int], quality: int = 18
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


def read_video(path: Path, size: tuple[int, int], count: int, start: int = 0, stride: int = 1) -> np.ndarray:
    """Frames `start`, `start + stride`, ... averaged down to `size`: uint8 [count, height, width, 3]."""
    frames = np.empty((count, *size, 3), np.uint8)
    read = 0
    try:
        with av.open(str(path)) as container:
            resize = av.video.reformatter.VideoReformatter().reformat
            for frame in itertools.islice(container.decode(video=0), start, start + count * stride, stride):
                # Scaled in 4:4:4, because the direct route to RGB halves the colour resolution.
                small = resize(frame, size[1], size[0], "yuv444p", interpolation="AREA")
                frames[read] = small.to_ndarray(format="rgb24")
                read += 1
    except (av.FFmpegError, IndexError) as error:
        cause = getattr(error, "strerror", "it has no picture")
        raise InputError(f"{path}: cannot be read as a video ({cause}); record or copy it again") from None
    if read < count:
        raise InputError(f"{path}: ends after {read} of {count} frames; record or copy it again")
    return frames
