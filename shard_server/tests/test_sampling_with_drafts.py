"""Every logits processor gives the same bits with drafts as without, and waits only if it must."""

import random
from collections import Counter

import pytest
import torch

import tiny_tokenizers
from checkpoints import VOCAB_SIZE
from driving import ALWAYS_DRAFTS, FAST_DEVICE, draft_costs, random_prompts
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import (
    from_json_schema,
    from_lark,
    from_regex,
    serialize_grammar,
)
from outrider_shard.runner import model_runner
from outrider_shard.sampling.graph_masks import MaskBuffer
from outrider_shard.sampling.host_tokens import TokensInFlight
from outrider_shard.sampling.processing import PassSampler
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.drafter import Drafter
from shard_group import shard_group
from tiny_tokenizers import EOS

FOUR_DRAFTS = {"speculate": 4, "draft_costs": draft_costs({0: 9e-3, 4: 1e-3})}
LOOP = {7: 7.0, 8: 7.0, 9: 6.0, 20: 6.0}  # keeps the output repeating itself
SCHEMA = {
    "type": "object",
    "properties": {"is_ready": {"type": "boolean"}, "surname": {"type": "string", "maxLength": 6}},
    "required": ["is_ready", "surname"],
    "additionalProperties": False,
}


def grammar(part):
    return {"grammar": serialize_grammar(part)}


def ids(*token_ids):
    return pb.TokenIds(ids=token_ids)


IN_GRAPHS = [
    {"top_k": 5},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"repetition_penalty": 0.6},
    {"frequency_penalty": -0.4},
    {"presence_penalty": -3},
    {"tgi_frequency_penalty": -2},
]
ON_THE_DEVICE = [
    {"typical_p": 0.5},
    {"logit_bias": LOOP},
    {"logit_bias": LOOP, "dry": pb.Dry(multiplier=0.8, base=1.5, allowed_length=1, window=20)},
    {"logit_bias": LOOP, "min_tokens": 11, "end_token_ids": [7, 8]},
    {"allowed_token_ids": range(5, 90)},
    {"top_logprobs": 3},
    {"raw_logprobs": True, "top_logprobs": 2},
    {"raw_logprobs": True, "logprob_token_ids": [7, 300]},
]
ON_THE_HOST = [
    {"watermark": pb.Watermark(gamma=0.3, delta=4)},
    {"logit_bias": LOOP, "banned_sequences": [ids(7, 8), ids(8, 8, 7), ids(9)]},
    {"thinking_budget": pb.ThinkingBudget(max_tokens=9, forced_ids=[30, 31, 32])},
    grammar(from_json_schema(SCHEMA)),
    grammar(from_regex("([a-f]{2}-[0-9]; )+")),
    grammar(from_lark('start: (word "!?")+\nword[max_tokens=3]: /[a-z]+/')),  # has no rollback
]
FEATURES = IN_GRAPHS + ON_THE_DEVICE + ON_THE_HOST
MODELS = [
    pytest.param("tiny-llama", "float32", id="tiny"),
    pytest.param("gpu-qwen3", "bfloat16", id="gpu", marks=pytest.mark.gpu),
]


class Oracle(Drafter):
    """Knows each request's text, by its seed, and gets a share of the tokens wrong."""

    def __init__(self, input_batch, texts, wrong_share):
        self._input_batch, self._texts, self._wrong_share = input_batch, texts, wrong_share
        self._seeds, self._draw = {}, random.Random(0)

    def apply(self, step):
        self._seeds |= {new.row: new.sampling.seed for new in step.new_rows}

    def propose(self, batch, size):
        positions, draw = self._input_batch.computed_tokens.tolist(), self._draw
        for drafts, row in zip(self._input_batch.drafts, batch.decoding.tolist(), strict=False):
            text = self._texts[self._seeds[row]]
            right = [*text[positions[row] + 1 :], *[EOS] * 4][: batch.draft_tokens]
            guesses = [
                t if draw.random() >= self._wrong_share else draw.choice(text) for t in right
            ]
            drafts[: len(guesses)] = torch.tensor(guesses)


def use_oracle(monkeypatch, outputs, wrong_share):
    texts = [output.text for output in outputs]
    new = lambda _, input_batch, *__: Oracle(input_batch, texts, wrong_share)  # noqa: E731
    monkeypatch.setattr(model_runner, "drafter_for", new)


def run(driver, settings, new_tokens=30):
    """They arrive one by one, so that rows change hands and drafts meet prompts."""
    outputs = []
    for seed, (prompt, fields) in enumerate(
        zip(random_prompts([11] * len(settings)), settings, strict=True)
    ):
        sampling = pb.Sampling(**{"temperature": 0.8, "seed": seed} | fields)
        outputs.append(driver.add(prompt, new_tokens, sampling).sink)
        for _ in range(3):
            driver.top_up(2) and driver.update()
    driver.finish_all()
    return outputs


