"""Every native family against transformers."""

import inspect
import re

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import copy_with, save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS, run_every_way
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import reference
from outrider_runtime.errors import StartupError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.registry import ARCHITECTURES
from rank_workers import every_way, rank_workers
from shard_group import shard_group
from tiny_configs import CONFIGS, GPT_OSS_ROPE, NATIVE, WITH_VISION
from tiny_state_space_configs import STATE_SPACE

PROMPTS = random_prompts([1, 16, 45, 90])
# In 16 bits, a near tie in their routers would decide the largest error.
TAKING_EVERY_EXPERT = {
    "tiny-glm4-moe": {"num_experts_per_tok": 9, "topk_group": 3},
    "tiny-minimax-m2": {"num_experts_per_tok": 7},
}
WITH_EACH_KIND_OF_CACHE = [
    *("tiny-gemma2", "tiny-llama4", "tiny-qwen3.5-moe", "tiny-qwen4-moe"),
    *("tiny-deepseek-v3.2", "tiny-deepseek-v4", "tiny-kimi-linear"),
]
MINISTRAL3_ROPE = CONFIGS["tiny-ministral3"]["rope_parameters"]


def test_there_is_a_tiny_model_of_every_family():
    assert {CONFIGS[name]["model_type"] for name in (*NATIVE, *STATE_SPACE)} == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", NATIVE)
def test_each_family_matches_in_float32(serve, checkpoint, name):
    """Unwritten slots hold NaN."""
    driver = serve(checkpoint(name), model_tier="native", costs=FAST_DEVICE, **LIMITS)
    assert_greedy_match(Reference(checkpoint(name)), run_every_way(driver))


@pytest.fixture(scope="module")
def two_ranks():
    with rank_workers(2) as workers:
        yield workers


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE)
def test_each_family_matches_on_two_ranks(two_ranks, checkpoint, name):
    (outputs, _), _ = two_ranks.run(checkpoint(name), every_way, model_tier="native")
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EACH_KIND_OF_CACHE)
def test_real_shards_agree_on_each_kind_of_cache(checkpoint, name):
    folder, flags = checkpoint(name), ("--model-tier", "native")
    with shard_group(folder, 2, *flags) as group, group.driver(**LIMITS) as driver:
        assert_greedy_match(Reference(folder), run_every_way(driver))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.slow
def test_each_family_matches_in_bfloat16(serve, checkpoint, device, tmp_path, name):
    folder = copy_with(checkpoint(name), tmp_path / "model", **TAKING_EVERY_EXPERT.get(name, {}))
    driver = serve(folder, dtype="bfloat16", costs=FAST_DEVICE, **LIMITS)
    assert driver.model.backend.supports_graphs or device.type == "cpu"
    outputs = run_every_way(driver)
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


@pytest.mark.parametrize("name", ["tiny-gemma2", "tiny-phi3", "tiny-qwen3-moe", "tiny-qwen3.5-moe"])
def test_plain_pytorch_matches_too(serve, checkpoint, name):
    driver = serve(
        checkpoint(name), attention="paged", disable_fast_paths=tuple(FastPath), **LIMITS
    )
    assert_greedy_match(Reference(checkpoint(name)), run_every_way(driver))


@pytest.mark.slow
def test_a_norm_over_all_heads_counts_a_copied_kv_head_once(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "one-kv-head", CONFIGS["tiny-olmo2"] | {"num_key_value_heads": 1})
    folder = save_random("one-kv-head", tmp_path)
    with shard_group(folder, 2) as group, group.driver() as driver:
        assert_greedy_match(Reference(folder), driver.generate(PROMPTS, 8))


def test_a_layer_without_an_input_norm_keeps_its_cache_out_of_fp8(serve, checkpoint):
    """Nothing bounds its values, so FP8 could clip them."""
    driver = serve(checkpoint("tiny-olmo2"), kv_cache_dtype="fp8_e4m3fn")
    assert_greedy_match(Reference(checkpoint("tiny-olmo2")), driver.generate(PROMPTS, 8))


