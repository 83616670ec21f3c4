"""T5, BART and Whisper against transformers."""

import shutil

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from checkpoints import change_tensors, copy_with
from driving import FAST_DEVICE, random_prompts
from encoder_decoders import add_text, clip_input
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.registry import ENCODER_DECODERS
from outrider_shard.sampling.processing import PassSampler
from tiny_encoder_decoders import (
    NO_TIMESTAMPS,
    OF_SPEECH,
    OF_TEXT,
    REAL_HEADS,
    TRANSCRIBE,
    WHISPER_START,
)

TEXTS = random_prompts([1, 16, 45, 90])
LIMITS = {"costs": FAST_DEVICE, "max_total_tokens": 128, "grammars": False}


def add_clip(driver, samples, prompt, new_tokens, rules=None):
    """Its sink has the features that a `Reference` needs."""
    info, samples = driver.model.traits.encoder, np.round(samples * 32767)
    clip = clip_input(samples, info.audio_tokens)
    sink = driver.add(prompt, new_tokens, pb.Sampling(whisper=rules), encoder_input=clip).sink
    mel_bins = driver.model.decoder.encoder.conv1.weight.shape[1]
    extractor = WhisperFeatureExtractor(mel_bins, chunk_length=info.audio_samples // 16_000)
    sink.inputs = extractor(samples / 32768, sampling_rate=16_000, return_tensors="pt")
    return sink


def noises():
    draw = np.random.default_rng(0)
    return [
        draw.uniform(-1, 1, size) * np.sin(np.arange(size) / 999) for size in (16_000, 5_000, 9)
    ]


def run_some(driver):
    if driver.model.traits.encoder.audio_samples:
        prompts = ([WHISPER_START], TEXTS[1], TEXTS[2])
        sinks = [add_clip(driver, *pair, 30) for pair in zip(noises(), prompts, strict=True)]
    else:
        sinks = [add_text(driver, text, 30).sink for text in TEXTS]
    driver.finish_all()
    assert all(len(sink.token_ids) == 30 for sink in sinks)
    return sinks


def test_there_is_a_tiny_model_of_every_family():
    assert {one["model_type"] for one in (OF_TEXT | OF_SPEECH).values()} == ENCODER_DECODERS.keys()


@pytest.mark.parametrize("name", [*OF_TEXT, *OF_SPEECH])
def test_each_family_matches_in_float32(serve, checkpoint, name):
    driver = serve(checkpoint(name), model_tier="native", **LIMITS)
    assert_greedy_match(Reference(checkpoint(name)), run_some(driver))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("tiny-flan-t5", "tiny-bart", "tiny-whisper"),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL_HEADS),
    ],
)
def test_each_family_matches_in_bfloat16(serve, checkpoint, device, name):
    outputs = run_some(serve(checkpoint(name), dtype="bfloat16", **LIMITS))
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny-t5", {"relative_attention_max_distance": 22}),
        ("tiny-t5", {"scale_decoder_outputs": False}),
        ("tiny-bart", {"scale_embedding": False}),
        ("tiny-whisper", {"activation_function": "relu"}),
    ],
)
def test_a_slightly_wrong_setting_does_not_match(serve, checkpoint, tmp_path, name, changes):
    wrong = copy_with(checkpoint(name), tmp_path / "wrong", **changes)
    outputs = run_some(serve(wrong, **LIMITS))
    assert_greedy_match(Reference(wrong), outputs)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
def test_a_checkpoint_may_keep_only_the_decoders_embedding(serve, checkpoint, tmp_path):
    """As bart-large-cnn does, which has no bias for its logits either."""

    def as_published(tensors):
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
        del tensors["final_logits_bias"]

    folder = change_tensors(shutil.copytree(checkpoint("tiny-bart"), tmp_path / "m"), as_published)
    assert_greedy_match(Reference(folder), run_some(serve(folder, **LIMITS)))


