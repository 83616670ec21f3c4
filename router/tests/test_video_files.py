"""Video files as phones and browsers write them, and those that are refused."""

import random
import socket
import struct
import weakref
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest

from clips import clip, scenes
from outrider_router.errors import VideoError
from outrider_router.inputs.video import decoding
from outrider_router.inputs.video.decoding import VideoFile
from pictures import file_of, picture

FRAMES = scenes(30)


@pytest.fixture(scope="module")
def plain():
    return clip(FRAMES, g="8", muxing={"movflags": "frag_keyframe"}), clip(FRAMES, g="8")


def read(file, indices=None, max_seconds=60):
    video = VideoFile(file, max_seconds)
    indices = range(video.frame_count) if indices is None else indices
    return np.stack(video.frames(indices, lambda image: image))


def every_frame(file):
    with av.open(BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def patched(file, box, offset, form, *values):
    changed = bytearray(file)
    struct.pack_into(form, changed, file.rindex(box) + 4 + offset, *values)
    return bytes(changed)


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("mp4", "libx264", {"g": "8"}),
        ("mp4", "libx264", {"x264-params": "keyint=8:open-gop=1:b-adapt=0"}),
        ("mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1"}),
        ("mp4", "libx264", {"g": "8", "muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("mov", "libx265", {"g": "8", "pix_fmt": "yuv420p10le"}),
        ("webm", "libvpx", {"g": "8", "muxing": {"live": "1"}}),  # no duration, as browsers write
        ("matroska", "libx264", {"g": "8"}),
        ("mp4", "mpeg4", {"g": "8", "bf": "2"}),
        ("mov", "mjpeg", {"pix_fmt": "yuvj420p"}),
        pytest.param("mov", "prores", {"pix_fmt": "yuv422p10le"}, marks=pytest.mark.slow),
        pytest.param("webm", "libvpx-vp9", {"g": "8"}, marks=pytest.mark.slow),
        pytest.param("mp4", "libsvtav1", {"g": "8"}, marks=pytest.mark.slow),
    ],
)
def test_chosen_frames_equal_those_of_decoding_everything(kind, codec, options):
    file = clip(FRAMES, Fraction(30000, 1001), kind, codec, **options)
    video, whole = VideoFile(file, 60), every_frame(file)
    assert (video.frame_count, video.width, video.height) == (30, 64, 48)
    assert video.fps == pytest.approx(29.97, abs=0.02)
    for indices in ([0, 7, 15, 23, 29], [14, 14, 28], range(30)):
        assert np.array_equal(read(file, indices), whole[list(indices)])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_turned_video_is_upright(degrees, is_mirrored):
    file = clip(FRAMES[:2], turn=(degrees, is_mirrored))
    upright = np.rot90(every_frame(file), degrees // 90, (1, 2))
    video = VideoFile(file, 60)
    assert (video.height, video.width) == upright.shape[1:3]
    assert np.array_equal(read(file), upright[:, :, ::-1] if is_mirrored else upright)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_with_a_varying_rate_a_frame_is_the_one_shown_at_its_time(kind, codec):
    """Ten frames in the first second, a still picture for four, and ten more."""
    times = [*range(0, 1000, 100), *range(5000, 6000, 100)]
    file = clip(FRAMES[:20], 10, kind, codec, times=times, bf="0")
    assert VideoFile(file, 60).seconds == pytest.approx(6)
    shown = [0, 3, 6, *[9] * 14, 11, 14, 17]
    assert np.array_equal(read(file), every_frame(file)[shown])


def test_a_trimmed_video_starts_where_its_edit_list_says(plain):
    file = plain[1]
    _, start = struct.unpack_from(">Ii", file, file.rindex(b"elst") + 12)
    trimmed = patched(file, b"elst", 8, ">Ii", 1000, start + 11 * 1024)
    assert np.array_equal(read(trimmed), every_frame(file)[11:21])


def test_a_single_frame_is_a_video():
    assert read(clip(FRAMES[:1])).shape == (1, 48, 64, 3)


def test_only_reduced_frames_are_kept_and_unused_stretches_are_not_decoded(plain, monkeypatch):
    video, whole = VideoFile(plain[1], 60), []

    def reduce(image):
        assert all(earlier() is None for earlier in whole)
        whole.append(weakref.ref(image))
        return image.resize((4, 4))

    monkeypatch.setattr(decoding, "MAX_DECODED_PIXELS", 12 * 64 * 48)
    assert len(video.frames([0, 9, 25], reduce)) == len(whole) == 3
    for refuse in (video.check_cost, lambda indices: video.frames(indices, lambda image: image)):
        with pytest.raises(VideoError, match="pixels would have to be decoded"):
            refuse(range(30))


def test_limits_hold_when_the_header_lies(plain, monkeypatch):
    brief = patched(patched(plain[1], b"mvhd", 16, ">I", 1), b"mdhd", 16, ">I", 1)
    endless = clip(FRAMES, 10, "webm", "libvpx", muxing={"live": "1"})
    for file in (brief, endless):
        assert len(read(file, max_seconds=3)) == 30
        with pytest.raises(VideoError, match=r"longer than 2 s \(--max-video-seconds\)"):
            VideoFile(file, 2)

    small = patched(plain[1], b"avc1", 24, ">HH", 16, 16)
    assert VideoFile(small, 60).width == 64
    with monkeypatch.context() as changed:
        changed.setattr(decoding, "MAX_FRAME_PIXELS", 1000)
        for file in (plain[1], small):
            with pytest.raises(VideoError, match=r"(at most|over) 1000"):
                VideoFile(file, 60)
    monkeypatch.setattr(decoding, "MAX_FRAMES", 29)
    with pytest.raises(VideoError, match="over 29 frames"):
        VideoFile(endless, 60)


def test_bad_files_are_refused_by_name(plain, tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w", options={"movflags": "faststart"}) as out:
        source = av.open(BytesIO(plain[1]))
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda one: one.size, source.demux()):
            packet.stream = stream
            out.mux(packet)
    for file, cause in [
        (b"", "is empty"),
        (file_of(picture(20, 20)), "cannot be read as video; send MP4"),
        (plain[1][:900], "MP4 index is missing"),
        (plain[1][:-900], "cut short"),
        ((tmp_path / "a.mp4").read_bytes()[:-300], "cut short"),
        (plain[1] * 2, "several MP4 files joined"),
        (patched(plain[1], b"stsz", 4, ">II", 1, 2**27), "index is damaged or too large"),
        (clip(FRAMES[:2], 10, "matroska", "ffv1"), "codec is not supported"),
        (clip(scenes(2, 804, 4)), "at most 200 times the other"),
    ]:
        with pytest.raises(VideoError, match=cause):
            read(file)


def test_a_playlist_opens_no_file_and_no_address(plain, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(plain[0])
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        url = f"http://127.0.0.1:{own.getsockname()[1]}/a.mp4"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n"
        for text in ("ffconcat version 1.0\nfile a.mp4\n", playlist):
            with pytest.raises(VideoError, match="cannot be read as video"):
                VideoFile(text.encode(), 60)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused_and_nothing_else(plain):
    rng, refused = random.Random(0), 0
    files = [*plain, clip(FRAMES, 10, "webm", "libvpx")]
    for _ in range(400):
        file = bytearray(rng.choice(files))
        for _ in range(rng.choice((1, 4, 16))):
            file[rng.randrange(len(file))] = rng.choice((0, 255, rng.randrange(256)))
        try:
            video = VideoFile(bytes(file), 60)
            video.frames([0, video.frame_count - 1], lambda image: image)
        except VideoError:
            refused += 1
    assert 0 < refused < 400
