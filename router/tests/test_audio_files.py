"""Decoding audio files, and cutting them at pauses."""

import io
import struct
import threading
import tracemalloc
import wave
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import av
import numpy as np
import pytest

from outrider_router.errors import AudioError
from outrider_router.inputs.audio.cutting import AudioCutter
from outrider_router.inputs.audio.decoding import AudioFile
from recordings import FORMATS, RATE, encode, noise, silence, speak, story

TONE = (0.3 * np.sin(np.arange(2 * RATE) * (2 * np.pi * 440 / RATE))).astype(np.float32)


def decode(content, max_seconds=3600):
    return np.concatenate(list(AudioFile(bytes(content), max_seconds).samples()))


def assert_is_the_tone(samples, seconds=2):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.1)  # some codecs pad
    middle = samples[RATE // 2 :][:RATE]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(TONE.std(), rel=0.15)


def cut(samples):
    cutter, parts = (
        AudioCutter(iter(np.array_split(samples, len(samples) // RATE + 1)), 30 * RATE),
        [],
    )
    while not cutter.is_finished:
        parts.append(cutter.step())
    assert cutter.sample_count == len(samples)
    return [part for part in parts if part is not None]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    content = encode(TONE, name, 48_000, "stereo")
    assert_is_the_tone(decode(content))
    if name == "m4a":
        assert content.index(b"mdat") < content.index(b"moov")
    if name == "live webm":
        assert av.open(io.BytesIO(content)).duration is None


@pytest.mark.parametrize(
    ("rate", "layout"),
    [(8000, "mono"), (11_025, "stereo"), (44_100, "5.1"), (192_000, "mono"), (7919, "9 channels")],
)
def test_any_rate_and_channel_count(rate, layout):
    assert_is_the_tone(decode(encode(TONE, "wav", rate, layout)))


@pytest.mark.parametrize("gains", [(1, -1), (-0.9, 1.1), (1, 1, -1, -1), (2, 0)])
def test_channels_in_opposite_phase_do_not_cancel(gains):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(gains), 2, RATE, 0, "NONE", ""))
        writer.writeframes((np.outer(TONE, gains) * 2**15).astype("<i2").tobytes())
    assert decode(file.getvalue()) == pytest.approx(TONE * np.sign(gains[0]), abs=1e-4)


def id3_tag(cover_bytes):
    cover = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(cover_bytes)
    frame = b"APIC" + struct.pack(">IH", len(cover), 0) + cover
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


@pytest.mark.parametrize("name", ["mp3", "flac", "wav"])
def test_a_tag_with_a_large_cover(name):
    assert_is_the_tone(decode(id3_tag(2_000_000) + encode(TONE, name)))


def test_tags_after_a_wavs_samples_are_not_audio():
    tag = id3_tag(5001)
    chunks = b"note\1\0\0\0a\0id3 " + struct.pack("<I", len(tag)) + tag
    for tail in (tag, chunks, b"TAG" + bytes(125)):
        assert len(decode(encode(TONE) + tail)) == len(TONE)


@pytest.mark.parametrize("name", ["mp3", "flac", "webm"])
def test_a_hole_that_ffmpeg_passes_over_is_reported(name):
    def damaged_at(content):
        list((file := AudioFile(content, 60)).samples())
        return list(file.damaged_at)

    whole = encode(noise(9, -20), name, 16_000)
    third = len(whole) // 3
    assert damaged_at(whole) == damaged_at(whole[:third]) == damaged_at(whole + whole) == []
    with_hole = whole[:third] + bytes(third // 2) + whole[third + third // 2 :]
    assert damaged_at(with_hole) == pytest.approx([3], abs=0.7)


def test_joined_files_may_change_their_rate():
    joined = encode(TONE, "mp3", 44_100, "stereo") + encode(TONE, "mp3", 22_050)
    samples = decode(joined)
    assert_is_the_tone(samples[: 2 * RATE])
    assert_is_the_tone(samples[2 * RATE :], 2.05)


def with_data_size(size):
    content = bytearray(encode(TONE))
    struct.pack_into("<I", content, content.index(b"data") + 4, size)
    return content


@pytest.mark.parametrize("size", [0, 2**31 - 2, 2**32 - 1])
def test_a_header_that_omits_or_overstates_the_length_is_ignored(size):
    content = with_data_size(size)
    assert_is_the_tone(decode(content, max_seconds=3))
    list(AudioFile(bytes(content), 3).check_length())


def test_samples_that_are_not_numbers_become_silence():
    content = encode(TONE, "float wav")[:-8] + struct.pack("<2f", np.nan, np.inf)
    assert decode(content)[-2:].tolist() == [0, 0]


def with_sample_rate(rate):
    content = bytearray(encode(TONE))
    content[24:32] = struct.pack("<2I", rate, 2 * rate)
    return content


def damaged(name):
    content = bytearray(encode(np.tile(TONE, 3), name))
    middle = len(content) // 3
    content[middle : 2 * middle] = np.random.default_rng(0).bytes(middle)
    return content


def video_only():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_packet_count(count):
    """Without our check, FFmpeg takes 3 GB for 80 million."""
    content = bytearray(encode(TONE, "m4a"))
    for box, offset, value in [(b"stsz", 8, 1), (b"stsz", 12, count), (b"stts", 12, count)]:
        struct.pack_into(">I", content, content.rindex(box) + offset, value)
    return content


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "empty"),
        (lambda: b"Dear Sir,\n" * 500, "cannot be read as audio"),
        (lambda: np.random.default_rng(0).bytes(50_000), "cannot be read as audio"),
        (lambda: encode(TONE, "m4a")[:-2000], "may be cut short"),
        (lambda: encode(TONE, "m4a") * 2, "several MP4 files"),
        (lambda: encode(TONE) * 2, "beyond the length in its header"),
        (lambda: with_data_size(3200), "beyond the length in its header"),
        (lambda: encode(TONE)[:78], "no samples"),
        (video_only, "no audio track"),
        (lambda: with_sample_rate(1), "sample rate is 1 Hz"),
        (lambda: damaged("m4a"), "damaged"),
        (lambda: with_packet_count(80_000_000), "MP4 index"),
    ],
)
def test_bad_files_are_refused(make, words):
    with pytest.raises(AudioError, match=words):
        decode(make())


