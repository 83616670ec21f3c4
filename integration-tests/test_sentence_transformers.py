"""Folders that sentence-transformers has saved give what it gives."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, pipeline

import tiny_tokenizers
from mock_hub import mock_hub
from outrider_router.api.tei.bodies import PredictBody
from outrider_router.errors import InvalidRequestError, PromptTooLongError
from outrider_router.inputs.pooling.request import TextPair
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.fetching import fetch_base
from outrider_shard.models.pooling.config import MODE_KEYS
from pooling_engines import assert_close, pooling
from tiny_encoders import save_encoder

slow = pytest.mark.slow
TEXTS = ["Salt and black PEPPER", "", "A small boat " * 9, "Ω", " north south ", "A small boat"]
PROMPTS = {"query": "Find: ", "document": "A text about "}


def save_tokenizer(folder):
    tokenizer = tiny_tokenizers.byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", tiny_tokenizers.BOS), ("</s>", tiny_tokenizers.EOS)],
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tiny_tokenizers.save(
        tokenizer, folder, pad_token="<unk>", chat_template=None, model_input_names=names
    )
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_encoder("bert", folder := tmp_path_factory.mktemp("bert"))
    return save_tokenizer(folder)


@pytest.fixture(scope="module")
def full(bert, tmp_path_factory):
    """With every module that is implemented."""
    torch.manual_seed(0)
    norm = modules.LayerNorm(40)
    torch.nn.init.normal_(norm.norm.bias)
    layers = [
        modules.Transformer(str(bert), max_seq_length=64),
        modules.Pooling(96, list(MODE_KEYS), include_prompt=False),
        modules.Dense(6 * 96, 40),
        modules.Dropout(),
        modules.Normalize(),
        norm,
        modules.Dense(40, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    model = SentenceTransformer(
        modules=layers, prompts=PROMPTS, default_prompt_name="document", device="cpu"
    )
    model.save(str(folder := tmp_path_factory.mktemp("full")), create_model_card=False)
    return folder, model


def edited(source, folder, name, change):
    if not folder.exists():
        shutil.copytree(source, folder)
    (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))
    return folder


def test_modules_and_prompts(full, device):
    folder, reference = full
    texts = [text for text in TEXTS if len(text) < 50]
    with pooling(folder, device, max_batch_prefill_tokens=64) as pool:
        assert_close(pool(texts).values, reference.encode(texts))
        assert_close(pool(texts, role="query").values, reference.encode_query(texts))
        assert_close(pool(texts, prompt="").values, reference.encode(texts, prompt=""))
        named = pool(texts, prompt_name="query", normalize=False).values
        assert_close(named / np.linalg.norm(named, axis=1)[:, None], reference.encode_query(texts))
        assert not np.allclose(np.linalg.norm(named, axis=1), 1)
        with pytest.raises(InvalidRequestError, match="no prompt 'x'; it has 'document', 'query'"):
            pool(texts, prompt_name="x")


@slow
@pytest.mark.parametrize("others", [{}, {"document": "", "passage": "A text about "}])
def test_a_document_gets_its_own_prompt_or_none(full, tmp_path, others):
    settings = {"prompts": {"query": "Find: "} | others, "default_prompt_name": "query"}
    name = "config_sentence_transformers.json"
    folder = edited(full[0], tmp_path / "edited", name, lambda found: found | settings)
    reference = SentenceTransformer(str(folder), device="cpu")
    expected = reference.encode_document(TEXTS[:1], prompt_name="passage" if others else None)
    with pooling(folder) as pool:
        assert_close(pool(TEXTS[:1], role="document").values, expected)


@slow
def test_truncation_follows_the_files_side_and_length(full, tmp_path):
    folder, text = tmp_path / "edited", "".join(map(str, range(60)))
    for name, settings in {
        "tokenizer_config.json": {"truncation_side": "left"},
        "sentence_bert_config.json": {"tokenizer_args": {"model_max_length": 40}},
    }.items():
        edited(full[0], folder, name, lambda found, settings=settings: found | settings)
    expected = SentenceTransformer(str(folder), device="cpu").encode([text])
    with pooling(folder) as pool:
        assert_close(pool([text], truncate=1000).values, expected)


@slow
def test_a_regression_gets_no_sigmoid(tmp_path):
    settings = {"num_labels": 1, "problem_type": "regression"}
    save_encoder("bert", tmp_path, AutoModelForSequenceClassification, **settings)
    (expected,) = pipeline("text-classification", str(save_tokenizer(tmp_path)), device="cpu")("Ω")
    with pooling(tmp_path) as pool:
        assert_close(pool(["Ω"]).values, expected["score"])
        app_state = SimpleNamespace(engine=pool.engine, config=OutriderConfig.of())
        (found,) = pool.run(PredictBody(inputs="Ω").answer(app_state)).items(slice(1))
        assert found["score"] == pytest.approx(expected["score"], rel=1e-4)


@slow
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_each_mode_in_the_old_layout(bert, checkpoint, device, tmp_path, kind):
    source = bert if kind == "encoder" else checkpoint("tiny-llama")
    folder = save_tokenizer(shutil.copytree(source, tmp_path / "old"))
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
            for i, (path, name) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
        ],
        "sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "truncate_dim": 380},
        "1_Pooling/config.json": dict.fromkeys(reversed(MODE_KEYS.values()), True)
        | {"word_embedding_dimension": 96, "include_prompt": False},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    reference = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    with pooling(folder, device, max_batch_prefill_tokens=24) as pool:
        assert pool.info.is_encoder == (kind == "encoder")
        assert pool.engine.limits.max_input_tokens == 128
        for _ in range(2):  # and from a decoder's prefix cache
            assert_close(pool(TEXTS).values, reference.encode(TEXTS))
            assert_close(pool(TEXTS, role="query").values, reference.encode_query(TEXTS))


@slow
def test_a_long_text_is_refused_or_cut_as_asked(full, device):
    folder, reference = full
    text, huge = "".join(map(str, range(60))), "".join(map(str, range(20_000)))
    with pooling(folder, device) as pool:
        for one, count in ((text, 112), (huge, len(huge) + 2)):
            with pytest.raises(PromptTooLongError, match=f"1 has {count} tokens, .* limit is 64"):
                pool(["fits", one], prompt="")
        with pytest.raises(PromptTooLongError, match="has over 131072 tokens, and the limit is 64"):
            pool([huge * 2])
        with pytest.raises(InvalidRequestError, match="cannot be truncated to 2 tokens"):
            pool([text], truncate=2)
        with pytest.raises(InvalidRequestError, match="an input has the token id 509"):
            pool([[5, 509]])
        for side in ("left", "right"):
            reference.tokenizer.truncation_side = side
            cut = pool([text, huge, "fits"], truncate=1000, truncation_side=side, prompt="")
            assert_close(cut.values, reference.encode([text, huge, "fits"], prompt=""))
            assert cut.token_counts[:2] == [64, 64]


@pytest.mark.parametrize("activation", [None, torch.nn.Tanh()])
def test_a_cross_encoder_has_token_types_and_its_activation(device, tmp_path, activation):
    save_encoder("bert", tmp_path, AutoModelForSequenceClassification, num_labels=1)
    folder = save_tokenizer(tmp_path)
    reference = CrossEncoder(str(folder), device="cpu", activation_fn=activation)
    if activation:
        reference.save(str(folder := tmp_path / "saved"), create_model_card=False)
    digits = "".join(map(str, range(30)))
    pairs = [TextPair(digits[:a], digits[-b:]) for a in (1, 9, 10, 30) for b in (1, 9, 10, 30)]
    with pooling(folder, device) as pool:
        assert_close(pool(pairs).values, reference.predict(list(map(tuple, pairs))))
        for side, length in (("right", 22), ("left", 23)):
            reference.tokenizer.truncation_side, reference.max_seq_length = side, length
            cut = pool(pairs, truncate=length, truncation_side=side)
            assert_close(cut.values, reference.predict(list(map(tuple, pairs))))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (
            "modules.json",
            lambda found: [*found, {"type": "sentence_transformers.models.LSTM"}],
            "the module sentence_transformers.models.LSTM, which is not implemented",
        ),
        ("modules.json", lambda found: [*found, {"type": "own.Dense"}], "the module own.Dense"),
        ("modules.json", lambda found: found[:1], "nothing after a Transformer"),
        ("modules.json", lambda found: [found[0], found[1] | {"path": "../x"}], "outside"),
        ("modules.json", lambda found: {}, "modules.json is not valid"),
        (
            "sentence_bert_config.json",
            lambda found: found | {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "an override of add_special_tokens",
        ),
        (
            "sentence_bert_config.json",
            lambda found: found | {"tokenizer_args": {"add_eos_token": True}},
            "an override of add_eos_token",
        ),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": "sum"}, "the pooling mode sum"),
        (
            "2_Dense/config.json",
            lambda found: found | {"activation_function": "own.Tanh"},
            "the activation own.Tanh",
        ),
        ("2_Dense/config.json", lambda found: found | {"in_features": 7}, "takes 7 values"),
        (
            "config_sentence_transformers.json",
            lambda found: found | {"model_type": "SparseEncoder"},
            "a SparseEncoder",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(full, tmp_path, name, change, cause):
    folder = edited(full[0], tmp_path / "edited", name, change)
    with pytest.raises(StartupError, match=cause), pooling(folder):
        pass


@slow
def test_the_modules_are_downloaded_too(full, tmp_path, monkeypatch):
    source, reference = full
    paths = (path for path in source.rglob("*") if path.is_file())
    files = {path.relative_to(source).as_posix(): path.read_bytes() for path in paths}
    config = OutriderConfig.of(model_id="org/model", huggingface_hub_cache=tmp_path)
    with mock_hub(files, monkeypatch), pooling(fetch_base(config).folder) as pool:
        assert_close(pool(TEXTS[:1]).values, reference.encode(TEXTS[:1]))
