"""Mamba, its hybrids and LFM2 against transformers, in every way that they can be served."""

import re

import pytest
import torch
from torch.nn.functional import softplus

from checkpoints import change_tensors, copy_with, save_random
from driving import FAST_DEVICE, random_prompts
from every_way import LIMITS, run_every_way
from lora import save_adapter
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from packers import quantize
from rank_workers import briefly, every_way, rank_workers
from shard_group import shard_group
from tiny_state_space_configs import STATE_SPACE, STATE_SPACE_VARIANTS

PROMPTS = random_prompts([1, 16, 45, 90])
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name", [*STATE_SPACE, *(pytest.param(name, marks=slow) for name in STATE_SPACE_VARIANTS)]
)
def test_each_matches_in_float32(serve, checkpoint, name):
    driver = serve(checkpoint(name), model_tier="native", costs=FAST_DEVICE, **LIMITS)
    assert_greedy_match(Reference(checkpoint(name)), run_every_way(driver))


@slow
@pytest.mark.parametrize("name", STATE_SPACE)
def test_each_matches_in_bfloat16(serve, checkpoint, tmp_path, device, name):
    """Every token takes every expert, so that no near tie decides the largest error."""
    config, folder = STATE_SPACE[name], checkpoint(name)
    for setting in config.keys() & {"num_experts", "num_local_experts", "n_routed_experts"}:
        folder = copy_with(folder, tmp_path / "all", num_experts_per_tok=config[setting], n_group=1)
    outputs = serve(folder, dtype="bfloat16").generate(PROMPTS, 40)
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


@pytest.fixture(scope="module")
def two_shards():
    with rank_workers(2) as workers:
        yield workers


@slow
@pytest.mark.parametrize("name", [*STATE_SPACE, "normed-falcon-h1"])
def test_each_matches_on_two_shards(two_shards, checkpoint, name):
    """`test_expert_parallel.py` runs those with experts in every way, and on four shards."""
    work = every_way if name in ("tiny-mamba2", "tiny-falcon-h1") else briefly
    (outputs, _), _ = two_shards.run(checkpoint(name), work, model_tier="native")
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
def test_a_pipeline_stage_may_have_no_cache(checkpoint):
    folder = checkpoint("tiny-nemotron-h")  # its stages have a state, attention and a state, none
    with shard_group(folder, 3, "--pipeline-parallel-size", 3) as group, group.driver() as driver:
        outputs = driver.generate(PROMPTS, 6) + driver.generate(PROMPTS[-1:], 6)
    assert outputs[-1].cached_tokens == 80
    assert_greedy_match(Reference(folder), outputs)


@slow
@pytest.mark.parametrize("name", ["tiny-nemotron-h", "tiny-jamba"])
def test_dummy_weights_have_a_trained_models_time_steps(serve, checkpoint, name):
    driver = serve(
        checkpoint(name), load_format="dummy", quantize="fp8", kv_cache_dtype="fp8_e4m3fn"
    )
    named = driver.model.decoder.named_parameters()
    steps = softplus(torch.cat([one.data for key, one in named if re.search(r"dt_.*bias", key)]))
    assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert torch.tensor(driver.generate(PROMPTS[2:3], 4)[0].logprobs).isfinite().all()


@slow
@pytest.mark.parametrize("name", ["tiny-mamba2", "tiny-kimi-linear", "tiny-qwen3-next"])
def test_decays_in_float32_are_not_rounded_to_the_models_type(serve, checkpoint, tmp_path, name):
    def change(tensors):
        for key in [key for key in tensors if key.endswith(("A_log", "dt_bias"))]:
            tensors[key] *= 1.001

    def decays(dtype):
        named = serve(folder, dtype=dtype).model.decoder.named_parameters()
        return torch.cat([one.data.flatten() for key, one in named if re.search("A_log|dt_", key)])

    folder = change_tensors(copy_with(checkpoint(name), tmp_path / "model"), change)
    assert decays("bfloat16").equal(decays("float32"))


