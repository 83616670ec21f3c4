"""Llama 4 as its FP8 checkpoints have it: each expert as three linear layers."""

import pytest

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
