"""Encoders of both tiers against transformers, which runs each text alone."""

import inspect
import re
from functools import partial

import pytest
import torch
import transformers
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from checkpoints import change_tensors, copy_with, rounded_copy
from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import reference
from outrider_router.errors import InvalidRequestError
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.module import BuildContext
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.registry import ENCODERS, is_encoder
from outrider_shard.models.transformers.encoder import PADDED_MODEL_TYPES
from pooling_engines import pooling
from rank_workers import rank_workers
from tiny_encoders import NATIVE_ENCODERS, classify, encode, one_by_one, random_texts, save_encoder

LENGTHS = [17, 1, 150, 2, 130, 14]  # past the windows, and past MPNet's furthest bucket
COPIES = ("xlm-roberta", "camembert")
FAMILIES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in COPIES)) for name in NATIVE_ENCODERS
]


@pytest.fixture
def load(device):
    def load(folder, **settings):
        config = OutriderConfig.of(**{"dtype": "float32"} | settings)
        return load_model(folder, config, ParallelState(), device)

    return load


def assert_close(found, expected):
    found = torch.cat([one.flatten() for one in found]).float().cpu()
    expected = torch.cat([one.flatten() for one in expected])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_encodes_as(expected, model, lengths=LENGTHS):
    texts = random_texts(lengths, model.decoder.token_types)
    assert_close(encode(model, texts, padding=3), one_by_one(expected, texts))


def assert_classifies_as(expected, model, lengths=LENGTHS):
    texts = random_texts(lengths, model.decoder.token_types)
    assert_close(classify(model, texts), one_by_one(expected, texts))


def test_there_is_a_tiny_model_of_every_family():
    assert NATIVE_ENCODERS.keys() == ENCODERS.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_with_and_without_its_head(load, tmp_path, name):
    expected = save_encoder(name, tmp_path, AutoModelForSequenceClassification)
    model = load(tmp_path, model_tier="native")
    assert model.decoder.token_types == getattr(expected.config, "type_vocab_size", 0)
    assert_encodes_as(expected.base_model, model)
    assert_classifies_as(expected, model)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["native", "transformers"])
@pytest.mark.parametrize("name", NATIVE_ENCODERS)
def test_a_bare_model_matches_up_to_its_longest_sequence(load, tmp_path, name, tier):
    expected, model = save_encoder(name, tmp_path), load(tmp_path, model_tier=tier)
    longest = model.traits.max_positions
    assert longest == (198 if name in ("roberta", "mpnet", *COPIES) else 200)
    assert_encodes_as(expected, model, [*LENGTHS, longest])


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["native", "transformers"])
@pytest.mark.parametrize("name", [name for name in NATIVE_ENCODERS if name != "gemma3_text"])
def test_a_masked_language_model_is_served_without_its_head(load, tmp_path, name, tier):
    expected = save_encoder(name, tmp_path, AutoModelForMaskedLM)
    assert_encodes_as(expected.base_model, load(tmp_path, model_tier=tier))