@pytest.mark.parametrize("name", WITH_VISION)
def test_the_text_model_of_a_vision_model_is_native(serve, checkpoint, name):
    outputs = serve(checkpoint(name), model_tier="native").generate(PROMPTS, 8)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny-mistral", {"sliding_window": 22}),
        ("tiny-gemma2", {"attn_logit_softcapping": 50.0}),
        ("tiny-gemma3", {"sliding_window": 20}),
        ("tiny-smollm3", {"no_rope_layers": [1, 1]}),
        ("tiny-phi3", {"original_max_position_embeddings": 57}),
        ("tiny-qwen3-moe", {"norm_topk_prob": True}),
        ("tiny-qwen2-moe", {"norm_topk_prob": True}),
        ("tiny-qwen3-next", {"norm_topk_prob": False}),
        ("tiny-gpt-oss", {"swiglu_limit": 1.55}),
        ("tiny-gpt-oss", {"rope_parameters": GPT_OSS_ROPE | {"truncate": True}}),
        ("tiny-llama4", {"attention_chunk_size": 25}),
        ("tiny-llama4", {"floor_scale": 11}),
        ("tiny-llama4", {"use_qk_norm": False}),
        ("tiny-olmo2", {"rms_norm_eps": 0.01}),
        ("tiny-cohere2", {"sliding_window": 22}),
        ("tiny-ministral3", {"rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.29}}),
    ],
)
def test_a_slightly_wrong_setting_does_not_match(serve, checkpoint, tmp_path, name, changes):
    outputs = serve(copy_with(checkpoint(name), tmp_path / "wrong", **changes)).generate(
        PROMPTS, 24
    )
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.parametrize(
    "name",
    ["tiny-mixtral", "seeing-gemma3", pytest.param("tiny-minimax-m2", marks=pytest.mark.slow)],
)
def test_weights_may_have_the_names_that_transformers_5_uses_inside(
    serve, checkpoint, tmp_path, name
):
    folders = (checkpoint(name), save_random(name, tmp_path, save_original_format=False))
    usual, inside = (safe_open(folder / "model.safetensors", "pt").keys() for folder in folders)
    assert set(usual) != set(inside)
    assert_greedy_match(Reference(folders[0]), serve(folders[1]).generate(PROMPTS, 8))


def test_a_row_far_longer_than_its_window_needs_few_window_pages(serve, checkpoint):
    driver = serve(checkpoint("tiny-gemma2"), extra_page_count=5)
    outputs = driver.generate(random_prompts([300]), 100)
    outputs += driver.generate([outputs[0].prompt + outputs[0].token_ids], 5)
    assert (driver.resumptions, outputs[1].cached_tokens) == (0, 384)
    assert_greedy_match(Reference(checkpoint("tiny-gemma2")), outputs)


