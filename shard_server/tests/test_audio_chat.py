"""Models that take audio in a chat against transformers, from the recording's file on."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from audio_models import AUDIO_MODELS, GEMMA4_VISION, AudioReference, save_audio_model, sound
from checkpoints import change_tensors
from driving import FAST_DEVICE
from matching import assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import MediaError
from outrider_router.inputs.media.audio_layouts import AUDIO_LAYOUTS
from outrider_runtime.config import OutriderConfig
from outrider_shard.loader.fetching import fetch_base
from outrider_shard.models.audio.loading import AUDIO_TOWERS
from pictures import Clip, picture
from seeing import Asker
from shard_group import shard_group

LEAD, QUESTION = "Salt and black pepper, then? ", " Which boat goes north, and why does it?"
LIMITS = {"page_count": 48, "extra_page_count": 48, "max_prefill_tokens": 8}
WHOLE, ODD, SHORT, LONG = sound(2), sound(1.2345, 1), sound(0.11, 2), sound(4.567, 3)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_audio_model(name, tmp_path_factory.mktemp("audio") / name))


@pytest.fixture
def hear(serve):
    def hear(folder, reference=None, **options):
        driver = serve(folder, **LIMITS | options)
        return Asker(driver, folder, driver.model.vision.info, lambda _: reference)

    return hear


def ask_every_way(asker, name):
    """One clip and several, in chunks smaller than a clip, from the cache, and beside a stream."""
    (first,) = asker.ask([LEAD, WHOLE, QUESTION])
    again = asker.ask([LEAD, WHOLE, QUESTION, " South?"], [LEAD, WHOLE, "!"], [WHOLE, "?"])
    assert again[0].cached_tokens > len(first.prompt) - 16
    assert asker.driver.sent_images == 1
    longest = WHOLE if name == "qwen2-audio" else LONG
    batch = ([LEAD], [LEAD, ODD, "or", SHORT, QUESTION], [SHORT, longest, ODD, "?"])
    others = asker.ask(*batch, new_tokens=12)
    assert others[1].cached_tokens <= len(LEAD)
    return [first, *again, *others]


def test_there_is_a_tiny_model_and_a_layout_of_every_family():
    families = {config["model_type"] for config in AUDIO_MODELS.values()}
    assert families == AUDIO_TOWERS.keys() == AUDIO_LAYOUTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", AUDIO_MODELS)
def test_each_family_matches_in_float32(hear, folder_of, name):
    reference = AudioReference(folder_of(name))
    asker = hear(folder_of(name), reference, costs=FAST_DEVICE)
    assert_greedy_match(reference, ask_every_way(asker, name))
    assert any(step.encodes and step.decode.rows for step in asker.driver.steps)


@pytest.mark.slow
def test_on_two_shards(folder_of):
    """Each has the whole tower, whatever the family."""
    name = "ultravox"
    folder, reference = folder_of(name), AudioReference(folder_of(name))
    with shard_group(folder, 2) as group, group.driver(48, max_prefill_tokens=8) as driver:
        info = group.stubs[0].Info(pb.InfoRequest()).vision
        outputs = ask_every_way(Asker(driver, folder, info, lambda _: reference), name)
    assert_greedy_match(reference, outputs)


@pytest.mark.slow
def test_gemma4_takes_images_and_audio_in_one_prompt(hear, tmp_path):
    reference = AudioReference(folder := save_audio_model("gemma4", tmp_path, **GEMMA4_VISION))
    prompts = [[LEAD, ODD, picture(90, 57), WHOLE, QUESTION], [picture(20, 45, 1), SHORT, "?"]]
    assert_greedy_match(reference, hear(folder, reference).ask(*prompts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2-audio", "voxtral", "gemma4"])
def test_in_bfloat16_it_strays_at_most_twice_as_far_as_transformers(hear, folder_of, name):
    exact, rounded = (
        AudioReference(folder_of(name), one) for one in (torch.float32, torch.bfloat16)
    )
    outputs = ask_every_way(hear(folder_of(name), exact, dtype="bfloat16"), name)
    expected, theirs = (torch.cat(list(map(one.logprobs, outputs))) for one in (exact, rounded))
    ours = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    for measure in (torch.mean, torch.max):
        assert measure((ours - expected).abs()) <= 2 * measure((theirs - expected).abs())


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        (sound(2.001), r"audio 2: it is 2.01 s long, and this model hears at most 2 s"),
        (sound(0.01), "audio 2: it is too short"),
        (Clip("audio", b"no sound"), "audio 2: the file cannot be read as audio"),
    ],
    ids=["long", "short", "broken"],
)
def test_a_clip_that_cannot_be_heard_whole_is_refused(hear, folder_of, clip, cause):
    with pytest.raises(MediaError, match=cause):
        hear(folder_of("qwen2-audio")).choice([WHOLE, clip])


@pytest.mark.slow
def test_gemma4_refuses_a_clip_that_its_processor_would_cut(hear, folder_of):
    asker = hear(folder_of("gemma4"))
    assert asker.choice([sound(30)]).media[0].item.token_count == 750
    with pytest.raises(MediaError, match=r"it is 30\.5 s long, and this model hears at most 30 s"):
        asker.choice([sound(30.5)])
    with pytest.raises(MediaError, match=r"longer than 300 s \(this model hears at most 30 s"):
        asker.choice([Clip("audio", sound(1).file[:40] + b"\xff" * 4 + bytes(16_000_000))])


@pytest.mark.slow
def test_gemma4_without_a_whole_audio_tower_is_served_as_text(serve, tmp_path):
    folder = save_audio_model("gemma4", tmp_path / "model")
    change_tensors(folder, lambda tensors: tensors.pop("model.audio_tower.output_proj.weight"))
    model = serve(folder, **LIMITS).model
    assert model.vision is None
    assert "output_proj.weight is quantized or missing" in model.no_vision_reason


@pytest.mark.slow
def test_ultravox_is_joined_with_the_language_model_that_it_names(
    hear, folder_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    own, text = save_audio_model("ultravox", tmp_path / "own"), tmp_path / "text"
    config, tensors = (
        json.loads((own / "config.json").read_text()),
        load_file(own / "model.safetensors"),
    )
    text.mkdir()
    (text / "config.json").write_text(json.dumps(config.pop("text_config")))
    (own / "config.json").write_text(json.dumps(config | {"text_model_id": str(text)}))
    keys = [key for key in tensors if key.startswith("language_model.")]
    save_file({key.partition(".")[2]: tensors[key] for key in keys}, text / "model.safetensors")
    change_tensors(own, lambda stored: [stored.pop(key) for key in keys])

    joined = fetch_base(OutriderConfig.of(model_id=str(own))).folder
    assert fetch_base(OutriderConfig.of(model_id=str(own))).folder == joined
    reference = AudioReference(folder_of("ultravox"))
    assert_greedy_match(reference, hear(joined, reference).ask([LEAD, ODD, QUESTION]))
