"""Vision models against transformers, from the image's file on."""

import json
import shutil

import pytest
import torch
from PIL import Image

from checkpoints import change_tensors, copy_with, save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE
from matching import Reference, assert_greedy_match, assert_half_precision_match
from mtp_heads import RandomAssistant
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.media.layouts import LAYOUTS
from outrider_shard.models.vision.registry import TOWERS, family_of
from packers import quantize
from pictures import picture
from seeing import Asker
from shard_group import shard_group
from vision_models import IMAGE, TINY_VISION, VISION_MODELS

WIDE, TALL, SMALL = picture(90, 57), picture(41, 100, 1), picture(20, 20, 2)
LEAD, QUESTION = "Salt and black pepper, then? ", " Which boat goes north, and why does it?"
LIMITS = {"page_count": 48, "extra_page_count": 48, "max_prefill_tokens": 24}
BOTH_WAYS = ("gemma3", "gemma4", "gemma4-unified")


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


SLOW_VISION = slow("gemma4", "gemma4-small", "gemma4-unified", "mistral3", "pixtral")
QUICK_VISION = [name for name in TINY_VISION if (name,) not in [one.values for one in SLOW_VISION]]


@pytest.fixture
def see(serve, monkeypatch):
    # Or a GPU would encode so tiny a tower too slowly for the rows to crowd each other.
    monkeypatch.setattr("outrider_shard.models.vision.image_encoder._GPU_LAUNCH_MACS", 1)

    def see(folder, **options):
        driver = serve(folder, **LIMITS | options)
        return Asker(driver, folder, driver.model.vision.info)

    return see


def chunks_of(driver):
    """Each chunk's tokens, and those that its row has left."""
    rows = {}
    for step in driver.steps:
        rows |= {new.row: new.token_ids[new.cached_tokens :] for new in step.new_rows}
        for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
            yield rows[row][:count], (rest := rows[row][count:])
            rows[row] = rest


def ask_every_way(asker):
    driver = asker.driver
    outputs = asker.ask([LEAD, WIDE, QUESTION])
    again = asker.ask([LEAD, WIDE, QUESTION, " South?"], [LEAD, WIDE, "!"], [LEAD, WIDE])
    assert again[0].cached_tokens > len(outputs[0].prompt) - 16
    assert driver.sent_images == 1

    batch = ([LEAD * 2], [LEAD, TALL, "or", SMALL, QUESTION], ["A small boat"], [SMALL, WIDE, "?"])
    outputs += asker.ask(*batch, new_tokens=20)
    assert any(step.encodes and step.decode.rows for step in driver.steps)
    assert outputs[2].cached_tokens <= outputs[0].prompt.index(IMAGE)
    assert driver.sent_images == 3

    crowd = ([f"{index}", picture(64, 64, 3 + index), QUESTION] for index in range(9))
    crowded = asker.ask(*crowd, new_tokens=100)
    assert driver.resumptions > 0
    return outputs + again + crowded


def test_there_is_a_tiny_model_and_a_layout_of_every_family():
    families = {family_of(model.config) for model in VISION_MODELS.values()}
    assert families == TOWERS.keys() == LAYOUTS.keys()


@pytest.mark.parametrize("name", QUICK_VISION + SLOW_VISION)
def test_each_family_matches_in_float32(see, checkpoint, name):
    """One image and two, beside text, in chunks smaller than an image, cached and preempted."""
    asker = see(checkpoint(name), costs=FAST_DEVICE)
    assert_greedy_match(Reference(checkpoint(name)), ask_every_way(asker))

    driver = asker.driver
    rows = [new for step in driver.steps for new in step.new_rows]
    resumes = any(s.start < row.cached_tokens < s.end for row in rows for s in row.media)
    cuts = any(chunk[-1] == IMAGE and rest[:1] == [IMAGE] for chunk, rest in chunks_of(driver))
    assert (resumes, cuts) == (name not in BOTH_WAYS,) * 2


