"""Decoders as embedders, classifiers and rerankers, against transformers."""

import asyncio
import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import tiny_tokenizers
from checkpoints import VOCAB_SIZE, rounded_copy
from lora import KINDS, save_adapter
from outrider_router.errors import EngineError, InvalidRequestError, TemplateError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.pooling.request import PoolingRequest, TextPair
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from pooling_engines import assert_close, pooling

slow = pytest.mark.slow
CHUNKED = {"max_batch_prefill_tokens": 40, "max_total_tokens": 160}


def inputs_with_a_common_prefix():
    ids = np.random.default_rng(0).integers(4, VOCAB_SIZE, 200).tolist()
    return [ids[:100], ids[:83] + ids[100:110], ids[120:121], ids[130:162], ids[:100]]


@torch.no_grad()
def hidden_states(folder, inputs):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = getattr(model, "model", model.base_model)
    # transformers' dynamic RoPE remembers the longest input that it has seen.
    return [deepcopy(model)(torch.tensor([ids]), use_cache=False)[0][0] for ids in inputs]


def saved_as(auto_class, source, folder, **settings):
    torch.manual_seed(0)
    model = auto_class.from_pretrained(source, dtype=torch.float32, **settings)
    model.save_pretrained(folder)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    return model


# One for each way to cache a prefix, or to end the layers.
FAMILIES = (
    *("gpt2", "ministral", "gemma4-small", "gpt-oss", "llama4", "qwen3.5", "qwen4"),
    *("deepseek-v3", "deepseek-v4", "mamba", "falcon-h1", "lfm2"),
)


@pytest.mark.parametrize(
    "name", ["tiny-qwen3", *(pytest.param(f"tiny-{name}", marks=slow) for name in FAMILIES)]
)
def test_a_mean_is_right_over_chunks_and_cached_prefixes(checkpoint, device, name):
    inputs = inputs_with_a_common_prefix()
    expected = [states.mean(0) for states in hidden_states(checkpoint(name), inputs)]
    with pooling(checkpoint(name), device, pooling="mean", **CHUNKED) as pool:
        first, again = pool(inputs), pool(inputs)
    assert_close(first.values, torch.stack(expected))
    assert_close(again.values, torch.stack(expected))
    assert again.cached_tokens >= 2 * 80
    assert again.token_counts == list(map(len, inputs))


@slow
def test_a_decoder_that_is_not_native_runs_on_whole_sequences(checkpoint):
    folder, inputs = checkpoint("tiny-bloom"), inputs_with_a_common_prefix()
    with pooling(folder, convert="embed", max_total_tokens=160) as pool:
        found = pool(inputs, normalize=False).values
    assert_close(found, torch.stack([states[-1] for states in hidden_states(folder, inputs)]))


@slow
@pytest.mark.parametrize("mode", ["mean", "last-token"])
def test_deterministic_vectors_do_not_depend_on_the_batch(checkpoint, device, mode):
    folder, inputs = checkpoint("tiny-qwen3"), inputs_with_a_common_prefix()
    with pooling(folder, device, pooling=mode, deterministic=True, **CHUNKED) as pool:
        alone = [pool([ids], cache_salt=str(i)).values for i, ids in enumerate(inputs)]
        assert np.array_equal(pool(inputs).values, np.concatenate(alone))


@slow
def test_an_adapter_has_its_own_cached_states(checkpoint, device, tmp_path):
    folder, inputs = checkpoint("tiny-llama"), inputs_with_a_common_prefix()
    adapter = save_adapter(folder, tmp_path / "a", merged=tmp_path / "merged", **KINDS["all"])
    adapters = (LoRASource("a", str(adapter)),)
    with pooling(folder, device, pooling="mean", lora_adapters=adapters, **CHUNKED) as pool:
        for name, weights in ((None, folder), ("a", tmp_path / "merged")):
            expected = torch.stack([states.mean(0) for states in hidden_states(weights, inputs)])
            assert_close(pool(inputs, model=name).values, expected)


@slow
def test_a_quantized_decoder(checkpoint, tmp_path):
    folder, inputs = checkpoint("even-llama"), inputs_with_a_common_prefix()
    states = hidden_states(rounded_copy(folder, tmp_path / "rounded", "int8"), inputs)
    with pooling(folder, pooling="last-token", quantize="int8", **CHUNKED) as pool:
        assert_close(pool(inputs).values, torch.stack([one[-1] for one in states]))


@slow
def test_a_mean_is_right_for_a_prefix_that_comes_back_from_the_host(checkpoint, device):
    folder, (text, *_) = checkpoint("tiny-llama"), inputs_with_a_common_prefix()
    small = CHUNKED | {"max_batch_total_tokens": 192, "host_cache_gib": 0.01}
    with pooling(folder, device, pooling="mean", **small) as pool:
        pool([text])
        pool([[token] * 150 for token in range(4, 8)])
        again = pool([text])
    assert again.cached_tokens == 96
    assert_close(again.values, hidden_states(folder, [text])[0].mean(0))


