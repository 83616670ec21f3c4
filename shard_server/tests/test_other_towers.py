"""Towers that run through transformers, against its whole model, from the image's file on."""

import functools
import importlib.util
import shutil
import threading

import pytest
import torch
import transformers

from checkpoints import change_tensors
from driving import FAST_DEVICE
from matching import Reference, assert_greedy_match, assert_half_precision_match
from other_vision_models import OTHER_MODELS, OwnProcessor, ask_over_http, save_other
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import MediaError, PromptTooLongError
from outrider_router.inputs.media.processor_helper import ProcessorHelper
from outrider_runtime.model_processor import ModelProcessor
from outrider_shard.models.vision.transformers.stepping import LayerStepper
from pictures import data_url, markdown, picture
from seeing import Asker
from servers import launched
from shard_group import shard_group

pytestmark = pytest.mark.slow

WIDE, TALL, SMALL = picture(90, 57), picture(41, 100, 1), picture(20, 20, 2)
LEAD, QUESTION = "Salt and black pepper, then? ", " Which boat goes north, and why does it?"
LIMITS = {"page_count": 48, "extra_page_count": 48, "max_prefill_tokens": 24}
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None


# With SDPA, transformers' PaliGemma lets the output of a prompt without pictures see ahead.
reference = functools.partial(Reference, attn_implementation="eager")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_other(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def see(serve, saved):
    def see(name, **options):
        if name == "llama4" and not HAS_TORCHVISION:
            pytest.skip("its processor needs torchvision")
        driver = serve(saved(name), costs=FAST_DEVICE, **LIMITS | options)
        assert driver.model.vision, driver.model.no_vision_reason
        return Asker(driver, saved(name), driver.model.vision.info, OwnProcessor)

    return see


def ask_every_way(asker):
    """One picture and two, beside text, known ones again, and so many that rows are preempted."""
    driver = asker.driver
    outputs = asker.ask([LEAD, WIDE, QUESTION])
    outputs += asker.ask([LEAD, WIDE, QUESTION, " South?"], [LEAD, WIDE, "!"], [LEAD, WIDE])
    assert driver.sent_images == 1
    batch = ([LEAD * 2], [LEAD, TALL, "or", SMALL, QUESTION], ["A small boat"], [SMALL, WIDE, "?"])
    outputs += asker.ask(*batch, [TALL, "?"], new_tokens=20)
    assert any(step.encodes and step.decode.rows for step in driver.steps)
    crowd = ([f"{index}", picture(64, 64, 3 + index), QUESTION] for index in range(9))
    outputs += asker.ask(*crowd, new_tokens=100)
    assert driver.resumptions > 0
    return outputs


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_each_family_matches_in_float32(see, saved, name):
    asker = see(name)
    first, longer, *_ = outputs = ask_every_way(asker)
    assert_greedy_match(reference(saved(name)), outputs)

    steps = asker.driver.steps
    first_chunk = next(step.prefill.token_counts[0] for step in steps if step.prefill.rows)
    if name.startswith("paligemma"):  # its prompt's keys and values depend on the question too
        assert (longer.cached_tokens, first_chunk) == (0, len(first.prompt))
    else:
        span = next(span for step in steps for row in step.new_rows for span in row.media)
        assert longer.cached_tokens >= span.end
        assert span.start < first_chunk < span.end


@pytest.mark.parametrize("name", ["llama4" if HAS_TORCHVISION else "paligemma2"])
def test_from_a_server_whose_router_has_no_torch(saved, name):
    with launched(saved(name), "--dtype", "float32", "--max-batch-total-tokens", 2048) as client:
        outputs = ask_over_http(client, saved(name))
        parts = [{"type": "image_url", "image_url": {"url": data_url(WIDE)}}]
        chat = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        usage = client.ok("/v1/chat/completions", **chat)["usage"]
        tokens = client.ok("/tokenize", inputs=markdown(WIDE, "North?"))
    assert [token["id"] for token in tokens] == outputs[0].prompt
    assert usage["prompt_tokens"] > len(OwnProcessor(saved(name)).of_parts([WIDE])[0])
    assert_greedy_match(reference(saved(name)), outputs)


def test_in_bfloat16(see, saved, device):
    outputs = see("internvl", dtype="bfloat16").ask([WIDE, "?"], [TALL, SMALL], new_tokens=40)
    assert_half_precision_match(saved("internvl"), outputs, torch.bfloat16, device)


@pytest.mark.parametrize("name", ["llava-onevision"])
def test_on_two_shards(saved, name):
    with shard_group(saved(name), 2) as group, group.driver(48, max_prefill_tokens=24) as own:
        asker = Asker(own, saved(name), group.stubs[0].Info(pb.InfoRequest()).vision, OwnProcessor)
        outputs = asker.ask([LEAD, WIDE, QUESTION], [TALL, "or", SMALL, "?"])
        outputs += asker.ask([LEAD, WIDE, "!"])
    assert_greedy_match(reference(saved(name)), outputs)


@pytest.mark.parametrize("name", ["internvl", "llava-onevision"])
def test_pictures_of_odd_sizes(see, saved, name):
    sizes = [(1, 1), (3, 3), (1, 199), (199, 1), (3, 50), (33, 31), (131, 16)]
    outputs = see(name).ask(*([picture(*size), "?"] for size in sizes), new_tokens=2)
    assert_greedy_match(Reference(saved(name)), outputs)


def test_a_prompt_or_a_picture_that_is_too_long_is_refused(see):
    asker = see("paligemma")
    with pytest.raises(PromptTooLongError, match=r"is 512 \(--max-batch-prefill-tokens"):
        asker.choice([WIDE, "1" * 500])
    with pytest.raises(PromptTooLongError, match=r"with images is 128$"):  # its sliding window
        see("paligemma2").choice([WIDE, "1" * 100])
    with pytest.raises(MediaError, match="image 1: a side is over 16384 pixels"):
        asker.choice([picture(16385, 82), "?"])


def _scaled(given):
    return {"inputs_embeds": given["inputs_embeds"] * 1.01}


def _shared_positions(given):
    return {"position_ids": torch.arange(given["inputs_embeds"].shape[1])[None] // 2}


def _one_look_ahead(given):
    sees = torch.ones((given["inputs_embeds"].shape[1],) * 2, dtype=torch.bool).tril()
    sees[9, 10] = True
    return {"attention_mask": sees[None, None]}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_scaled, "does not take the tower's features as they are"),
        (_shared_positions, "positions of their own"),
        (_one_look_ahead, "an attention mask of their own"),
        (lambda given: {"deepstack": [given["inputs_embeds"]]}, "also takes deepstack"),
    ],
)
def test_a_family_that_differs_unseen_is_served_as_text(serve, saved, monkeypatch, change, reason):
    def call(self, **given):
        given |= change(given) if "inputs_embeds" in given else {}
        return torch.nn.Module.__call__(self, **given)

    monkeypatch.setattr(transformers.Qwen2Model, "__call__", call)
    model = serve(saved("internvl")).model
    assert (model.tier, model.vision) == ("native", None)
    assert reason in model.no_vision_reason