def bits(output):
    tops = [top for extras in output.extras for top in extras.top]
    return output.token_ids, output.logprobs, tops[: len(output.token_ids)]


def check_same_bits(serve, folder, monkeypatch, settings, dtype="float32"):
    options = {"deterministic": True, "dtype": dtype, "costs": FAST_DEVICE, "page_count": 9}
    expected = run(serve(folder, **options), settings)
    use_oracle(monkeypatch, expected, wrong_share=0.2)
    outputs = run(serve(folder, speculate=4, **options, **ALWAYS_DRAFTS), settings)
    for output, plain, fields in zip(outputs, expected, settings, strict=True):
        assert bits(output) == bits(plain), fields
    assert sum(0 < output.accepted < output.drafted for output in outputs) > 0.8 * len(outputs)


@pytest.mark.parametrize(
    "settings", [IN_GRAPHS, ON_THE_DEVICE + ON_THE_HOST], ids=["in graphs", "others"]
)
@pytest.mark.parametrize(("name", "dtype"), MODELS)
def test_each_processor_gives_the_same_bits(serve, checkpoint, monkeypatch, settings, name, dtype):
    check_same_bits(serve, checkpoint(name), monkeypatch, [*settings, {}], dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_processors_gives_the_same_bits(serve, checkpoint, monkeypatch, seed):
    draw, settings = random.Random(seed), []
    monkeypatch.setattr(
        "outrider_shard.sampling.sampler._ROWS_PER_CHUNK", draw.choice([3, 10, 128])
    )
    for _ in range(16):
        fields = {"temperature": draw.choice([0, 0.5, 1.3])}
        for feature in draw.sample(FEATURES, draw.randrange(6)):
            fields |= feature
        if "grammar" in fields:
            fields.pop("allowed_token_ids", None)  # together they may leave no token
        settings.append(fields)
    check_same_bits(serve, checkpoint("tiny-llama"), monkeypatch, settings)


@pytest.mark.parametrize("options", [{}, FOUR_DRAFTS], ids=["plain", "drafts"])
@pytest.mark.parametrize(("name", "dtype"), MODELS)
def test_everyday_settings_stay_in_graphs_and_few_need_the_host(
    serve, checkpoint, device, monkeypatch, options, name, dtype
):
    driver, calls = serve(checkpoint(name), dtype=dtype, **options), Counter()
    if not driver.model.backend.supports_graphs:
        pytest.skip("needs graphs")
    for kind in (PassSampler, TokensInFlight):

        def counting(self, *args, kind=kind, original=kind.__init__):
            calls[kind] += 1
            original(self, *args)

        monkeypatch.setattr(kind, "__init__", counting)

    def used_to_decode(features):
        fields = {field: value for one in features for field, value in one.items()}
        output = driver.add([5, 6], 12, pb.Sampling(temperature=1, **fields)).sink
        driver.schedule(), driver.update(), calls.clear()
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            driver.finish_all()
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        assert bool(output.drafted) == bool(options)
        return set(calls)

    assert used_to_decode(IN_GRAPHS) == set()
    assert used_to_decode(IN_GRAPHS + ON_THE_DEVICE) == {PassSampler}
    assert used_to_decode(ON_THE_HOST[3:4]) == {TokensInFlight}
    assert used_to_decode(IN_GRAPHS + ON_THE_HOST[3:4]) == {TokensInFlight}
    assert used_to_decode(ON_THE_HOST[1:2]) == {PassSampler, TokensInFlight}


@pytest.mark.parametrize("drafts", [0, 4])
@pytest.mark.parametrize(("name", "dtype"), MODELS)
def test_grammars_give_the_same_bits_in_graphs_as_outside(
    serve, checkpoint, monkeypatch, drafts, name, dtype
):
    """Rows without a grammar come between, and take over the lines of those with one."""
    schema, regex, lark = ON_THE_HOST[3:]
    settings = [regex, {}, schema | {"top_k": 5}, lark, {"top_p": 0.6}, regex | IN_GRAPHS[3], regex]
    options = {"deterministic": True, "dtype": dtype, "costs": FAST_DEVICE, "page_count": 9}
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "for_graph", lambda *_: None)
        expected = run(serve(checkpoint(name), **options), settings)
    if drafts:
        use_oracle(monkeypatch, expected, wrong_share=0.2)
        options |= {"speculate": drafts, "page_count": 14, **ALWAYS_DRAFTS}  # drafts need spares
    driver, masked_lines, run_with = serve(checkpoint(name), **options), [], MaskBuffer.run_with
    if not driver.model.backend.supports_graphs:
        pytest.skip("needs graphs")

    def counting(self, lines, *args):
        masked_lines.append(lines.tolist())
        return run_with(self, lines, *args)

    monkeypatch.setattr(MaskBuffer, "run_with", counting)
    assert list(map(bits, run(driver, settings))) == list(map(bits, expected))
    assert any(len(lines) > 1 + drafts for lines in masked_lines)
    assert any(lines[-1] >= len(lines) for lines in masked_lines)


