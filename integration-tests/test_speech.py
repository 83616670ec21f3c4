"""The audio routes, with whisper-tiny and the real clients."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from itertools import pairwise

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from openai.types.audio import (
    Transcription,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)

from collector import PROMPT_EXPORT, Collector
from recordings import RATE, encode, noise, silence, speak, story, words
from servers import launched, wait_until

pytestmark = pytest.mark.slow

PATH = "/v1/audio/transcriptions"
SENTENCE = "My mother visited the famous restaurant this morning."
FRENCH = "Merci beaucoup."


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def whisper(checkpoint, collector):
    flags = ("--max-audio-seconds", 1800, "--max-audio-bytes", 30_000_000, "--http-workers", 2)
    flags += ("--otlp-endpoint", collector.grpc_url, "--dtype", "float32")
    with launched(checkpoint("whisper"), *flags, env=PROMPT_EXPORT) as client:
        client.timeout = 600
        yield client


@pytest.fixture(scope="module")
def audio(whisper):
    with openai.OpenAI(base_url=str(whisper.base_url.join("/v1")), api_key="-") as client:
        yield client.audio


def post(server, content, **fields):
    return server.post(PATH, files={"file": ("a.bin", content)}, data=fields)


def verbose(server, samples, **fields):
    response = post(server, encode(samples), response_format="verbose_json", **fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_each_response_format_through_the_sdk(audio):
    file = encode(np.concatenate([silence(65), speak(SENTENCE)]), "mp3", 22_050, "stereo")

    def create(**fields):
        return audio.transcriptions.create(model="whisper-1", file=file, **fields)

    plain = Transcription.model_validate(create().to_dict())
    assert words(plain.text) == words(SENTENCE)
    assert create(response_format="text") == plain.text + "\n"
    full = create(response_format="verbose_json", timestamp_granularities=["segment"])
    (segment,) = TranscriptionVerbose.model_validate(full.to_dict()).segments
    assert full.language == "english" and plain.usage.seconds == np.ceil(full.duration)
    assert (segment.start, segment.end) == pytest.approx((65, full.duration), abs=0.7)
    cue = rf"00:01:0\d,\d{{3}} --> 00:01:0\d,\d{{3}}\n{re.escape(plain.text)}\n\n"
    assert re.fullmatch(f"1\n{cue}", create(response_format="srt"))
    assert re.fullmatch("WEBVTT\n\n" + cue.replace(",", r"\."), create(response_format="vtt"))


def test_a_stream_gives_the_same_text_a_part_at_a_time(audio):
    fields = {"model": "whisper-1", "file": encode(story(35)[0], "live webm", 48_000)}
    *deltas, done = audio.transcriptions.create(stream=True, **fields)
    assert len(deltas) > 1 and {event.type for event in deltas} == {"transcript.text.delta"}
    assert TranscriptionTextDoneEvent.model_validate(done.to_dict()).languages[0].code == "en"
    assert "".join(event.delta for event in deltas) == done.text
    assert done.text == audio.transcriptions.create(**fields).text


def test_languages_and_translation(whisper, audio):
    samples = speak(FRENCH, "fr")
    detected = verbose(whisper, samples)
    assert detected["language"] == "french" and detected["text"] == FRENCH
    assert verbose(whisper, samples, language="fr-CA")["text"] == detected["text"]
    assert "Merci" not in verbose(whisper, samples, language="Japanese")["text"]
    for given, name in {"nb-NO": "norwegian", "jv": "javanese", "<|fr|>": "french"}.items():
        assert verbose(whisper, silence(1), language=given)["language"] == name
    fields = {"model": "whisper-1", "file": encode(samples), "response_format": "verbose_json"}
    english = TranslationVerbose.model_validate(audio.translations.create(**fields).to_dict())
    assert english.language == "english" and english.text == "Thank you."


def test_the_prompt_and_the_temperature_reach_the_model(whisper):
    samples = speak("My sister Catherine visited the hospital.")
    assert "Kathryn" not in verbose(whisper, samples)["text"]
    assert "Kathryn" in verbose(whisper, samples, prompt="Kathryn is my sister Kathryn.")["text"]
    texts = [verbose(whisper, samples, temperature=1, seed=seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_the_hubs_client(whisper):
    recognize = InferenceClient(str(whisper.base_url), token="-").automatic_speech_recognition
    file = encode(speak(SENTENCE), "m4a", 44_100)
    assert words(recognize(file).text) == words(SENTENCE)
    (chunk,) = recognize(file, extra_body={"return_timestamps": True}).chunks
    assert words(chunk.text) == words(SENTENCE) and chunk.timestamp[0] == 0
    with pytest.raises(Exception, match="return_timestamps: is not supported"):
        recognize(file, extra_body={"return_timestamps": "word"})
    with pytest.raises(Exception, match=r"language: .*generation_parameters"):
        recognize(file, extra_body={"language": "de"})
    assert whisper.post("/", content=b"no audio").status_code == 400


def test_silence_and_noise_give_no_text_and_quiet_speech_does(whisper):
    swell = np.abs(np.sin(np.arange(8 * RATE) / 3000, dtype="f"))
    time = np.arange(6000) / RATE
    notes = [
        np.sin(2 * np.pi * hz * time) * np.exp(-8 * time) for hz in (262, 330, 392, 523, 440, 349)
    ]
    thud = np.pad(noise(0.5, -15, 2) * np.exp(-8 * np.arange(8000) / RATE), RATE)
    # These reach the model.
    changing = (noise(8, -50) * swell, 0.3 * np.concatenate(notes * 3), thud, noise(0.5, -25))
    for samples in (silence(0.001), silence(45), noise(20, -55, 1), *changing):
        answer = verbose(whisper, samples)
        assert (answer["text"], answer["segments"]) == ("", [])
        assert ("incomplete" in answer) == any(samples is one for one in changing)
    assert words(verbose(whisper, speak("You."))["text"]) == ["you"]  # as it writes for the thud
    quiet = np.concatenate([silence(5), speak(SENTENCE) * 10 ** (-45 / 20), silence(20)])
    assert words(verbose(whisper, quiet)["text"]) == words(SENTENCE)


def test_speech_that_the_model_takes_for_noise_is_reported(whisper):
    samples = speak("Dzień dobry, jak się masz?", "pl")
    response = post(whisper, encode(samples))
    (span,) = response.json()["incomplete"]
    assert response.json()["text"] == "" and "Dobr" in span["guess"]
    assert (span["start"], span["end"]) == (0, round(len(samples) / RATE, 3))
    assert span["reason"] == "no_speech"
    assert response.headers["x-incomplete-audio"] == f"0.0-{span['end']}"


def test_a_quiet_voice_after_a_loud_one_is_kept(whisper):
    far = speak("The doctor painted the island.") * 0.01
    heard = words(verbose(whisper, np.concatenate([speak(SENTENCE), silence(1), far]))["text"])
    assert heard[:8] == words(SENTENCE) and heard[-3:] == ["painted", "the", "island"]


def test_a_hole_in_the_file_is_reported(whisper):
    whole = encode(noise(9, -60), "flac")
    half = len(whole) // 2
    (span,) = post(whisper, whole[:half] + whole[half * 3 // 2 :]).json()["incomplete"]
    assert span["reason"] == "damaged" and span["start"] == pytest.approx(4.5, abs=0.7)


def errors_at(cuts, said, heard):
    """The cuts, which are indexes into `said`, beside which a word was lost or added.

    A misheard word is no such error. A wrong number of words is, however well they are spelled.
    """
    changes = SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
    uneven = [(start, end) for _, start, end, a, b in changes if end - start != b - a]
    return [cut for cut in cuts if any(start - 1 <= cut <= end + 1 for start, end in uneven)]


def test_ten_minutes_lose_and_repeat_no_words_at_their_cuts(whisper):
    samples, sentences = story(600, pauses=(0.15, 0.6))
    samples = samples + noise(len(samples) / RATE, -60)
    with ThreadPoolExecutor(1) as threads:
        long = threads.submit(verbose, whisper, samples)
        wait_until(
            lambda: (m := whisper.metrics())["tgi_queue_size"] + m["tgi_batch_current_size"] > 15
        )
        assert words(verbose(whisper, speak(SENTENCE))["text"]) == words(SENTENCE)
        assert not long.done()  # its parts run as a batch, and the short request did not wait
        segments = (answer := long.result())["segments"]
    assert "incomplete" not in answer

    said, heard = words(" ".join(one.text for one in sentences)), words(answer["text"])
    counts = np.cumsum([0, *(len(words(one.text)) for one in sentences)])
    times = [time for one in sentences for time in (one.start, one.end)]

    def word_at(time):
        return round(np.interp(time, times, np.repeat(counts, 2)[1:-1]))

    cuts = [word_at(seek / 100) for seek in sorted({one["seek"] for one in segments})]
    assert len(cuts) >= 20 and not errors_at([*cuts, len(said)], said, heard)
    matcher = SequenceMatcher(None, said, heard, autojunk=False)
    assert matcher.ratio() > 0.95
    assert all(abs(i2 - i1 - j2 + j1) < 3 for _, i1, i2, j1, j2 in matcher.get_opcodes())

    assert all(a["start"] <= a["end"] <= b["start"] for a, b in pairwise(segments))
    written = np.cumsum([len(words(one["text"])) for one in segments])
    lags = np.array([word_at(one["end"]) for one in segments]) - written
    assert np.abs(np.diff(lags)).max() <= 3  # the times keep step with the words

    # The check can fail: on one word less or more at any cut, and on parts cut by the clock.
    for cut in cuts:
        assert errors_at([cut], said, said[:cut] + said[cut + 1 :])
        assert errors_at([cut], said, said[: cut + 1] + said[cut:])
    clips = [samples[start * RATE :][: 30 * RATE] for start in (0, 30, 60, 90)]
    by_the_clock = words(" ".join(verbose(whisper, clip)["text"] for clip in clips))
    assert errors_at([word_at(time) for time in (30, 60, 90)], said[: word_at(120)], by_the_clock)


def test_a_client_that_leaves_cancels_its_parts(whisper):
    files = {"file": encode(np.tile(story(35, seed=1)[0], 20))}
    request = httpx.Request("POST", "http://x", files=files, data={"language": "en"})
    head = "".join(f"{key}: {value}\r\n" for key, value in request.headers.items())
    before = whisper.metrics()

    def open_parts():
        return (metrics := whisper.metrics())["tgi_queue_size"] + metrics["tgi_batch_current_size"]

    with socket.create_connection((whisper.base_url.host, whisper.base_url.port)) as connection:
        connection.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        wait_until(lambda: open_parts() > 10)
    wait_until(lambda: open_parts() == 0)
    grown = {name: value - before.get(name, 0) for name, value in whisper.metrics().items()}
    assert grown['tgi_request_failure{err="dropped"}'] == 1
    assert grown["outrider_encoder_runs_total"] < 20 and grown["outrider_audio_seconds_total"] == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamp_granularities": ["word"]}, "word timestamps are not supported"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"include": ["logprobs"]}, "include: is not supported"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy: is not supported"),
        ({"language": "Klingon"}, "language: the model knows only af, am"),
        ({"temperature": float("nan")}, "temperature"),
        ({"prompt": "word " * 300}, "300 tokens, and the limit is 223"),
        ({"prompt": "<|translate|>"}, "special tokens"),
        ({"stream": True, "response_format": "srt"}, "stream: needs"),
        ({"stream": True, "file": b"Dear Sir"}, "cannot be read as audio"),
        ({"file": bytes(30_000_001)}, "over 30000000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(audio, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        audio.transcriptions.create(**{"model": "whisper-1", "file": encode(silence(1))} | fields)


def test_bad_uploads(whisper):
    def refusal(response, status=400):
        assert response.status_code == status
        return response.json()["error"]["message"]

    before = whisper.metrics()["outrider_encoder_runs_total"]
    too_long = encode(np.concatenate([speak(SENTENCE), silence(2100)]), "flac")
    assert "longer than 1800 s" in refusal(post(whisper, too_long))
    assert whisper.metrics()["outrider_encoder_runs_total"] == before
    assert "multipart" in refusal(whisper.post(PATH, json={}), 415)
    assert "file: Field required" in refusal(whisper.post(PATH, files={"audio": b"1"}))
    assert "one file" in refusal(whisper.post(PATH, files=[("file", b"1"), ("file", b"2")]))
    form = {"content-type": "multipart/form-data; boundary=x"}
    start = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    assert "not a valid" in refusal(whisper.post(PATH, content=b"--x\r\n\0\r\n", headers=form))
    assert "ends before" in refusal(whisper.post(PATH, content=start + b"1", headers=form))
    chunks = iter([start, *[bytes(1 << 20)] * 30])  # with no Content-Length
    assert "over 30000000 bytes" in refusal(whisper.post(PATH, content=chunks, headers=form))
    assert PATH in refusal(whisper.post("/v1/completions", json={"prompt": "a"}))


def test_an_uploads_memory_is_freed_however_it_ends(whisper):
    def resident_megabytes():
        return whisper.metrics()["process_resident_memory_bytes"] / 1e6

    silent = encode(silence(900))  # 29 MB
    damaged = silent[:24] + bytes([1, 0, 0, 0]) + silent[28:]
    assert post(whisper, silent).status_code == 200
    before = resident_megabytes()
    for content, status in [(silent, 200), (damaged, 400)]:
        assert {post(whisper, content).status_code for _ in range(6)} == {status}
        wait_until(lambda: resident_megabytes() < before + 90, 10)


def test_metrics_and_spans(whisper, collector):
    samples, before = speak(SENTENCE), whisper.metrics()
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    fields = {"ignore_eos": True, "max_completion_tokens": 40, "language": "en"}
    response = whisper.post(PATH, files={"file": encode(samples)}, data=fields, headers=headers)
    assert response.headers["x-generated-tokens"] == "42"  # with the language and the task

    def spans():
        return {span.name: span for span in collector.spans if span.trace_id == "ab" * 16}

    wait_until(lambda: {"transcriptions", "decode_audio", "generate_token"} <= spans().keys())
    attributes = spans()["transcriptions"].attributes
    assert attributes["outrider.audio.seconds"] == len(samples) / RATE
    assert attributes["gen_ai.usage.output_tokens"] == 42
    grown = {name: value - before.get(name, 0) for name, value in whisper.metrics().items()}
    assert grown["outrider_audio_seconds_total"] == pytest.approx(len(samples) / RATE)
    assert grown["tgi_request_success"] == 1


def test_a_recording_survives_the_shards_death(whisper):
    samples = story(50, seed=2)[0]
    expected = verbose(whisper, samples, cache_salt="other")["text"]
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(verbose, whisper, samples)
        wait_until(lambda: whisper.metrics()["tgi_batch_current_size"] > 1)
        whisper.process.components("shard")[0].kill()
        assert answer.result()["text"] == expected
    assert whisper.metrics()['outrider_restarts_total{component="shards"}'] == 1