def test_a_processor_that_does_not_fit_or_a_missing_weight_leaves_the_text(serve, saved, tmp_path):
    def drop_one(tensors):
        del tensors[next(key for key in tensors if "multi_modal_projector" in key)]

    stripped = change_tensors(shutil.copytree(saved("internvl"), tmp_path / "stripped"), drop_one)
    misfit = shutil.copytree(saved("internvl"), tmp_path / "misfit")
    path = misfit / "processor_config.json"
    path.write_text(path.read_text().replace('"image_seq_length": 16', '"image_seq_length": 15'))
    folders = {"lacks the vision tower's weights": stripped, "do not match": misfit}
    if not HAS_TORCHVISION:
        folders["torchvision"] = saved("llama4")
    for reason, folder in folders.items():
        model = serve(folder).model
        assert (model.tier, model.vision) == ("native", None)
        assert reason in model.no_vision_reason


def test_the_helper_process_gives_the_same_and_outlives_a_kill(saved):
    helper, wanted = ProcessorHelper(saved("internvl")), ModelProcessor(saved("internvl"))
    helper._process.kill()
    found = helper.picture(WIDE, True)
    assert found.text == helper.blank(57, 90, True).text == wanted.picture(WIDE).text
    assert (found.arrays["pixel_values"] == wanted.picture(WIDE).arrays["pixel_values"]).all()
    with pytest.raises(ValueError, match="zero"):
        helper.blank(0, 5, True)


def test_a_call_runs_one_layer_for_each_step_and_can_be_abandoned():
    layers, ran = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(3))), []
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: ran.append(threading.current_thread()))
    steps = LayerStepper(layers, torch.device("cpu")).run(lambda: layers(torch.ones(1)))
    assert [(next(steps), len(ran))[1] for _ in range(2)] == [1, 2]
    steps.close()
    ran[0].join()
    assert len(ran) == 2