@pytest.mark.parametrize("name", ["tiny-gemma2", "tiny-phi3", "tiny-ministral", "tiny-mixtral"])
def test_drafts_change_no_token(serve, checkpoint, name):
    folder = checkpoint(name)
    driver = serve(folder, draft_model=str(folder), costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    outputs = driver.generate(PROMPTS, 50)
    assert sum(output.accepted for output in outputs) > 100
    assert_greedy_match(Reference(folder), outputs)


def test_a_hybrid_cannot_be_the_draft_model(serve, checkpoint):
    with pytest.raises(StartupError, match="--draft-model: its recurrent state"):
        serve(checkpoint("tiny-llama"), draft_model=str(checkpoint("tiny-qwen3.5")))


@pytest.mark.parametrize(("prompt_tokens", "kept"), [(1990, 10), (1300, 700), (2000, -4)])
def test_a_hybrids_second_turn_recomputes_little(serve, checkpoint, tmp_path, prompt_tokens, kept):
    """A template may leave out the first turn's thinking, and the tokens that opened it."""
    folder = copy_with(checkpoint("tiny-qwen3.5"), tmp_path / "model", max_position_embeddings=4096)
    limits = {"page_count": 200, "max_prefill_tokens": 512, "max_total_tokens": 2100}
    driver = serve(folder, costs=FAST_DEVICE, **limits)
    (first,) = driver.generate(random_prompts([prompt_tokens]), max(kept, 20))
    second_turn = (first.prompt + first.token_ids)[: prompt_tokens + kept] + PROMPTS[1]
    (warm,), (cold,) = (one.generate([second_turn], 8) for one in (driver, serve(folder, **limits)))
    print("recomputed:", prompt_tokens + kept - warm.cached_tokens)
    assert prompt_tokens + kept - warm.cached_tokens <= 144
    assert (warm.token_ids, cold.cached_tokens) == (cold.token_ids, 0)
    assert_greedy_match(Reference(folder), [warm])


@pytest.mark.parametrize("kind", [None, "linear", "dynamic"])
def test_the_rope_flags_stretch_the_context(serve, checkpoint, tmp_path, kind):
    short = copy_with(checkpoint("tiny-qwen3"), tmp_path / "short", max_position_embeddings=40)
    rope = {"rope_type": kind or "linear", "factor": 3.0, "rope_theta": 10_000.0}
    driver = serve(short, rope_scaling=kind, rope_factor=3.0)
    assert driver.model.traits.max_positions == 120
    scaled = copy_with(short, tmp_path / "scaled", rope_parameters=rope)
    assert_greedy_match(Reference(scaled), driver.generate(PROMPTS, 30))


@pytest.mark.parametrize(("name", "cause"), [("tiny-gpt2", "with RoPE"), ("tiny-llama", "already")])
def test_the_rope_flags_need_plain_rope(serve, checkpoint, name, cause):
    with pytest.raises(StartupError, match=cause):
        serve(checkpoint(name), rope_factor=2.0)


# Settings for training or for images, and those that `layers/rotary.py` and `native.py` read, and
# one that is derived from others.
ELSEWHERE = """
    _attn_implementation attention_dropout attn_pdrop embd_pdrop resid_pdrop initializer_range
    pad_token_id num_labels problem_type router_aux_loss_coef router_jitter_noise
    output_router_logits rope_parameters original_max_position_embeddings reorder_and_upcast_attn
    kv_sharing_modes
"""
# Those of Mamba's initial weights, of transformers' own kernels and generation, and derived ones.
# `docs/models.md` says that `residual_in_fp32` is not followed.
ELSEWHERE_IN_MAMBA = """
    time_step_min time_step_max time_step_floor time_step_scale time_step_init_scheme
    rescale_prenorm_residual z_loss_coefficient chunk_size mamba_chunk_size use_mamba_kernels
    use_mambapy use_associative_scan num_logits_to_keep get_text_config residual_in_fp32
    layer_types layers_block_type expand mamba_expand mamba_d_ssm time_step_rank
    output_hidden_states return_dict use_cache
"""


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in NATIVE if name != "tiny-granite"),  # it lacks its family's other layers
        *(pytest.param(name, marks=pytest.mark.slow) for name in STATE_SPACE),
    ],
)
def test_a_family_reads_every_setting_that_transformers_does(checkpoint, name):
    config, read = AutoConfig.from_pretrained(checkpoint(name)), set()

    class Watched:
        def __getattr__(self, setting):
            read.add(config.attribute_map.get(setting, setting))
            return getattr(config, setting)

    by_layer = config.per_layer_attributes or set()  # which `per_layer_settings` must name
    positions = getattr(Watched(), "max_position_embeddings", 1)  # the loader reads this one
    build = BuildContext(reference, torch.float32, torch.device("cpu"), max_positions=positions)
    read |= ARCHITECTURES[config.model_type].load()(Watched(), build).per_layer_settings
    with torch.device("meta"):
        kinds = {type(module) for module in AutoModelForCausalLM.from_config(config).modules()}
    code = "".join(inspect.getsource(kind) for kind in kinds if ".models." in kind.__module__)
    found = set(re.findall(r'\bconfig(?:\.|, ")(\w+)', code)) - by_layer
    theirs = {config.attribute_map.get(one, one) for one in found if hasattr(config, one)}
    theirs |= by_layer
    has_no_window = set(getattr(config, "layer_types", ())) == {"full_attention"}
    unused = {"sliding_window", "use_sliding_window"} if has_no_window else set()
    if not getattr(config, "hidden_size_per_layer_input", 0):
        unused.add("vocab_size_per_layer_input")
    if name in STATE_SPACE:
        unused |= set(ELSEWHERE_IN_MAMBA.split())
    assert theirs - read - set(ELSEWHERE.split()) - unused == set()
