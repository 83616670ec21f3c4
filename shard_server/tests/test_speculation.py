"""With each drafter, a request gets the tokens and logprobs that it gets without."""

import json
from functools import partial

import pytest
import torch
from llguidance import LLParserLimits
from safetensors.torch import load_file, save_file

import tiny_tokenizers
from checkpoints import copy_with
from driving import ALWAYS_DRAFTS, DRAFTS_THAT_MUST_PAY, FAST_DEVICE, random_prompts
from instruction_sets import require
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import from_regex, serialize_grammar
from outrider_runtime.errors import StartupError
from outrider_shard.speculation.acceptance import Acceptance
from tiny_tokenizers import EOS

LOOP = {7: 7.0, 8: 7.0, 9: 6.0}  # keeps the output repeating itself
PLAIN = [{}, {}, {"temperature": 0.05}, {"temperature": 0.4}, {"temperature": 1.0}, {}]
FEATURES = [
    {"temperature": 0.3, "presence_penalty": 0.1, "top_logprobs": 1},
    {"temperature": 0.7, "logit_bias": LOOP, "top_k": 3, "top_logprobs": 2},
    {"logit_bias": LOOP, "repetition_penalty": 1.1, "frequency_penalty": 0.02},
    {"logit_bias": LOOP, "dry": pb.Dry(multiplier=0.3, base=1.2, allowed_length=3)},
    {"temperature": 1.0, "grammar": serialize_grammar(from_regex("(1234[56];){30}"))},
    {"temperature": 0.5, "top_p": 0.8, "watermark": pb.Watermark(gamma=0.5, delta=2)},
    {"logit_bias": LOOP | {EOS: 20.0}, "min_tokens": 23, "end_token_ids": [EOS]},
    {"logit_bias": LOOP, "banned_sequences": [pb.TokenIds(ids=[7, 7, 7, 7])]}
    | {"allowed_token_ids": list(LOOP), "raw_logprobs": True, "top_logprobs": 2},
]