@pytest.mark.parametrize(
    "name", ["qwen2.5-vl", "gemma3", "idefics3", "llava-next", *slow("gemma4")]
)
def test_in_bfloat16(see, checkpoint, device, name):
    outputs = ask_every_way(see(checkpoint(name), dtype="bfloat16", costs=FAST_DEVICE))
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, device)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"attention": "paged", "disable_fast_paths": tuple(FastPath)}),
        ("qwen2.5-vl", {"attention": "paged", "disable_fast_paths": tuple(FastPath)}),
        ("qwen2-vl", {"speculate": 4} | ALWAYS_DRAFTS),
        ("gemma3", {"extra_page_count": 8}),  # the fewest that a warm-up gives it
        ("qwen2-vl", {"image_cache_tokens": 160}),
    ],
)
def test_with_other_features_and_with_little_room(see, checkpoint, name, options):
    asker = see(checkpoint(name), **options)
    prompts = [[LEAD, WIDE, TALL, QUESTION], [SMALL, QUESTION], [TALL, "!"], [LEAD, WIDE, "?"]]
    outputs = asker.ask(*prompts, new_tokens=20) + asker.ask(*prompts)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


def test_a_draft_model_guesses_without_the_images(see, checkpoint):
    folder = checkpoint("gemma3")
    outputs = see(folder, draft_model=str(folder), **ALWAYS_DRAFTS).ask([WIDE, QUESTION])
    assert outputs[0].drafted
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
def test_gemma_4s_assistant_drafts_after_images(see, checkpoint, tmp_path):
    folder, assistant = checkpoint("gemma4"), RandomAssistant("tiny-gemma4-moe").save(tmp_path)
    asker = see(folder, draft_model=str(assistant), **ALWAYS_DRAFTS)
    outputs = asker.ask([LEAD, WIDE, TALL, QUESTION], [SMALL, "?"], new_tokens=12)
    assert outputs[0].drafted
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_on_two_shards(checkpoint, name):
    with shard_group(checkpoint(name), 2) as group, group.driver(48, max_prefill_tokens=24) as own:
        asker = Asker(own, checkpoint(name), group.stubs[0].Info(pb.InfoRequest()).vision)
        outputs = ask_every_way(asker)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.parametrize("name", slow("gemma4", "gemma4-small", "mistral3"))
def test_two_images_on_two_shards_and_from_the_cache(checkpoint, name):
    with shard_group(checkpoint(name), 2) as group, group.driver(48, max_prefill_tokens=24) as own:
        asker = Asker(own, checkpoint(name), group.stubs[0].Info(pb.InfoRequest()).vision)
        (first,), (second,) = (asker.ask([WIDE, "or", TALL, end]) for end in (QUESTION, "!"))
    assert second.cached_tokens > len(second.prompt) - 16
    assert_greedy_match(Reference(checkpoint(name)), [first, second])


@pytest.mark.parametrize("name", QUICK_VISION)
def test_a_purple_picture_after_a_yellow_one_equals_its_cold_run(see, checkpoint, name):
    """Wherever in a page the picture begins: at its very end, one token must tell them apart."""
    yellow, purple = (Image.new("RGB", (32, 32), colour) for colour in ("yellow", "purple"))
    warm, cold = see(checkpoint(name)), see(checkpoint(name))
    for lead in ("1" * length for length in range(8, 24)):
        first, second = (warm.ask([lead, one, "?"], new_tokens=2)[0] for one in (yellow, purple))
        (alone,) = cold.ask([lead, purple, "?"], new_tokens=2)
        assert second.cached_tokens <= second.prompt.index(IMAGE)
        assert second.token_ids == alone.token_ids
        assert second.logprobs == pytest.approx(alone.logprobs, abs=1e-5)
        assert second.logprobs != pytest.approx(first.logprobs, abs=1e-3)


@pytest.mark.parametrize("name", ["gemma3", "qwen2.5-vl"])
def test_a_second_question_computes_none_of_the_image(see, checkpoint, name):
    """Wherever in a page it ends."""
    asker, outputs = see(checkpoint(name)), []
    for lead in ("1" * length for length in range(16)):
        asker.ask([lead, WIDE, QUESTION], new_tokens=2)
        request = asker.add([lead, WIDE, "No!"], 3)
        asker.driver.finish_all()
        assert request.sink.cached_tokens >= request.media[0].end
        outputs.append(request.sink)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.parametrize(
    "name", ["idefics3", "smolvlm", "qwen2-vl", "llava-next", *slow("gemma4", "mistral3")]
)
def test_every_size_has_the_tokens_that_transformers_gives_it(see, checkpoint, name):
    asker, sides = see(checkpoint(name)), (1, 7, 16, 31, 32, 33, 49, 64, 65, 131, 199)
    if name == "mistral3":  # transformers would shrink a side of 1 to nothing
        sides = sides[1:]
    for width in sides:
        for height in sides:
            (span,) = asker.add([picture(width, height), "?"], 1).media
            asker.driver.prepare_image(span.item)  # which checks the tiles against the tokens


