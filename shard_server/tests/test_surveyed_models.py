"""One model of the survey for each means by which the paged tier serves transformers' code."""

import pytest
import torch

import comparing
import tiny_tokenizers
from checkpoints import copy_with
from driving import random_prompts
from every_way import LIMITS, run_every_way
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_runtime.errors import StartupError
from shrinking import save_tiny

SLOW = [
    *("roberta", "xglm", "roformer", "whisper"),  # positions
    *("mpt", "openai-gpt", "big_bird", "xlm"),  # attention of their own
    "mimo_v2_flash",  # sinks
    *("zaya", "zamba2"),  # recurrent layers
]


@pytest.mark.parametrize(
    "name",
    [
        "bart",
        "gpt_neo",
        "bloom",
        "lfm3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW),
    ],
)
def test_it_matches_on_the_paged_tier(tmp_path, name):
    save_tiny(name, tmp_path)
    model = comparing.load(tmp_path)
    assert model.tier == "transformers-paged", model.tier_reason
    assert comparing.CachedReference(tmp_path).mismatch(comparing.serve(model)) is None


@pytest.mark.slow
def test_recurrent_layers_match_on_our_state_pages(serve, tmp_path):
    save_tiny("olmo_hybrid", tmp_path / "short")
    folder = copy_with(tmp_path / "short", tmp_path / "long", max_position_embeddings=1024)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    driver = serve(folder, model_tier="transformers-paged", **LIMITS)
    assert_greedy_match(Reference(folder), run_every_way(driver))


@pytest.mark.slow
def test_a_recurrence_that_starts_anew_at_each_chunk_is_not_paged(serve, tmp_path):
    save_tiny("zamba", tmp_path)
    with pytest.raises(StartupError, match="cannot go on from a saved state"):
        serve(tmp_path, dtype="bfloat16", model_tier="transformers-paged")


def test_the_comparison_notices_a_window_that_is_one_token_too_long(tmp_path):
    save_tiny("gpt_neo", tmp_path / "right")
    wrong = comparing.load(copy_with(tmp_path / "right", tmp_path / "wrong", window_size=22))
    assert "off by" in comparing.CachedReference(tmp_path / "right").mismatch(
        comparing.serve(wrong)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_alibi_matches_at_positions_that_16_bits_cannot_hold(serve, checkpoint, device, dtype):
    folder = checkpoint("tiny-bloom")
    limits = {"page_count": 160, "max_total_tokens": 2400, "max_prefill_tokens": 512}
    driver = serve(folder, dtype=dtype, model_tier="transformers-paged", **limits)
    outputs = driver.generate(random_prompts([2290, 30]), 20)
    if dtype == "float32":
        assert_greedy_match(Reference(folder), outputs)
    else:
        assert_half_precision_match(folder, outputs, getattr(torch, dtype), device)


def test_the_context_leaves_out_the_rows_before_the_first_position(serve, checkpoint):
    assert serve(checkpoint("tiny-roberta")).model.traits.max_positions == 2048 - 1


@pytest.mark.slow
def test_logits_that_depend_on_the_length_of_the_text_are_refused(tmp_path):
    save_tiny("prophetnet", tmp_path)
    with pytest.raises(StartupError, match="see later ones"):
        comparing.load(tmp_path)
