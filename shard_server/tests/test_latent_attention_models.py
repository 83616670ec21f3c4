"""Models with latent attention: their cache, their published forms, and each feature with them."""

import json
import logging
from pathlib import Path

import pytest
import torch

from checkpoints import change_tensors, copy_with, save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS
from lora import save_adapter
from matching import Reference, assert_greedy_match
from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ops import reference
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.configs import read_config
from outrider_shard.models.registry import resolve_architecture
from packers import quantize
from shard_group import shard_group
from tiny_configs import CONFIGS
from tiny_latent_configs import YARN

PROMPTS = random_prompts([1, 16, 45, 90])
V2, V3, GLM = "tiny-deepseek-v2", "tiny-deepseek-v3", "tiny-glm4-moe-lite"
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def test_glm_4_7_flash_caches_at_most_56_kb_a_token(tmp_path):
    (tmp_path / "config.json").write_text(text := (SHAPES / "glm-4.7-flash.json").read_text())
    build = BuildContext(reference, torch.bfloat16, torch.device("cpu"), max_positions=64)
    model = resolve_architecture(json.loads(text)).load()(read_config(tmp_path), build)
    caches = [one.cache for layer in model.layers for one in layer.caching_layers]
    assert len(caches) == 47
    assert sum(cache.page_bytes for cache in caches) / PAGE_TOKENS <= 56_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (V3, {"attention": "paged", "disable_fast_paths": tuple(FastPath)}),
        (GLM, {"speculate": 4, **ALWAYS_DRAFTS}),
        (V2, {"kv_cache_dtype": "fp8_e4m3fn"}),
    ],
    ids=["plain PyTorch", "drafts", "FP8 cache"],
)
def test_it_matches_with(serve, checkpoint, caplog, name, settings):
    caplog.set_level(logging.INFO)
    outputs = serve(checkpoint(name), costs=FAST_DEVICE, **settings).generate(PROMPTS, 24)
    assert_greedy_match(Reference(checkpoint(name)), outputs)
    assert any(output.drafted for output in outputs) == ("speculate" in settings)
    is_logged = "leaves the latent cache in torch.float32" in caplog.text
    assert is_logged == ("kv_cache_dtype" in settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.69}},
        {"topk_group": 3},
    ],
)
def test_a_slightly_wrong_setting_does_not_match(serve, checkpoint, tmp_path, changes):
    outputs = serve(copy_with(checkpoint(V3), tmp_path / "wrong", **changes)).generate(PROMPTS, 24)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint(V3)), outputs)


@pytest.mark.slow
def test_deepseek_v2_lite_routes_without_groups(serve, tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "lite", CONFIGS[V2] | {"topk_method": "greedy"})
    folder = save_random("lite", tmp_path)
    assert_greedy_match(Reference(folder), serve(folder, model_tier="native").generate(PROMPTS, 8))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_the_published_form_has_older_keys_its_own_code_and_an_mtp_layer(
    serve, checkpoint, tmp_path, caplog, model_type
):
    scaling = {key: value for key, value in YARN.items() if not key.startswith("rope_")}
    folder = copy_with(
        checkpoint(V3),
        tmp_path / "model",
        model_type=model_type,
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        rope_scaling=scaling | {"type": "yarn", "factor": 32},
        rope_theta=1000,
        num_nextn_predict_layers=1,
        **dict.fromkeys(["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"]),
    )

    def add_mtp_layer(tensors):
        last = {key: one for key, one in tensors.items() if "layers.1." in key}
        tensors |= {key.replace("layers.1.", "layers.2."): one * 2 for key, one in last.items()}

    driver = serve(change_tensors(folder, add_mtp_layer), model_tier="native")
    assert "more layers" not in caplog.text
    assert_greedy_match(Reference(checkpoint(V3)), driver.generate(PROMPTS, 8))


@pytest.mark.slow
def test_kimi_k2_5_serves_text(serve, checkpoint, tmp_path):
    saved = checkpoint("seeing-kimi-k2.5")
    text = json.loads((saved / "config.json").read_text())["text_config"]
    published = {"architectures": ["KimiK25ForConditionalGeneration"]}
    published["text_config"] = text | {"model_type": "kimi_k2"}

    def rename(tensors):
        for key in list(tensors):
            tensors[key.replace("model.blocks.", "model.layers.")] = tensors.pop(key)

    as_published = change_tensors(copy_with(saved, tmp_path / "model", **published), rename)
    for folder in (saved, as_published):
        outputs = serve(folder, model_tier="native").generate(PROMPTS, 8)
        assert_greedy_match(Reference(saved), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-block", "w4a16", "awq", "nvfp4"])
def test_quantized_checkpoints_match(serve, checkpoint, tmp_path, form):
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize(form, checkpoint("even-deepseek-v3"), packed, plain, r"\.gate$|lm_head")
    assert_greedy_match(Reference(plain), serve(packed, model_tier="native").generate(PROMPTS, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        (GLM, 2, ("--pipeline-parallel-size", 2)),
        (V2, 2, ("--enable-expert-parallel",)),
        ("even-deepseek-v3", 4, ("--enable-expert-parallel",)),
    ],
)
def test_stages_and_expert_parallelism_match(checkpoint, name, ranks, flags):
    with shard_group(checkpoint(name), ranks, *flags) as group, group.driver(**LIMITS) as driver:
        outputs = driver.generate(PROMPTS, 12) + driver.generate(PROMPTS, 4)
    assert outputs[-1].cached_tokens == 80
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
def test_an_adapter_of_kv_b_proj_is_refused_by_name(serve, checkpoint, tmp_path):
    save_adapter(checkpoint(V3), tmp_path, r=4, target_modules=["q_b_proj", "kv_b_proj"])
    with pytest.raises(StartupError, match=r"self_attn\.kv_b_proj, which latent attention"):
        serve(checkpoint(V3), lora_adapters=(LoRASource("all", str(tmp_path)),))
