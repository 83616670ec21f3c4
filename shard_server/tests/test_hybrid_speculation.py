"""Drafts on models with a recurrent state, which may take in only the accepted tokens."""

import pytest
import torch

import tiny_tokenizers
from drafting import script_drafts
from driving import ALWAYS_DRAFTS, DRAFTS_THAT_MUST_PAY, FAST_DEVICE, random_prompts
from matching import assert_half_precision_match
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from shard_group import shard_group
from shrinking import save_tiny

SAMPLINGS = [
    {},
    {"temperature": 0.8},
    {},
    {"temperature": 0.7, "top_k": 9, "presence_penalty": 0.1},
]
TIGHT = {"page_count": 14, "costs": FAST_DEVICE}
slow = pytest.mark.slow


def two_turns(driver, samplings=SAMPLINGS):
    """Requests arrive beside running ones, and their second turns go on from their outputs."""
    prompts, outputs = random_prompts([3, 16, 29, 47]), []
    for new_tokens in (52, 12):
        for seed, (prompt, fields) in enumerate(zip(prompts, samplings, strict=True)):
            outputs.append(driver.add(prompt, new_tokens, pb.Sampling(seed=seed, **fields)).sink)
            driver.schedule() and driver.update()
        driver.finish_all()
        prompts = [[*output.text, 7] for output in reversed(outputs)]
    return outputs


def assert_some_drafts_were_rejected(outputs):
    assert 30 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs) - 30


def assert_a_turn_resumed_from_a_commit(outputs):
    pairs = zip(reversed(outputs[:4]), outputs[4:], strict=True)
    assert any(second.cached_tokens > len(first.prompt) for first, second in pairs)


@pytest.mark.parametrize(
    "name",
    ["tiny-qwen3.5", "tiny-nemotron-h"]
    + [
        pytest.param(f"tiny-{name}", marks=slow)
        for name in (
            "qwen3-next",
            "kimi-linear",
            "qwen4-moe",
            "jamba",
            "mamba2",
            "falcon-h1",
            "lfm2",
        )
    ],
)
def test_the_outputs_are_the_same_with_cache_hits_and_preemption(serve, checkpoint, name):
    expected = two_turns(serve(checkpoint(name), speculate=0))
    driver = serve(checkpoint(name), speculate=4, **TIGHT, **ALWAYS_DRAFTS)
    outputs = two_turns(script_drafts(driver, expected))
    for output, plain in zip(outputs, expected, strict=True):
        assert output.token_ids == plain.token_ids
        assert output.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert_some_drafts_were_rejected(outputs)
    assert_a_turn_resumed_from_a_commit(outputs)
    assert driver.resumptions > 0
    assert any(step.prefill.rows and step.decode.draft_tokens for step in driver.steps)


@slow
@pytest.mark.parametrize("name", ["tiny-qwen3.5", "tiny-qwen4-moe", "tiny-jamba"])
def test_the_most_drafts_change_no_bit(serve, checkpoint, name):
    settings = {"dtype": "bfloat16", "deterministic": True}
    expected = two_turns(serve(checkpoint(name), speculate=0, **settings))
    costs = [
        pb.DraftCost(draft_tokens=count, rows=[16], seconds=[seconds])
        for count, seconds in ((0, 2e-3), (15, 1e-3))
    ]
    driver = serve(checkpoint(name), speculate=15, draft_costs=costs, **settings)
    outputs = two_turns(script_drafts(driver, expected))
    assert [(o.token_ids, o.logprobs) for o in outputs] == [
        (o.token_ids, o.logprobs) for o in expected
    ]
    assert_some_drafts_were_rejected(outputs)
    assert_a_turn_resumed_from_a_commit(outputs)


@slow
def test_a_committed_checkpoint_comes_back_from_the_host_cache(serve, checkpoint):
    def run(driver):
        outputs = [driver.generate([one], 70)[0] for one in random_prompts([20] * 4)]
        return outputs + driver.generate([[*outputs[0].text, 7]], 8)

    folder, small = checkpoint("tiny-qwen3.5"), {"page_count": 12, "extra_page_count": 6}
    expected = run(serve(folder, speculate=0))
    driver = serve(folder, speculate=4, host_page_counts=(64, 64), **small, **ALWAYS_DRAFTS)
    outputs = run(script_drafts(driver, expected))
    assert [output.token_ids for output in outputs] == [output.token_ids for output in expected]
    assert outputs[-1].logprobs == pytest.approx(expected[-1].logprobs, abs=1e-4)
    assert driver.loaded_pages
    assert outputs[-1].cached_tokens > 20
    assert_some_drafts_were_rejected(outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu-qwen3.5", "gpu-nemotron-h", "gpu-kimi-linear"])
def test_it_matches_transformers_in_bfloat16(serve, checkpoint, device, name):
    """Rounding may part a row from its script, whose drafts are then all wrong."""
    folder, greedy = checkpoint(name), [{}] * 4
    driver = serve(folder, dtype="bfloat16", speculate=4, **TIGHT, **DRAFTS_THAT_MUST_PAY)
    known = two_turns(driver, greedy)
    driver = serve(folder, dtype="bfloat16", speculate=4, **TIGHT, **ALWAYS_DRAFTS)
    outputs = two_turns(script_drafts(driver, known), greedy)
    assert sum(output.accepted for output in outputs) > 10
    assert_half_precision_match(folder, known + outputs, torch.bfloat16, device)


@slow
def test_two_shards_commit_alike(checkpoint):
    folder, loop = checkpoint("tiny-qwen3.5"), pb.Sampling(logit_bias={7: 7.0, 8: 7.0, 9: 6.0})
    prompts, outputs = random_prompts([5, 30]), []
    with shard_group(folder, 2, "--speculate", 4) as group:
        for options in ({"draft_costs": ()}, ALWAYS_DRAFTS):
            with group.driver(**options) as driver:
                outputs.append(driver.generate(prompts, 60, loop))
    for plain, output in zip(*outputs, strict=True):
        assert plain.drafted == 0 < output.accepted < output.drafted
        assert output.token_ids == plain.token_ids
        assert output.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@slow
def test_transformers_recurrent_layers_are_served_without_drafts(serve, tmp_path, caplog):
    save_tiny("olmo_hybrid", tmp_path)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path)
    driver = serve(tmp_path, model_tier="transformers-paged", speculate=4)
    assert driver.model.draft_tokens == 0
    assert "no speculation: transformers' recurrent layers" in caplog.text


def test_a_hybrid_is_refused_as_a_draft_model(serve, checkpoint):
    with pytest.raises(StartupError, match=r"--draft-model: its recurrent state"):
        serve(checkpoint("tiny-qwen3"), draft_model=str(checkpoint("tiny-qwen3.5")))
