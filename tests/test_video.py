from fractions import Fraction

import av
import numpy as np
import pytest

from wc_jax.system import video

SIZE = (16, 32)


def write(path, times, pictures, rotation=0, **tags):
    """A lossless video whose frames are shown at `times`, in milliseconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = "yuv444p"
        stream.codec_context.time_base = Fraction(1, 1000)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for time, picture in zip(times, pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            if "colorspace" in tags:
                frame = frame.reformat(format="yuv444p", dst_colorspace="ITU709")
            frame.pts = int(time)
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def bar_code(number):
    bits = np.uint8(255 * (number >> np.arange(16) & 1))
    return np.broadcast_to(bits.repeat(2)[:, None], (*SIZE, 3))


@pytest.mark.parametrize("seed", range(12))
def test_each_instant_gets_the_frame_that_is_nearest_to_it(tmp_path, seed):
    """Each frame shows its own time. The video has any rate, starts late, jitters and drops frames."""
    rng = np.random.default_rng(seed)
    gaps = 1000 / rng.choice([12, 17.5, 29.97, 30, 60, 144]) * rng.uniform(1 - seed % 2 / 2, 1 + seed % 2 / 2, 80)
    times = np.cumsum(gaps).round().astype(int)[rng.random(80) > seed % 3 / 5]
    times -= times[0]
    path = tmp_path / ("video.mkv" if seed % 4 else "video.mp4")
    write(path, times + rng.integers(2000), list(map(bar_code, times)))
    rate = rng.choice([17.5, 30.0])
    count = round(times[-1] * rate / 1000)
    shown = (video.Reader(path, rate).read(SIZE, count)[:, 0, ::2, 0] > 127) @ (1 << np.arange(16))
    instants = 1000 * np.arange(count) / rate
    np.testing.assert_allclose(np.abs(shown - instants), np.abs(times - instants[:, None]).min(1), atol=1e-6)
    assert video.describe(path).seconds == pytest.approx((times[-1] + np.median(np.diff(times))) / 1000)


def test_a_video_that_was_cut_without_encoding_starts_at_the_cut(tmp_path):
    """As after `ffmpeg -ss 1 -c copy`, it keeps the frames since the key frame, and an edit list hides them."""
    times = 50 * np.arange(60)
    write(tmp_path / "whole.mp4", times, list(map(bar_code, times)))
    with av.open(str(tmp_path / "whole.mp4")) as whole, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            packet.pts = packet.dts = packet.pts - round(1 / packet.time_base)
            packet.stream = stream
            cut.mux(packet)
    assert video.describe(tmp_path / "cut.mp4")[:2] == pytest.approx((40, 2))
    shown = (video.Reader(tmp_path / "cut.mp4", 20).read(SIZE, 40)[:, 0, ::2, 0] > 127) @ (1 << np.arange(16))
    np.testing.assert_array_equal(shown, times[20:])


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("bilinear", [False, True])
def test_a_rotation_tag_is_obeyed(tmp_path, turns, bilinear):
    picture = np.zeros((*SIZE, 3), np.uint8)
    picture[:4, :8] = 255
    write(tmp_path / "video.mp4", [0, 33], [np.rot90(picture, -turns)] * 2, rotation=90 * turns)
    assert video.describe(tmp_path / "video.mp4").size == SIZE
    np.testing.assert_allclose(
        next(video.Reader(tmp_path / "video.mp4").pictures(SIZE, 1, bilinear=bilinear)), picture, atol=2
    )


def test_colours_come_back_from_our_own_videos_and_from_one_in_bt709(tmp_path):
    picture = np.full((*SIZE, 3), (30, 200, 60), np.uint8)
    write(tmp_path / "theirs.mp4", [0, 33], [picture] * 2, colorspace=1, color_range=1)
    with video.video_writer(tmp_path / "ours.mp4", 30, SIZE) as append:
        append(picture[None])
    assert next(video.decode(tmp_path / "ours.mp4")).colorspace == 6
    for name in ("ours.mp4", "theirs.mp4"):
        np.testing.assert_allclose(video.Reader(tmp_path / name).read(SIZE, 1)[0], picture, atol=3)