@pytest.mark.slow
def test_corrupted_files_give_samples_or_a_refusal():
    rng, outcomes = np.random.default_rng(0), set()
    for name in FORMATS:
        whole = encode(TONE[:4000], name, 48_000, "stereo")
        for _ in range(12):
            content = np.frombuffer(whole, np.uint8).copy()
            content[rng.integers(-300, 300, 6) % len(whole)] = rng.integers(0, 256, 6)
            try:
                list(AudioFile(content.tobytes(), 60).check_length())
                outcomes.add(bool(np.isfinite(decode(content, 60)).all()))
            except AudioError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.slow
def test_a_long_file_whose_header_lies_is_refused_in_little_memory():
    content = bytearray(encode(silence(400), "flac"))
    content[22:26] = struct.pack(">I", RATE)  # STREAMINFO's count of samples
    assert av.open(io.BytesIO(content)).duration == av.time_base
    tracemalloc.start()
    try:
        for limit in (100, 399):
            with pytest.raises(AudioError, match=f"longer than {limit} s"):
                list(AudioFile(bytes(content), limit).check_length())
        list(AudioFile(bytes(content), 400).check_length())
        assert tracemalloc.get_traced_memory()[1] < 2 << 20  # its samples are 25 MB
    finally:
        tracemalloc.stop()


def test_a_playlist_cannot_open_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encode(TONE))
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert sum(frame.samples for frame in unguarded.decode(audio=0)) == len(TONE)
    with pytest.raises(AudioError, match="cannot be read as audio"):
        decode(playlist)


def test_a_playlist_cannot_reach_an_address(monkeypatch):
    requested = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            self.send_error(404)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.mp3"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}\n#EXT-X-ENDLIST\n".encode()
        for playlist in (hls, f"ffconcat version 1.0\nfile {url}\n".encode()):
            with pytest.raises(AudioError, match="cannot be read as audio"):
                decode(playlist)
        assert not requested
        with suppress(av.FFmpegError):
            av.open(io.BytesIO(hls), format="hls")
        server.shutdown()
    assert "/a.mp3" in requested  # so the playlist does work on an unguarded FFmpeg


@pytest.mark.slow
@pytest.mark.parametrize("noise_db", [-200, -40])
def test_cuts_fall_between_sentences_and_leave_out_no_speech(noise_db):
    samples, sentences = story(120, pauses=(0.2, 0.5))
    parts = cut(samples + noise(len(samples) / RATE, noise_db))
    assert len(parts) <= 6 and all(part.seconds <= 30 for part in parts)
    assert all(a.start + a.seconds <= b.start + 1e-9 for a, b in pairwise(parts))
    for one in sentences:
        assert any(p.start <= one.start and one.end <= p.start + p.seconds for p in parts)


def test_a_clip_that_fits_the_window_is_given_as_it_is():
    samples = story(30)[0][: 30 * RATE]
    content = encode(samples)
    (part,) = cut(decode(content))
    assert part.pcm() == content[-2 * len(samples) :]


@pytest.mark.parametrize("level_db", [-200, -70, -30])
@pytest.mark.parametrize("slope", [0, 1, 2])
def test_steady_noise_has_no_parts(level_db, slope):
    assert not cut(noise(40, level_db, slope))


def test_hum_a_click_and_a_fan_that_starts_have_no_parts():
    samples = np.concatenate([silence(5), noise(5, -60), noise(5, -35)])
    assert not cut(samples)
    samples = noise(6, -60) + 0.1 * np.sin(np.arange(6 * RATE, dtype="f") * (120 * np.pi / RATE))
    samples[3 * RATE : 3 * RATE + 20] = 0.8
    assert not cut(samples)


def test_a_word_with_no_silence_around_it_is_a_part():
    assert len(cut(speak("e"))) == 1
    assert not cut(noise(0.3, -50))


def test_quiet_speech_on_a_dc_offset_is_amplified():
    (part,) = cut(speak("No.") * 0.01 + 0.3)
    assert np.ptp(np.frombuffer(part.pcm(), "<i2")) > 3000


def test_one_quiet_word_is_found_in_long_silence_and_amplified():
    word = speak("No.") * 10 ** (-50 / 20)
    samples = np.concatenate([silence(71), word, silence(40)])
    (part,) = cut(samples + noise(len(samples) / RATE, -85))
    assert 70 < part.start < 71 and 71 + len(word) / RATE < part.start + part.seconds < 73
    assert np.abs(np.frombuffer(part.pcm(), "<i2")).max() > 3000