@pytest.mark.parametrize("name", ["llava", "qwen2-vl", "gemma3"])
def test_an_image_token_that_is_typed_stays_text(see, checkpoint, name):
    asker = see(checkpoint(name))
    typed = asker.choice(["<image>", WIDE, "<image><image>", SMALL, "<image>?"])
    assert typed.prompt_ids.count(IMAGE) == 4 + sum(s.item.token_count for s in typed.media)
    plain = asker.choice(["1", WIDE, "11", SMALL, "1?"])
    assert [span[1:] for span in typed.media] == [span[1:] for span in plain.media]
    output = asker.driver.add(typed.prompt_ids, 3, media=typed.media).sink
    asker.driver.finish_all()
    assert torch.tensor(output.logprobs).isfinite().tolist() == [True] * 3


@pytest.mark.parametrize("skipped", ["visual|lm_head", "lm_head"])
def test_a_w8a8_checkpoint_with_a_plain_tower_or_not(see, checkpoint, tmp_path, skipped):
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize("w8a8-dynamic", checkpoint("qwen2.5-vl"), packed, plain, skipped)
    assert_greedy_match(Reference(plain), see(packed).ask([WIDE, QUESTION], [LEAD, TALL, "?"]))


@pytest.mark.parametrize(
    "name", ["gemma3", "llava-next", "qwen2.5-vl", "gemma4-unified", *slow("mistral3")]
)
def test_a_folder_as_transformers_5_has_it_inside(see, checkpoint, tmp_path, name):
    folder = save_random(name, tmp_path, save_original_format=False)
    path = folder / "preprocessor_config.json"
    nested = {"image_processor": json.loads(path.read_text())}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    path.unlink()
    assert_greedy_match(Reference(checkpoint(name)), see(folder).ask([WIDE, QUESTION]))


def test_a_qwen_config_as_transformers_4_wrote_it(see, checkpoint, tmp_path):
    source = checkpoint("qwen2.5-vl")
    text = json.loads((source / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = {key: value for key, value in text.items() if value is not None} | {
        "model_type": "qwen2_5_vl",
        "text_config": None,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": scaling,
    }
    folder = copy_with(source, tmp_path / "flat", **flat)
    assert_greedy_match(Reference(source), see(folder).ask([WIDE, QUESTION]))


@pytest.mark.parametrize("name", ["gemma4-unified", *slow("gemma4-small", "mistral3", "pixtral")])
def test_a_folder_without_its_towers_files_serves_text(serve, checkpoint, tmp_path, name):
    def drop_tower(tensors):
        for key in [key for key in tensors if "vision" in key]:
            del tensors[key]

    stripped, bare = (shutil.copytree(checkpoint(name), tmp_path / one) for one in "ab")
    change_tensors(stripped, drop_tower)
    (bare / "preprocessor_config.json").unlink()
    for folder, reason in ((stripped, "tower's weights"), (bare, "no preprocessor_config.json")):
        driver = serve(folder)
        assert (driver.model.tier, driver.model.vision) == ("native", None)
        assert reason in driver.model.no_vision_reason
        output = driver.add(list(range(5, 25)), 4).sink
        driver.finish_all()
        assert_greedy_match(Reference(checkpoint(name)), [output])


def test_a_tower_that_cannot_be_served_leaves_the_text_model(serve, checkpoint, tmp_path):
    def drop_tower(tensors):
        for key in [key for key in tensors if "vision_tower" in key]:
            del tensors[key]

    source = checkpoint("gemma3")
    tower = json.loads((source / "config.json").read_text())["vision_config"]
    folders = {
        "lacks the vision tower's weights": change_tensors(
            shutil.copytree(source, tmp_path / "stripped"), drop_tower
        ),
        "sets hidden_act to 'relu'": copy_with(
            source, tmp_path / "relu", vision_config=tower | {"hidden_act": "relu"}
        ),
        "no preprocessor_config.json": checkpoint("seeing-gemma3"),
    }
    for reason, folder in folders.items():
        model = serve(folder).model
        assert (model.tier, model.vision) == ("native", None)
        assert reason in model.no_vision_reason