def test_barts_rules_give_transformers_tokens(serve, checkpoint):
    """The cache has no room for all its rows, so some are resumed."""
    folder = checkpoint("tiny-bart")
    rules = pb.GenerationRules(forced_last_id=2, max_tokens=40, no_repeat_ngram_size=2)
    sampling = pb.Sampling(generation_rules=rules, repetition_penalty=1.1)
    driver = serve(folder, page_count=8, **LIMITS)
    outputs = [add_text(driver, text, 40, sampling).sink for text in TEXTS]
    driver.finish_all()
    assert driver.resumptions
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    settings = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.1, "eos_token_id": 508}
    for output in outputs:
        theirs = model.generate(torch.tensor([output.prompt]), max_new_tokens=40, **settings)
        assert output.token_ids[: theirs.shape[1] - 1] == theirs[0, 1:].tolist()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("tiny-whisper", "float32"), pytest.param("gpu-whisper", "float16", marks=pytest.mark.gpu)],
)
def test_whispers_rules_stay_in_graphs_and_survive_preemption(
    serve, checkpoint, monkeypatch, name, dtype
):
    eager, original = [], PassSampler.keep
    monkeypatch.setattr(PassSampler, "keep", lambda *args: eager.append(original(*args)))
    rules = pb.WhisperRules(detects_language=True, prefix_ids=[TRANSCRIBE], timestamps=True)

    def transcribe(driver):
        sinks = [add_clip(driver, clip, [WHISPER_START], 40, rules) for clip in noises()]
        driver.finish_all()
        for sink in sinks:
            times = [token_id for token_id in sink.token_ids if token_id > NO_TIMESTAMPS]
            assert sink.token_ids[1:3] == [TRANSCRIBE, times[0]]
            assert times == sorted(times)
            assert sum(len(extras.top) for extras in sink.extras) == 1
        return [sink.token_ids for sink in sinks]

    roomy = serve(checkpoint(name), dtype=dtype, **LIMITS)
    expected = transcribe(roomy)
    if roomy.model.backend.supports_graphs:
        assert len(eager) == sum(bool(step.prefill.rows) for step in roomy.steps)
    tight = serve(checkpoint(name), dtype=dtype, page_count=5, **LIMITS)
    assert transcribe(tight) == expected or dtype != "float32"
    assert tight.resumptions


@pytest.mark.slow
def test_whisper_tiny_gives_transformers_tokens(serve, checkpoint):
    """With and without timestamps in one batch, and with the language detected."""
    from recordings import speak  # here, so that the other tests need no PyAV

    folder = checkpoint("whisper")
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    config = model.generation_config
    start, task = config.decoder_start_token_id, config.task_to_id["transcribe"]
    clips = [
        speak("The boat is small. It rained all day, and so we stayed at home with the children."),
        speak("Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen spazieren.", "de"),
    ]
    limits = {"max_total_tokens": 448, "page_count": 200, "extra_page_count": 200}
    driver = serve(folder, **LIMITS | limits)
    outputs = []
    for clip in clips:
        for timestamps in (True, False):
            prefix = [task] + [config.no_timestamps_token_id] * (not timestamps)
            rules = pb.WhisperRules(detects_language=True, prefix_ids=prefix, timestamps=timestamps)
            outputs.append((add_clip(driver, clip, [start], 40, rules), timestamps))
    driver.finish_all()

    for output, timestamps in outputs:
        features = output.inputs["input_features"]
        theirs = model.generate(
            features,
            task="transcribe",
            return_timestamps=timestamps,
            force_unique_generate_call=True,
            max_new_tokens=36,
        )[0].tolist()
        assert len(theirs) > 10
        assert output.text[: len(theirs)] == theirs
        first = model(features, decoder_input_ids=torch.tensor([[start]])).logits[0, 0].detach()
        (top,) = (top for extras in output.extras for top in extras.top)
        assert top.token_ids == [no_speech := config.no_timestamps_token_id - 1]
        assert top.logprobs[0] == pytest.approx(float(first.log_softmax(0)[no_speech]), abs=1e-3)
        among_languages = first[list(config.lang_to_id.values())].log_softmax(0).max()
        assert output.logprobs[0] == pytest.approx(float(among_languages), abs=1e-3)


@pytest.mark.slow
def test_flan_t5_gives_transformers_tokens(serve, checkpoint):
    folder = checkpoint("flan-t5")
    texts = [
        "Translate to German: The boat is small, and the sea is very large.",
        "Summarize: " + "It rained all day, and so we stayed at home. " * 20,
        "Write a story about a dog.",
    ]
    driver = serve(folder, model_tier="native", **LIMITS | {"max_total_tokens": 512})
    prompts = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    outputs = [add_text(driver, prompt, 24).sink for prompt in prompts]
    driver.finish_all()
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    for output in outputs:
        theirs = model.generate(torch.tensor([output.prompt]), max_new_tokens=24)[0, 1:].tolist()
        assert output.token_ids[: len(theirs)] == theirs