def test_a_bare_model_embeds_by_its_last_token_and_generates_nothing(checkpoint, device, tmp_path):
    source, inputs = checkpoint("tiny-llama"), inputs_with_a_common_prefix()
    saved_as(AutoModel, source, tmp_path)
    expected = torch.stack([states[-1] for states in hidden_states(source, inputs)])
    with pooling(tmp_path, device, **CHUNKED) as pool:
        assert_close(pool(inputs, normalize=False).values, expected)
        assert_close((again := pool(inputs)).values, torch.nn.functional.normalize(expected))
        assert again.cached_tokens >= 2 * 96
        assert pool([[5] * 160]).token_counts == [160]  # it needs no room for an output
        with pytest.raises(InvalidRequestError, match="generates no text"):
            pool.run(pool.engine.complete(GenerateRequest([[5]], None)))


@pytest.mark.parametrize(
    ("name", "labels"),
    [("tiny-llama", 1), *(pytest.param(n, 3, marks=slow) for n in ("tiny-gpt2", "tiny-jamba"))],
)
def test_classifiers_and_reward_models_read_the_last_token_that_is_no_padding(
    checkpoint, device, tmp_path, name, labels
):
    model = saved_as(
        AutoModelForSequenceClassification, checkpoint(name), tmp_path, num_labels=labels
    )
    inputs = [*inputs_with_a_common_prefix(), [7, 0, 9, 0, 0]]
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([ids]), use_cache=False).logits for ids in inputs])
    with pooling(tmp_path, device, **CHUNKED) as pool:
        assert_close(pool(inputs, use_activation=False).values, logits)
        assert_close(pool(inputs).values, logits.sigmoid() if labels == 1 else logits.softmax(1))
        assert len(pool.info.labels) == labels


PAIRS = [TextPair("Salt?", "Salt and black pepper"), TextPair("Salt?", " north south" * 9)]


@pytest.fixture
def qwen3(checkpoint, tmp_path):
    """With the two tokens that a reranker is scored on."""
    folder = shutil.copytree(checkpoint("tiny-qwen3"), tmp_path / "qwen3")
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    for word in ("yes", "no"):
        vocabulary.setdefault(word, len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


@slow
def test_qwen3_reranker_gets_its_prompt_and_is_scored_on_yes_and_no(qwen3, device):
    tokenizer = Tokenizer.from_file(str(qwen3 / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(qwen3, dtype=torch.float32)
    answers = [tokenizer.token_to_id(word) for word in ("no", "yes")]
    suffix = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

    def ids_of(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(pair, task):
        return ids_of(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            f"<|im_end|>\n<|im_start|>user\n<Instruct>: {task}\n<Query>: {pair.query}\n"
            f"<Document>: {pair.document}{suffix}"
        )

    @torch.no_grad()
    def score(ids):
        return model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item()

    usual = "Given a web search query, retrieve relevant passages that answer the query"
    with pooling(qwen3, device, convert="classify") as pool:
        assert_close(pool(PAIRS).values, [score(prompt(pair, usual)) for pair in PAIRS])
        assert_close(pool(PAIRS, prompt="A").values, [score(prompt(pair, "A")) for pair in PAIRS])
        whole, end = prompt(PAIRS[1], "A"), ids_of(suffix)
        cut = pool(PAIRS[1:], prompt="A", truncate=len(whole) - 5)
        assert_close(cut.values, score(whole[: -5 - len(end)] + end))
        with pytest.raises(TemplateError, match="takes a query and a document"):
            pool(["alone"])


@slow
def test_a_language_model_that_sentence_transformers_saved_as_a_reranker(qwen3, device, tmp_path):
    settings = json.loads((qwen3 / "tokenizer_config.json").read_text()) | {"pad_token": "<unk>"}
    (qwen3 / "tokenizer_config.json").write_text(json.dumps(settings))
    options = {"prompts": {"task": "Is it so?"}, "default_prompt_name": "task"}
    reference = CrossEncoder(str(qwen3), device="cpu", **options)
    reference[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    reference.save(str(folder := tmp_path / "saved"))
    with pooling(folder, device) as pool:
        assert_close(pool(PAIRS).values, reference.predict(list(map(tuple, PAIRS))))


@slow
def test_an_input_that_makes_steps_fail_is_the_only_one_to_fail(checkpoint, monkeypatch):
    folder, inputs = checkpoint("tiny-llama"), [[5, 6, 7], [13] * 9, [8] * 50]
    with pooling(folder, pooling="mean", **CHUNKED) as pool:
        launch = pool.service._runner.launch

        def failing(step, received):
            assert not step.decode.rows
            if any(13 in row.token_ids for row in step.new_rows):
                raise RuntimeError("unlucky")
            return launch(step, received)

        async def together():
            calls = (pool.engine.pool(PoolingRequest([ids])) for ids in inputs)
            return await asyncio.gather(*calls, return_exceptions=True)

        monkeypatch.setattr(pool.service._runner, "launch", failing)
        first, failed, last = pool.run(together())
    assert isinstance(failed, EngineError)
    assert "unlucky" in str(failed)
    for output, states in zip((first, last), hidden_states(folder, inputs[::2]), strict=True):
        assert_close(output.values, states.mean(0))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"convert": "classify"}, "needs a ...ForSequenceClassification"),
        ({"convert": "embed", "runner": "generate"}, "does not go with --convert"),
        ({"convert": "embed", "speculate": 2}, "cannot have drafts"),
    ],
)
def test_flags_that_do_not_fit_are_refused(checkpoint, settings, cause):
    with pytest.raises(StartupError, match=cause), pooling(checkpoint("tiny-llama"), **settings):
        pass
