"""A model that fails in each known way must lose and repeat no word, or the transcript says so."""

import asyncio
import random
from functools import cache
from itertools import product

import pytest

from outrider_router.api.audio.formats import openai_response
from outrider_router.engine.transcription.repairs import PartTranscriber
from outrider_router.engine.transcription.transcript import Segment, Transcript
from outrider_router.engine.transcription.whisper_runner import ModelRun
from outrider_router.inputs.audio.activity import VoiceActivity
from outrider_router.inputs.audio.cutting import AudioPart
from recordings import story


@cache
def recording():
    samples, sentences = story(24)
    return AudioPart(0, samples, VoiceActivity.of(samples)), sentences


def segment(start, end, text):
    return Segment(start, end, text, [0] * len(text.split()), 0, 0, -0.2, 1.5, 0)


def words_between(start, end):
    """Each word of the recording has its own name, and is heard if its middle is in the range."""
    for number, sentence in enumerate(recording()[1]):
        step = (sentence.end - sentence.start) / 7
        middles = [sentence.start + (place + 0.5) * step for place in range(7)]
        if heard := [f" {number}.{i}" for i, time in enumerate(middles) if start <= time < end]:
            yield segment(max(sentence.start, start), min(sentence.end, end), "".join(heard))


def heard(part, **flags):
    run = ModelRun(list(words_between(part.start, part.start + part.seconds)), "en", *[False] * 5)
    return run._replace(**flags)


def transcribe(model):
    calls = []

    async def run_model(part, temperature, language):
        calls.append(part)
        return model(part, temperature)

    return asyncio.run(PartTranscriber(run_model, 0).transcribe(recording()[0])), calls


def all_words():
    return Transcript(list(words_between(0, 99))).text


def is_whole(part):
    return part is recording()[0]


def test_a_good_output_runs_once():
    transcript, calls = transcribe(lambda part, _: heard(part))
    assert (transcript.text, len(calls)) == (all_words(), 1)


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 1, 4, 5, 6], [0, 2, 4]])
def test_only_what_was_left_out_runs_again(kept):
    def model(part, _):
        run = heard(part)
        return run._replace(segments=[run.segments[i] for i in kept]) if is_whole(part) else run

    transcript, calls = transcribe(model)
    assert transcript.text == all_words() and not transcript.incomplete
    assert sum(part.seconds for part in calls[1:]) < calls[0].seconds * 0.7


@pytest.mark.parametrize("seed", range(20))
def test_an_early_stop_with_a_wrong_timestamp(seed):
    rng = random.Random(seed)
    stop, error = rng.uniform(3, 22), rng.uniform(-0.5, 0.5)

    def model(part, _):
        if not is_whole(part):
            return heard(part)
        *before, last = words_between(0, stop)
        last = last._replace(end=last.end + error)
        return heard(part, segments=[*before, last], announces_more=seed % 2 == 0)

    assert transcribe(model)[0].text == all_words()


def test_a_loop_is_replaced_by_shorter_parts_and_then_by_sampling():
    def model(part, temperature):
        if part.start <= 9 < part.start + part.seconds and not temperature:
            return heard(part, segments=[segment(part.start, 30, " la" * 99)], loops=True)
        return heard(part)

    transcript, _ = transcribe(model)
    assert transcript.text == all_words() and not transcript.incomplete


def test_what_keeps_failing_is_reported_and_the_rest_is_kept():
    def model(part, _):
        if part.start <= 9 < part.start + part.seconds:
            return heard(part, segments=[segment(part.start, 9, " la")], loops=True)
        return heard(part)

    transcript, _ = transcribe(model)
    ((start, end, reason, _),) = transcript.incomplete
    assert reason == "repetition" and start <= 9 < end < start + 8
    around = [*words_between(0, start), segment(0, 0, " la"), *words_between(end, 99)]
    assert transcript.text == Transcript(around).text
    response = openai_response(transcript, "srt", "transcribe", "english")
    assert response.headers["x-incomplete-audio"] == f"{start}-{end}"


def test_a_gap_that_seems_no_speech_adds_no_text_and_is_reported():
    def model(part, _):
        if is_whole(part):
            return heard(part, segments=list(words_between(0, 99))[:3])
        return heard(part, segments=[segment(part.start, 26, " Thank you.")], doubts_speech=True)

    transcript, calls = transcribe(model)
    assert "Thank" not in transcript.text and len(calls) == 2
    assert transcript.incomplete == [(calls[1].start, calls[1].end, "no_speech", "Thank you.")]


@pytest.mark.parametrize("flags", list(product([False, True], repeat=3)))
@pytest.mark.parametrize("is_gap", [False, True])
@pytest.mark.parametrize("is_empty", [False, True])
def test_whatever_the_model_doubts_each_word_is_written_or_reported(flags, is_gap, is_empty):
    def model(part, _):
        if is_gap and is_whole(part):
            return heard(part, segments=list(words_between(0, 99))[:3])
        run = heard(part, doubts_speech=flags[0], doubts_text=flags[1], loops=flags[2])
        return run._replace(segments=[]) if is_empty else run

    transcript, _ = transcribe(model)
    reported = [one for span in transcript.incomplete for one in words_between(*span[:2])]
    assert set(Transcript(transcript.segments + reported).text.split()) == set(all_words().split())


def test_speech_in_a_gap_is_kept_though_its_logprobs_are_low():
    def model(part, _):
        if is_whole(part):
            return heard(part, segments=list(words_between(0, 99))[:3])
        return heard(part, doubts_text=True)

    transcript, _ = transcribe(model)
    assert transcript.text == all_words() and not transcript.incomplete


def test_subtitles_keep_text_as_text():
    transcript = Transcript([segment(3599.9996, 3725.04, " a --> <b>\n\n& c")])
    srt, vtt = (openai_response(transcript, f, "", "").body.decode() for f in ("srt", "vtt"))
    assert srt == "1\n01:00:00,000 --> 01:02:05,040\na -> <b> & c\n\n"
    assert vtt == "WEBVTT\n\n01:00:00.000 --> 01:02:05.040\na --&gt; &lt;b&gt; &amp; c\n\n"