def changed(source, folder, change, **config):
    copy_with(source, folder, **config)
    weights = load_file(source / "model.safetensors")
    save_file({name: change(name, w) for name, w in weights.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(params=["n-grams", "a similar model"])
def drafter(request, checkpoint, tmp_path):
    def settings(name):
        if request.param == "n-grams":
            return {"speculate": 4}
        torch.manual_seed(0)
        noisy = lambda _, weight: weight * (1 + 0.03 * torch.randn_like(weight))  # noqa: E731
        return {"draft_model": str(changed(checkpoint(name), tmp_path / "draft", noisy))}

    return settings


def run(driver, samplings):
    """They arrive one by one, and a second wave goes on from the first one's outputs."""
    prompts, outputs = random_prompts(range(3, 60, 8)[: len(samplings)]), []
    for wave in range(2):
        for seed, (prompt, fields) in enumerate(zip(prompts, samplings, strict=True)):
            sampling = pb.Sampling(seed=seed, **fields)
            outputs.append(driver.add(prompt, 61 - 30 * wave, sampling, 70 - 5 * seed).sink)
            for _ in range(3 * driver.top_up(2)):
                driver.top_up(2) and driver.update()
        driver.finish_all()
        prompts = [output.prompt + output.token_ids for output in reversed(outputs)]
    return outputs


def assert_same(outputs, expected):
    assert [o.token_ids for o in outputs] == [o.token_ids for o in expected]
    for output, plain in zip(outputs, expected, strict=True):
        assert output.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        ours, theirs = (
            [list(top.token_ids) for extras in one.extras for top in extras.top][
                : len(one.token_ids)
            ]
            for one in (output, plain)
        )
        assert ours == theirs


def acceptance(outputs):
    return sum(output.accepted for output in outputs) / sum(output.drafted for output in outputs)


@pytest.mark.parametrize("samplings", [PLAIN, FEATURES], ids=["plain", "features"])
@pytest.mark.parametrize(
    "drafts", [ALWAYS_DRAFTS, DRAFTS_THAT_MUST_PAY], ids=["always", "if paying"]
)
def test_the_outputs_are_the_same(serve, checkpoint, drafter, samplings, drafts):
    folder = checkpoint("tiny-qwen3")
    driver = serve(folder, page_count=10, costs=FAST_DEVICE, **drafts, **drafter("tiny-qwen3"))
    outputs = run(driver, samplings)
    assert_same(outputs, run(serve(folder), samplings))
    assert 30 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs) - 30
    assert driver.resumptions > 0
    assert any(output.cached_tokens for output in outputs)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gpt2", "tiny-granite"])
@pytest.mark.parametrize("disabled", [(), tuple(FastPath)], ids=["fast paths", "fallbacks"])
def test_each_family_matches_transformers(serve, checkpoint, drafter, name, disabled):
    driver = serve(checkpoint(name), disable_fast_paths=disabled, **ALWAYS_DRAFTS, **drafter(name))
    outputs = driver.generate(random_prompts([1, 16, 30, 45, 7]), 30)
    outputs += driver.generate(random_prompts([9, 20], seed=1), 30)
    assert_greedy_match(Reference(checkpoint(name)), outputs)
    assert all(output.drafted for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("disabled", [(), tuple(FastPath)], ids=["fast paths", "fallbacks"])
def test_it_matches_in_bfloat16(serve, checkpoint, device, drafter, disabled):
    settings = {"dtype": "bfloat16", "disable_fast_paths": disabled, **drafter("gpu-qwen3")}
    driver = serve(checkpoint("gpu-qwen3"), costs=FAST_DEVICE, **DRAFTS_THAT_MUST_PAY, **settings)
    outputs = run(driver, [{}] * 6)
    assert acceptance(outputs) > 0.05
    assert_half_precision_match(checkpoint("gpu-qwen3"), outputs, torch.bfloat16, device)


def test_the_hosts_lengths_may_lag_a_pass_while_rows_change_hands(
    serve, checkpoint, device, monkeypatch
):
    """As they do on a GPU. They must never be too high, and must catch up."""
    catch_up, gaps = Acceptance.sync_lengths, set()

    def lagging(self):
        self._lag = 1
        catch_up(self)
        input_batch = self._input_batch
        gaps.update(
            (input_batch.computed_tokens.cpu().numpy() - input_batch.computed_tokens_host).tolist()
        )

    if device.type == "cpu":
        require(FastPath.AVX2)
    folder = checkpoint("tiny-llama")
    expected = run(serve(folder), PLAIN[:4] + FEATURES[:2])
    monkeypatch.setattr(Acceptance, "sync_lengths", lagging)
    driver = serve(folder, page_count=13, draft_model=str(folder), **ALWAYS_DRAFTS)
    forward, run_model = driver.runner._forward, driver.runner._forward.run_model

    def run_and_check(batch):  # sparse attention reads no key beyond it
        assert batch.max_kv_count is None or batch.max_kv_count > batch.tokens.positions.max()
        return run_model(batch)

    forward.run_model = run_and_check
    assert_same(run(driver, PLAIN[:4] + FEATURES[:2]), expected)
    assert (min(gaps), max(gaps)) == (0, 4)


def test_a_model_that_drafts_for_itself_is_always_right(serve, checkpoint):
    """So its KV is whole after chunks, cache hits, preemption and passes without drafts."""
    folder = checkpoint("tiny-llama")
    driver = serve(folder, page_count=13, draft_model=str(folder), **ALWAYS_DRAFTS)
    outputs = run(driver, PLAIN)
    assert acceptance(outputs) == 1
    assert driver.resumptions > 0
    assert any(output.cached_tokens for output in outputs)


def test_ngrams_come_from_the_prompt_and_from_passes_of_every_kind(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"), speculate=4, max_prefill_tokens=7, **ALWAYS_DRAFTS)
    text = "0123456789" * 8
    sampling = pb.Sampling(grammar=serialize_grammar(from_regex(text)))
    output = driver.add(tiny_tokenizers.byte_level().encode(text[:10]).ids, 75, sampling).sink
    for seed in range(4):
        for _ in range(4):
            driver.schedule(), driver.update()
        driver.add(*random_prompts([30], seed), 1)
    driver.finish_all()
    assert output.accepted == output.drafted > 30


@pytest.mark.parametrize("smaller", ["draft", "target"])
def test_the_vocabularies_may_be_padded_differently(serve, checkpoint, tmp_path, smaller):
    whole = checkpoint("tiny-qwen3")
    cut = changed(
        whole, tmp_path / "cut", lambda n, w: w[:400] if "embed" in n else w, vocab_size=400
    )
    target, draft = (whole, cut) if smaller == "draft" else (cut, whole)
    prompts = random_prompts([20, 33], vocab_size=500 if smaller == "draft" else 400)
    outputs = serve(target, draft_model=str(draft), **ALWAYS_DRAFTS).generate(prompts, 40)
    assert_greedy_match(Reference(target), outputs)


def test_a_draft_model_with_a_shorter_context_goes_on_guessing(serve, checkpoint, tmp_path):
    short = copy_with(checkpoint("tiny-qwen3"), tmp_path / "short", max_position_embeddings=16)
    driver = serve(checkpoint("tiny-qwen3"), draft_model=str(short), **ALWAYS_DRAFTS)
    assert acceptance(driver.generate(random_prompts([20]), 20)) == 1


def test_a_draft_model_that_cannot_serve_is_refused(serve, checkpoint, tmp_path):
    other = copy_with(checkpoint("tiny-qwen3"), tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    for draft, cause in [
        (other, "another vocabulary .* 2 of its own"),
        (checkpoint("tiny-gpt2"), "fewer positions than the model's 2048"),
        (tmp_path, "has no config.json"),
    ]:
        with pytest.raises(StartupError, match=f"--draft-model: .*{cause}"):
            serve(checkpoint("tiny-llama"), draft_model=str(draft))


def test_a_dead_end_among_drafts_comes_after_as_many_tokens(serve, checkpoint, monkeypatch):
    few_states = partial(LLParserLimits, max_lexer_states=60)
    monkeypatch.setattr("outrider_shard.sampling.grammar.LLParserLimits", few_states)
    sampling = pb.Sampling(grammar=serialize_grammar(from_regex("[01]{200}")))

    def dead_end(**options):
        driver = serve(checkpoint("tiny-llama"), **options)
        output = driver.add([7, 8], 100, sampling).sink
        while not output.extras:
            first = len(output.token_ids)
            driver.schedule(), driver.update()
        return first + output.extras[0].tokens_before_error

    assert dead_end(speculate=4, costs=FAST_DEVICE, **ALWAYS_DRAFTS) == dead_end()
