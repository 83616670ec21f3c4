"""Models that take video against transformers, from the video's file on."""

import pytest
import torch

from clips import clip, scenes
from driving import FAST_DEVICE
from matching import Reference, assert_greedy_match
from other_vision_models import save_other
from outrider_proto import generate_pb2 as pb
from pictures import Clip, picture
from seeing import Asker
from shard_group import shard_group
from watching import VideoProcessor, with_video

LONG = Clip("video", clip(scenes(37, 56, 40), 7))
SHORT = Clip("video", clip(scenes(5, 24, 48, 1), 2))
LEAD, QUESTION = "Salt and black pepper, then? ", " Which boat goes north, and why does it?"
SLOW_FAMILIES = ("qwen2-vl", "smolvlm", "idefics3", "qwen3-vl", "qwen3.5", "qwen4-exp")
FAMILIES = [
    "qwen2.5-vl",
    *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_FAMILIES),
]


def ask_every_way(driver, folder, info, other=SHORT):
    """Chunked within a video, from the prefix cache and the encoder's, and beside other items."""
    asker = Asker(driver, folder, info, VideoProcessor)
    outputs = asker.ask([LEAD, LONG, QUESTION])
    outputs += asker.ask([LEAD, LONG, QUESTION, " South?"], ["A boat", LONG, "?"])
    assert outputs[1].cached_tokens > len(outputs[0].prompt) - 16
    assert driver.sent_images == 1
    return outputs + asker.ask([other, "or", picture(41, 30), LONG, QUESTION], [LEAD * 2])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_in_float32(serve, checkpoint, tmp_path, name):
    folder = with_video(checkpoint(name), tmp_path / name)
    driver = serve(folder, page_count=160, max_prefill_tokens=24, costs=FAST_DEVICE)
    outputs = ask_every_way(driver, folder, driver.model.vision.info)
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
def test_llava_onevision_matches_in_float32(serve, tmp_path):
    """Its frames take two batches. transformers takes only videos that have as many frames."""
    folder = with_video(save_other("llava-onevision", tmp_path / "plain"), tmp_path / "model")
    driver = serve(folder, page_count=160, max_prefill_tokens=24, costs=FAST_DEVICE)
    other = Clip("video", clip(scenes(12, 24, 48, 1)))
    outputs = ask_every_way(driver, folder, driver.model.vision.info, other)
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "smolvlm", "qwen3-vl", "llava-onevision"])
@pytest.mark.slow
def test_the_warm_ups_video_is_encoded_in_the_steps_that_it_is_charged_for(
    serve, checkpoint, tmp_path, name
):
    folder = save_other(name, tmp_path) if name == "llava-onevision" else checkpoint(name)
    encoder = serve(folder).model.vision.tower
    item = encoder.largest("video", 45)
    with torch.inference_mode():
        assert len(list(encoder.encode(item))) == len(encoder.costs(item))


@pytest.mark.slow
def test_on_two_shards(checkpoint, tmp_path):
    folder = with_video(checkpoint("qwen2.5-vl"), tmp_path / "model")
    with shard_group(folder, 2) as group, group.driver(160, max_prefill_tokens=24) as driver:
        outputs = ask_every_way(driver, folder, group.stubs[0].Info(pb.InfoRequest()).vision)
    assert_greedy_match(Reference(folder), outputs)