@pytest.mark.parametrize("auto_class", [transformers.AutoModel, AutoModelForMaskedLM])
def test_norms_may_have_their_old_names(load, tmp_path, auto_class):
    def rename(tensors):
        for key in [key for key in tensors if "LayerNorm" in key]:
            tensors[key.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(key)

    expected = save_encoder("bert", tmp_path, auto_class)
    assert_encodes_as(expected.base_model, load(change_tensors(tmp_path, rename)))


@pytest.mark.slow
def test_modernberts_other_settings_are_followed(load, tmp_path):
    biases = {f"{part}_bias": True for part in ("attention", "mlp", "norm", "classifier")}
    settings = {"classifier_pooling": "mean", "classifier_activation": "silu"} | biases
    expected = save_encoder(
        "modernbert",
        tmp_path,
        AutoModelForSequenceClassification,
        hidden_activation="silu",
        **settings,
    )
    assert_classifies_as(expected, load(tmp_path, model_tier="native"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {"hidden_act": "gelu_new"}),
        ("roberta", {"pad_token_id": 0}),
        ("mpnet", {"layer_norm_eps": 1e-5}),
        ("modernbert", {"local_attention": 22}),
        ("gemma3_text", {"sliding_window": 22}),
    ],
)
def test_a_slightly_wrong_setting_does_not_match(load, tmp_path, name, changes):
    expected = save_encoder(name, tmp_path / "right")
    model = load(copy_with(tmp_path / "right", tmp_path / "wrong", **changes), model_tier="native")
    with pytest.raises(AssertionError, match="not close"):
        assert_encodes_as(expected, model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert", "gemma3_text"])
def test_in_16_bits_the_error_is_at_most_twice_transformers(load, device, tmp_path, name, dtype):
    expected = save_encoder(name, tmp_path)
    if (name, dtype) == ("gemma3_text", "float16"):
        with pytest.raises(StartupError, match="overflow float16"):
            load(tmp_path, dtype=dtype)
        return
    model, texts = load(tmp_path, dtype=dtype), random_texts(LENGTHS)
    exact = torch.cat(one_by_one(expected, texts))
    rounded = transformers.AutoModel.from_pretrained(tmp_path, dtype=dtype).to(device)
    theirs = (torch.cat(one_by_one(rounded, texts)) - exact).abs()
    ours = (torch.cat(encode(model, texts)).cpu() - exact).abs()
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


@pytest.fixture(scope="module")
def two_ranks():
    with rank_workers(2) as workers:
        yield workers


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE_ENCODERS)
def test_each_family_matches_on_two_ranks(two_ranks, tmp_path, name):
    """Their three heads split unevenly, and both ranks have Gemma's one KV head."""
    expected = save_encoder(name, tmp_path, AutoModelForSequenceClassification)
    texts = random_texts(LENGTHS, getattr(expected.config, "type_vocab_size", 0))
    for work, model in ((encode, expected.base_model), (classify, expected)):
        for found in two_ranks.run(tmp_path, partial(work, texts=texts), model_tier="native"):
            assert_close(found, one_by_one(model, texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gemma3_text"])
def test_plain_pytorch_matches_too(load, tmp_path, name):
    expected = save_encoder(name, tmp_path)
    assert_encodes_as(expected, load(tmp_path, disable_fast_paths=tuple(FastPath)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gemma3_text"])
def test_the_triton_kernels_match_too(load, fast_paths, monkeypatch, tmp_path, name):
    ops = pytest.importorskip("outrider_kernels.ops.cuda").CudaOps(fast_paths)
    monkeypatch.setattr("outrider_shard.loader.model_loader.ops_for", lambda *_, **__: ops)
    assert_encodes_as(save_encoder(name, tmp_path), load(tmp_path), [3, 24])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "modernbert", "gemma3_text"])
def test_quantizing_rounds_the_layers_and_not_the_head(load, tmp_path, name):
    plain, rounded = tmp_path / "plain", tmp_path / "rounded"
    save_encoder(name, plain, AutoModelForSequenceClassification)
    rounded_copy(plain, rounded, "int8")
    expected = AutoModelForSequenceClassification.from_pretrained(rounded)
    assert_classifies_as(expected, load(plain, quantize="int8"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["roberta", "mpnet", "modernbert", "gemma3_text"])
def test_deterministic_scores_do_not_depend_on_the_batch(load, tmp_path, name):
    save_encoder(name, tmp_path, AutoModelForSequenceClassification)
    model, texts = load(tmp_path, deterministic=True, dtype="bfloat16"), random_texts(LENGTHS)
    assert classify(model, texts).equal(torch.cat([classify(model, [one]) for one in texts]))
    alone = [encode(model, [one])[0] for one in texts]
    assert torch.cat(encode(model, texts)).equal(torch.cat(alone))


# Settings for training and for what a call returns, those that the loader and `layers/rotary.py`
# read, and those of initial weights.
ELSEWHERE = """
    _attn_implementation attention_dropout attention_probs_dropout_prob hidden_dropout_prob dropout
    classifier_dropout seq_classif_dropout embedding_dropout mlp_dropout problem_type use_cache
    chunk_size_feed_forward output_attentions output_hidden_states return_dict pad_token_id
    deterministic_flash_attn max_position_embeddings rope_parameters sinusoidal_pos_embds
    get_text_config is_encoder_decoder
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE_ENCODERS)
def test_a_family_reads_every_setting_that_transformers_does(tmp_path, name):
    model, read = save_encoder(name, tmp_path, AutoModelForSequenceClassification), set()
    config = model.config

    class Watched:
        def __getattr__(self, setting):
            read.add(config.attribute_map.get(setting, setting))
            return getattr(config, setting)

    build = BuildContext(reference, torch.float32, torch.device("cpu"), max_positions=200)
    ENCODERS[name].load()(Watched(), build).make_head(Watched(), build)
    kinds = {type(module) for module in model.modules()}
    code = "".join(inspect.getsource(kind) for kind in kinds if ".models." in kind.__module__)
    found = set(re.findall(r'\bconfig(?:\.|, ")(\w+)', code))
    theirs = {config.attribute_map.get(one, one) for one in found if hasattr(config, one)}
    derived = {"sliding_window"} if name == "modernbert" else set()
    assert theirs - read - set(ELSEWHERE.split()) - derived == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*sorted(PADDED_MODEL_TYPES - NATIVE_ENCODERS.keys()), "convbert", "fnet", "gpt_neox"]
)
def test_another_model_matches_whatever_is_in_its_batch(load, tmp_path, name):
    """Padding would reach the tokens of ConvBERT and FNet."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {name}")
    auto_class = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    expected, model = save_encoder(name, tmp_path, auto_class), load(tmp_path)
    assert model.tier == "transformers"
    assert_encodes_as(expected, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta-v2", "electra", "modernbert", "bart", "t5", "gpt_neox"])
def test_a_classifier_on_transformers_code_matches(load, tmp_path, name):
    pooling = {"classifier_pooling": "mean"} if name == "modernbert" else {}
    expected = save_encoder(name, tmp_path, AutoModelForSequenceClassification, **pooling)
    assert_classifies_as(expected, load(tmp_path, model_tier="transformers"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta-v2", "bart", "t5"])
def test_the_engine_serves_a_classifier_on_transformers_code(tmp_path, name):
    expected = save_encoder(name, tmp_path, AutoModelForSequenceClassification)
    texts = random_texts(LENGTHS)
    with pooling(tmp_path) as pool:
        found = pool([ids.tolist() for ids, _ in texts], add_special_tokens=False).values
        if expected.config.is_encoder_decoder:
            with pytest.raises(InvalidRequestError, match="input 1 lacks the token 2"):
                pool([[5, 2], [5, 6]])
    assert_close(torch.tensor(found), [one.softmax(0) for one in one_by_one(expected, texts)])


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        pytest.param(
            "mpnet", {"relative_attention_num_buckets": 40}, "buckets", marks=pytest.mark.slow
        ),
        pytest.param(
            "modernbert",
            {"rope_parameters": {"full_attention": DYNAMIC}},
            "RoPE scaling",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_setting_that_we_lack_sends_it_to_transformers(load, tmp_path, name, changes, reason):
    expected, model = save_encoder(name, tmp_path, **changes), load(tmp_path)
    assert (model.tier, reason in model.tier_reason) == ("transformers", True)
    assert_encodes_as(expected, model)


OWN_CODE = """
import transformers

class OwnBertModel(transformers.BertModel):
    def forward(self, input_ids, attention_mask, token_type_ids):
        hidden = super().forward(input_ids, attention_mask, token_type_ids)[0]
        return (hidden + hidden.mean(1, keepdim=True),)
"""


@pytest.mark.slow
def test_a_models_own_code_runs_if_trusted_and_gets_no_padding(load, tmp_path):
    plain = save_encoder("bert", tmp_path / "plain")
    names = {"architectures": ["OwnBertModel"], "auto_map": {"AutoModel": "own.OwnBertModel"}}
    folder = copy_with(tmp_path / "plain", tmp_path / "own", **names)
    (folder / "own.py").write_text(OWN_CODE)
    texts = random_texts(LENGTHS, 2)
    expected = [hidden + hidden.mean(0) for hidden in one_by_one(plain, texts)]
    assert_close(encode(load(folder, trust_remote_code=True), texts), expected)


JINA = {"architectures": ["JinaBertModel"], "auto_map": {"AutoModel": "modeling.JinaBertModel"}}


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "BertModel would ignore"),
        (JINA, {}, "needs --trust-remote-code"),
        ({"hidden_act": "mish"}, {"model_tier": "native"}, "sets hidden_act"),
        ({"hidden_act": "mish"}, {"quantize": "fp8"}, "cannot have quantized weights"),
        ({}, {"pipeline_parallel_size": 2}, "cannot have pipeline parallelism"),
        ({}, {"model_tier": "transformers-paged"}, "no KV cache"),
        ({"num_hidden_layers": 0}, {}, "config.json is not valid"),
        ({"architectures": ["BertForSequenceClassification"]}, {}, "classifier.weight is missing"),
        ({"architectures": ["ViTModel"], "model_type": "vit"}, {}, "not text but pixel_values"),
    ],
)
def test_what_cannot_be_served_is_refused(load, tmp_path, changes, settings, cause):
    save_encoder("bert", tmp_path / "plain")
    with pytest.raises(StartupError, match=cause):
        load(copy_with(tmp_path / "plain", tmp_path / "changed", **changes), **settings)


@pytest.mark.parametrize(
    ("model_type", "name", "settings", "expected"),
    [
        ("bert", None, {}, True),
        ("bert", "BertForMaskedLM", {}, True),
        ("bert", "BertLMHeadModel", {"is_decoder": True}, False),
        ("t5", "T5EncoderModel", {}, True),
        ("t5", "T5ForConditionalGeneration", {}, False),
        ("gemma3_text", "Gemma3TextModel", {"use_bidirectional_attention": True}, True),
        ("gemma3_text", "Gemma3TextModel", {}, False),
        ("qwen3", "Qwen3Model", {"is_causal": False}, True),
        ("qwen3", "Qwen3ForSequenceClassification", {}, False),
        ("gpt_neox", None, {}, False),
    ],
)
def test_the_config_says_what_is_an_encoder(model_type, name, settings, expected):
    config = {"model_type": model_type, "architectures": name and [name]} | settings
    assert is_encoder(config) is expected