@slow
def test_a_model_without_attention_matches_in_plain_pytorch(serve, checkpoint):
    driver = serve(checkpoint("tiny-mamba2"), disable_fast_paths=tuple(FastPath))
    assert driver.model.backend.name == "none"
    assert_greedy_match(Reference(checkpoint("tiny-mamba2")), driver.generate(PROMPTS, 8))


@slow
@pytest.mark.parametrize("name", ["tiny-mamba2", "tiny-falcon-h1"])
def test_a_prefix_comes_back_from_the_host_cache(serve, checkpoint, name):
    driver = serve(checkpoint(name), page_count=12, extra_page_count=4, host_page_counts=(64, 64))
    first, *others = random_prompts([90] * 4)
    outputs = [driver.generate([prompt], 4)[0] for prompt in (first, *others, first)]
    assert driver.loaded_pages
    assert outputs[-1].cached_tokens == 80
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
@pytest.mark.parametrize("form", ["fp8-modelopt", "nvfp4-modelopt"])
def test_nemotrons_quantized_checkpoints_match(serve, checkpoint, tmp_path, form):
    """As published, attention stays in the model's type."""
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize(form, checkpoint("even-nemotron"), packed, plain, r"\.gate$|lm_head|[qkvo]_proj")
    driver = serve(packed, disable_fast_paths=(FastPath.ROUNDED_INPUTS,))
    assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


@slow
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("tiny-nemotron-h", r".*mixer\.(in|[qkvo]|up|down|shared_experts\.\w+)_proj"),
        ("tiny-jamba", ["in_proj", "x_proj", "dt_proj", "k_proj"]),
        ("tiny-falcon-h1", ["in_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]),
        ("tiny-lfm2", ["in_proj", "out_proj", "w1", "w2"]),
    ],
)
def test_an_adapter_matches_beside_the_base(serve, checkpoint, tmp_path, name, modules):
    base, merged = checkpoint(name), tmp_path / "merged"
    adapter = save_adapter(base, tmp_path / "adapter", 0, merged, r=4, target_modules=modules)
    driver = serve(base, lora_adapters=(LoRASource("all", str(adapter)),))
    digests = {base: "", merged: driver.model.decoder.adapters.listed[0].digest}
    sinks = {folder: driver.add(PROMPTS[2], 8, adapter=one).sink for folder, one in digests.items()}
    driver.finish_all()
    assert sinks[base].logprobs != sinks[merged].logprobs
    for folder, output in sinks.items():
        assert_greedy_match(Reference(folder), [output])


@slow
@pytest.mark.parametrize("name", ["tiny-nemotron-h", "tiny-granite-hybrid", "tiny-lfm2-moe"])
def test_weights_may_have_the_names_that_transformers_5_uses_inside(
    serve, checkpoint, tmp_path, name
):
    outputs = serve(save_random(name, tmp_path, save_original_format=False)).generate(PROMPTS, 8)
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny-mamba2", {"time_step_limit": [0.2, 1.55]}),
        ("tiny-falcon-mamba", {"mixer_rms_eps": 0.02}),
        ("tiny-nemotron-h", {"n_group": 1}),
    ],
)
def test_a_slightly_wrong_setting_does_not_match(serve, checkpoint, tmp_path, name, changes):
    wrong = copy_with(checkpoint(name), tmp_path / "wrong", **changes)
    outputs = serve(wrong).generate(PROMPTS, 8)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint(name)), outputs)


@slow
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("tiny-lfm2", {"conv_L_cache": 5}, "a convolution over 5 tokens"),
        ("tiny-mamba", {"hidden_act": "gelu"}, "hidden_act"),
        ("tiny-mamba2", {"n_groups": 5}, "no multiple of their groups"),
        ("normed-falcon-h1", {"mamba_norm_before_gate": True}, "mamba_rms_norm"),
    ],
)
def test_what_the_layers_lack_is_not_native(serve, checkpoint, tmp_path, name, changes, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(checkpoint(name), tmp_path / "other", **changes), model_tier="native")


@pytest.mark.parametrize("name", ["tiny-granite-hybrid", "tiny-nemotron-h"])
def test_a_model_without_rope_is_not_lengthened(serve, checkpoint, name):
    with pytest.raises(StartupError, match="need a model with RoPE"):
        serve(checkpoint(name), rope_factor=4.0)
