"""Qwen3-VL, and the hybrids that share its tower, against transformers."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig

from checkpoints import change_tensors, copy_with
from driving import ALWAYS_DRAFTS, FAST_DEVICE
from matching import Reference, assert_greedy_match, assert_half_precision_match
from mtp_heads import RandomMTP
from outrider_kernels.ops import reference
from outrider_proto import generate_pb2 as pb
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures.qwen.qwen3_vl import Qwen3VLTextModel
from packers import quantize_fp8_blocks
from pictures import picture
from seeing import Asker
from shard_group import shard_group
from vision_models import IMAGE, QWEN3_VISION

WIDE, TALL, SMALL = picture(90, 57), picture(41, 100, 1), picture(20, 20, 2)
LEAD, QUESTION = "Salt and black pepper, then? ", " Which boat goes north, and why does it?"
PAGE_TOKENS = 16
slow = pytest.mark.slow


@pytest.fixture
def see(serve):
    def see(folder, **options):
        limits = {"page_count": 96, "extra_page_count": 48, "max_prefill_tokens": 23}
        driver = serve(folder, **limits | options)
        return Asker(driver, folder, driver.model.vision.info)

    return see


def ask_every_way(asker):
    """Several pictures beside text, in chunks smaller than one, and then from the cache."""
    outputs = asker.ask([LEAD, WIDE, "or", TALL, QUESTION], ["A small boat"], [SMALL, "?"])
    (again,) = asker.ask([LEAD, WIDE, "or", TALL, "No!"])
    assert again.prompt[again.cached_tokens :].count(IMAGE) < PAGE_TOKENS
    assert asker.driver.sent_images == 3
    return [*outputs, again]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3-vl" else slow) for name in QWEN3_VISION]
)
def test_each_family_matches_in_float32(see, checkpoint, name):
    outputs = ask_every_way(see(checkpoint(name), costs=FAST_DEVICE))
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5"])
def test_in_bfloat16(see, checkpoint, device, name):
    outputs = ask_every_way(see(checkpoint(name), dtype="bfloat16"))
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, device)


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen3.5-moe", ()), ("qwen3-vl", ()), ("qwen3-vl-moe", ("--pipeline-parallel-size", 2))],
)
def test_on_two_shards(checkpoint, name, flags):
    folder, limits = checkpoint(name), {"max_prefill_tokens": 23}
    with shard_group(folder, 2, *flags) as group, group.driver(96, **limits) as driver:
        outputs = ask_every_way(Asker(driver, folder, group.stubs[1].Info(pb.InfoRequest()).vision))
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.parametrize("stage", [0, 1])
def test_every_stage_refuses_pictures_if_the_first_is_too_short_for_deepstack(checkpoint, stage):
    config = AutoConfig.from_pretrained(checkpoint("qwen3-vl"))
    config.text_config.tie_word_embeddings = False
    ranks = ParallelState(pp_rank=stage, pp_size=2)
    build = BuildContext(reference, torch.float32, torch.device("cpu"), ranks, max_positions=16)
    model = Qwen3VLTextModel(config.text_config, build)
    model.check_vision({"deepstack_visual_indexes": [1]})
    with pytest.raises(UnsupportedError, match="lower --pipeline-parallel-size"):
        model.check_vision(config.vision_config.to_dict())


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen4"])
def test_a_hybrid_resumes_after_its_picture_with_drafts_on(see, checkpoint, tmp_path, name):
    folder = RandomMTP(f"tiny-{name}").add_to(checkpoint(name), tmp_path / "mtp")
    warm, outputs = see(folder, speculate=4, **ALWAYS_DRAFTS), []
    cold = see(folder, speculate=0, prefix_caching=False)
    assert warm.driver.model.drafter_name == "mtp"
    for lead in ("1" * length for length in (1, 6, 11, 16)):
        (first,) = warm.ask([lead, WIDE, QUESTION * 2])
        end = len(first.prompt) - first.prompt[::-1].index(IMAGE)
        # One goes on from the first question, and one differs at once.
        prompts = [lead, WIDE, QUESTION[:30], "South?"], [lead, WIDE, "No!"]
        later, other = warm.ask(*prompts, new_tokens=12)
        assert later.cached_tokens >= end
        assert other.cached_tokens >= end // PAGE_TOKENS * PAGE_TOKENS
        expected = cold.ask(*prompts, new_tokens=12)
        assert [later.token_ids, other.token_ids] == [one.token_ids for one in expected]
        outputs += [later, other]
    assert warm.driver.sent_images == 1
    assert all(output.drafted for output in outputs)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
def test_a_block_of_sparse_attention_may_begin_in_a_picture_and_end_in_the_answer(see, checkpoint):
    asker = see(checkpoint("qwen4"), speculate=4, **ALWAYS_DRAFTS)
    outputs = asker.ask(*(["1" * length, WIDE] for length in range(4)), new_tokens=20)
    assert_greedy_match(Reference(checkpoint("qwen4")), outputs)


@slow
@pytest.mark.parametrize("kept", ["visual", r"patch_embed|pos_embed"])
def test_fp8_with_the_experts_transposed_as_qwen_publishes_them(see, checkpoint, tmp_path, kept):
    def transpose(tensors):
        for key in filter(re.compile(r"experts\.").search, list(tensors)):
            tensors[key] = tensors[key].mT.contiguous()

    packed, plain = tmp_path / "packed", tmp_path / "plain"
    skipped = rf"{kept}|embed_tokens|lm_head|\.gate$"
    quantize_fp8_blocks(checkpoint("even-qwen3-vl-moe"), packed, plain, skipped)
    expected = Reference(shutil.copytree(plain, tmp_path / "reference"))
    for folder in (packed, plain):
        asker = see(change_tensors(folder, transpose))
        assert_greedy_match(expected, asker.ask([LEAD, WIDE, "?"]))


@slow
def test_text_is_served_where_pictures_cannot_be(serve, checkpoint, tmp_path):
    def drop_tower(tensors):
        for key in [key for key in tensors if "visual" in key]:
            del tensors[key]

    source = checkpoint("qwen3.5")
    text = json.loads((source / "config.json").read_text())["text_config"]
    text["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    folders = {
        "lacks the vision tower's weights": change_tensors(
            shutil.copytree(source, tmp_path / "stripped"), drop_tower
        ),
        "no preprocessor_config.json": checkpoint("seeing-qwen3.5"),
        "cannot be scaled by 'dynamic'": copy_with(source, tmp_path / "dynamic", text_config=text),
    }
    assert serve(source, max_images=0).model.vision is None
    for reason, folder in folders.items():
        driver = serve(folder)
        assert (driver.model.tier, driver.model.vision) == ("native", None)
        assert reason in driver.model.no_vision_reason
        assert len(driver.generate([[5, 6, 7]], 3)[0].token_ids) == 3
