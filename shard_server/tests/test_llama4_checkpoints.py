"""Llama 4's multimodal checkpoints: tied, or in FP8 with each expert as three linear layers."""

import json

import pytest

from checkpoints import change_tensors, copy_with
from driving import random_prompts
from matching import Reference, assert_greedy_match
from packers import quantize_stacks
from shard_group import shard_group

PROMPTS = random_prompts([1, 45])


@pytest.fixture
def folders(checkpoint, tmp_path):
    """The quantized model, whose shared experts stay as they are, and its dequantized copy."""
    folders = tmp_path / "packed", tmp_path / "plain"
    quantize_stacks("fp8-channel", checkpoint("seeing-llama4"), *folders, separate=True)
    return folders


def test_separate_fp8_experts_match_beside_a_plain_shared_expert(serve, folders):
    driver = serve(folders[0])
    assert driver.model.decoder.layers[0].mlp.shared_expert is not None
    assert_greedy_match(Reference(folders[1]), driver.generate(PROMPTS, 8))


@pytest.mark.slow
def test_so_they_do_on_two_shards(folders):
    with shard_group(folders[0], 2) as group, group.driver() as driver:
        assert_greedy_match(Reference(folders[1]), driver.generate(PROMPTS, 8))


def test_the_text_config_says_whether_the_head_is_tied(serve, checkpoint, tmp_path):
    source = checkpoint("seeing-llama4")
    text = json.loads((source / "config.json").read_text())["text_config"]
    folder = copy_with(source, tmp_path / "tied", text_config=text | {"tie_word_embeddings": True})
    change_tensors(folder, lambda tensors: tensors.pop("language_model.lm_head.weight"))
    assert_greedy_match(Reference(folder), serve(folder).generate(PROMPTS, 8))