def test_forced_tokens_are_drafts_that_are_right(serve, checkpoint, monkeypatch):
    """Every one of the drafter's own is wrong."""
    text, folder = "Nothing in this sentence is left to chance.", checkpoint("tiny-llama")
    tokenizer, settings = tiny_tokenizers.byte_level(), [grammar(from_regex(text[:-1] + r"\."))]
    length = len(tokenizer.encode(text).ids)
    expected = run(serve(folder), settings, length)
    monkeypatch.setattr(model_runner, "drafter_for", lambda *_: Drafter())  # it leaves zeros
    (output,) = run(serve(folder, **FOUR_DRAFTS), settings, length)
    assert output.token_ids == expected[0].token_ids
    assert tokenizer.decode(output.token_ids) == text
    assert output.accepted >= (length - 1) // 5 * 4 > 12


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_two_shards_give_the_same_bits_with_drafts(checkpoint, stages):
    folder, settings = checkpoint("tiny-llama"), [*IN_GRAPHS[::3], *ON_THE_HOST]
    flags = ("--pipeline-parallel-size", stages, "--speculate", 4, "--deterministic")
    with shard_group(folder, 2, *flags) as group:
        group.grammar_vocabulary = pb.GrammarVocabulary(
            tokenizer_json=(folder / "tokenizer.json").read_text(),
            eos_token_ids=[EOS],
            vocab_size=VOCAB_SIZE,
        )
        with group.driver() as driver:
            expected = run(driver, settings)
        with group.driver(**ALWAYS_DRAFTS) as driver:
            outputs = run(driver, settings)
    assert list(map(bits, outputs)) == list(map(bits, expected))
    assert sum(output.accepted for output in outputs) > 10


def test_a_draft_model_goes_on_from_forced_tokens(serve, checkpoint):
    """The model drafts for itself, so it is right where the grammar forbids nothing."""
    folder = checkpoint("tiny-llama")
    rule = f"start: <[9]> <[81]> <[40]> <[7]> <[66]> <[23]> <[0-{VOCAB_SIZE - 1}]>+"
    sampling = pb.Sampling(**grammar(from_lark(rule)))
    driver = serve(folder, draft_model=str(folder), **FOUR_DRAFTS)
    (output,) = driver.generate([[5, 6]], 31, sampling)
    assert output.accepted == output.drafted > 20


@pytest.mark.parametrize("wrong_share", [0, 0.4])
def test_a_dead_end_counts_only_if_its_position_is_reached(
    serve, checkpoint, monkeypatch, wrong_share
):
    """No "z" is allowed. The second would need one after an "x", which only drafts have."""
    *_, x = allowed = [tiny_tokenizers.byte_level().token_to_id(letter) for letter in "abcx"]
    settings = [
        grammar(from_regex(pattern)) | {"allowed_token_ids": allowed, "logit_bias": {x: -100}}
        for pattern in ("[a-c]{17}z", "[a-c]+xz")
    ]

    def outcome(**options):
        driver, errors = serve(checkpoint("tiny-llama"), costs=FAST_DEVICE, **options), {}
        outputs = [
            driver.add([x] * 20, 30, pb.Sampling(temperature=1, seed=seed, **fields)).sink
            for seed, fields in enumerate(settings)
        ]
        while driver.top_up(1):
            lengths = [len(output.token_ids) for output in outputs]
            driver.update()
            for index, output in enumerate(outputs):
                if output.extras:
                    errors.setdefault(index, lengths[index] + output.extras[0].tokens_before_error)
        return outputs, errors

    outputs, expected = outcome()
    use_oracle(monkeypatch, outputs, wrong_share)
    assert expected == {0: 17}
    assert outcome(**FOUR_DRAFTS)[1] == expected


@pytest.mark.parametrize(("length", "mean"), [(1, 1), (2.5, 2.5), (3, 3), (9, 5)])
def test_a_fixed_acceptance_length_is_the_mean_except_under_a_grammar(
    serve, checkpoint, length, mean
):
    fixed = {"load_format": "dummy", "fixed_acceptance_length": length}
    driver = serve(checkpoint("tiny-llama"), **fixed, **FOUR_DRAFTS)
    settings = [{}, {"top_p": 0.8, "top_k": 20}, grammar(from_regex("[a-z]{200}"))]
    *free, constrained = run(driver, settings, 41)
    for output in free:
        passes = output.drafted // 4
        assert abs(output.accepted - passes * (mean - 1)) < 1 < passes
    assert tiny_tokenizers.byte_level().decode(constrained.token_ids).isalpha()
    assert not constrained.extras
