"""An FP8 cache without scales in the checkpoint, for keys and values of extreme sizes.

Each such model must be about as close to its exact logprobs as an ordinary one is with that cache.
"""

import shutil
from functools import partial

import pytest
import torch

from checkpoints import change_tensors
from driving import random_prompts
from matching import Reference
from outrider_kernels.attention import AttentionSpec
from outrider_kernels.fast_paths import FastPath
from outrider_shard.quantization import kv_cache_scales
from outrider_shard.quantization.kv_cache_ranges import measure_ranges
from shard_group import shard_group

PROMPTS = random_prompts([20, 45, 70])
E4M3 = {"kv_cache_dtype": "fp8_e4m3fn"}


def trade(grown, shrunk, factor, tensors, rows=slice(None)):
    """Leaves the model's answers as they are."""
    for key, tensor in tensors.items():
        if key.endswith("o_proj.bias"):
            continue
        if f"self_attn.{grown}" in key:
            tensor[rows] *= factor
        elif f"self_attn.{shrunk}" in key:
            tensor[rows] /= factor


def value_bias(tensors):
    for layer in range(2):
        own = f"model.layers.{layer}.self_attn"
        tensors[f"{own}.v_proj.bias"] += 600
        tensors[f"{own}.o_proj.bias"] -= 600 * tensors[f"{own}.o_proj.weight"].sum(1)


def key_bias(size, tensors):
    """As Qwen2.5's first layer has it: on the channels that RoPE turns most slowly."""
    width = len(tensors["model.layers.0.self_attn.k_proj.bias"])
    for name, bias in (("k_proj", size), ("q_proj", 8)):
        by_head = tensors[f"model.layers.0.self_attn.{name}.bias"].view(-1, width)
        by_head[:, [width // 2 - 1, width - 2]] = bias


def with_scales_of_one(tensors):
    trade("k_proj", "q_proj", 3000, tensors)
    tensors |= {f"model.layers.{i}.self_attn.k_scale": torch.ones(1) for i in range(2)}


EXTREMES = {
    "large keys": ("tiny-qwen2", partial(trade, "k_proj", "q_proj", 3e5)),
    "large queries, tiny keys": ("tiny-qwen2", partial(trade, "q_proj", "k_proj", 1e6)),
    "a few large keys": (
        "tiny-qwen2",
        partial(trade, "k_proj", "q_proj", 1e6, rows=slice(3, None, 16)),
    ),
    "large values": ("tiny-llama", partial(trade, "v_proj", "o_proj", 3e5)),
    "tiny values": ("tiny-llama", partial(trade, "o_proj", "v_proj", 1e6)),
    "large normed keys": ("tiny-qwen3", partial(trade, "k_norm", "q_norm", 3e5)),
    "tiny normed keys": ("tiny-qwen3", partial(trade, "q_norm", "k_norm", 1e6)),
    "a value bias": ("tiny-llama", value_bias),
    "scales of one": ("tiny-qwen2", with_scales_of_one),
}


def changed(source, folder, change):
    return change_tensors(shutil.copytree(source, folder), change)


def mean_error(folder, driver):
    outputs, exact = driver.generate(PROMPTS, 16), Reference(folder)
    errors = [exact.logprobs(output) - torch.tensor(output.logprobs) for output in outputs]
    return torch.cat(errors).abs().mean()


def cache_bytes(driver):
    return [cache.dtype.itemsize for cache in driver.model.decoder.caches]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, E4M3) for case in EXTREMES),
        ("large keys", {"kv_cache_dtype": "fp8_e5m2"}),
        ("tiny values", {"kv_cache_dtype": "fp8_e5m2"}),
        ("large queries, tiny keys", E4M3 | {"dtype": "bfloat16"}),
        ("large normed keys", E4M3 | {"dtype": "bfloat16"}),
        ("tiny values", E4M3 | {"quantize": "eetq"}),
        ("a value bias", E4M3 | {"attention": "paged", "disable_fast_paths": tuple(FastPath)}),
        ("large keys", E4M3 | {"attention": "paged", "disable_fast_paths": tuple(FastPath)}),
    ],
)
def test_nothing_is_clipped_or_flushed_to_zero(serve, checkpoint, tmp_path, case, options):
    name, change = EXTREMES[case]
    folder = changed(checkpoint(name), tmp_path / "model", change)
    driver, usual = serve(folder, **options), serve(checkpoint(name), **options)
    assert cache_bytes(driver) == [1, 1]
    assert mean_error(folder, driver) < 2 * mean_error(checkpoint(name), usual)


@pytest.mark.parametrize(("bias", "itemsize"), [(6, 1), (600, 4)])
def test_a_value_bias_stays_in_the_cache_of_a_layer_with_sinks(
    serve, checkpoint, tmp_path, bias, itemsize
):
    """A sink takes its share of the bias, so that cannot be added back after attention."""

    def change(tensors):
        tensors["model.layers.0.self_attn.v_proj.bias"][::8] += bias

    source = checkpoint("tiny-gpt-oss")
    driver = serve(folder := changed(source, tmp_path / "model", change), **E4M3)
    assert cache_bytes(driver) == [itemsize, 1]
    assert mean_error(folder, driver) < 2 * mean_error(source, serve(source, **E4M3))


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-phi3", "tiny-gemma3", "tiny-qwen3.5"])
def test_scales_fit_each_kind_of_layer(serve, checkpoint, monkeypatch, name):
    """Powers of two change nothing but the smallest numbers, so any that fit give one result."""

    def first_logprobs():
        outputs = serve(checkpoint(name), **E4M3).generate(PROMPTS, 1)
        return torch.tensor([output.logprobs for output in outputs])

    usual = first_logprobs()
    monkeypatch.setattr(kv_cache_scales, "_LEAST_SPREAD", 8.0)
    assert 0 < (first_logprobs() - usual).abs().max() < 0.1


@pytest.mark.parametrize("size", [100, 600])
def test_a_layer_with_a_large_key_bias_keeps_the_models_type(serve, checkpoint, tmp_path, size):
    """No scale would help: rounding a key of 100 moves it by up to 4."""
    plain = checkpoint("tiny-qwen2")
    folder = changed(plain, tmp_path / "model", partial(key_bias, size))
    driver = serve(folder, **E4M3)
    assert cache_bytes(driver) == [4, 1]
    assert mean_error(folder, driver) < mean_error(plain, serve(plain, **E4M3))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_on_a_gpu_it_stays_close_to_a_16_bit_cache(serve, checkpoint, tmp_path, dtype):
    def change(tensors):
        key_bias(600, tensors)
        trade("o_proj", "v_proj", 1e3, tensors)
        if dtype == "bfloat16":
            trade("q_proj", "k_proj", 2.0**20, tensors)

    plain = checkpoint("gpu-qwen2")
    folder = changed(plain, tmp_path / "model", change)
    driver = serve(folder, dtype=dtype, **E4M3)
    assert cache_bytes(driver) == [2, 1, 1, 1]
    of_16_bits = mean_error(folder, serve(folder, dtype=dtype, attention="flashdecoding"))
    of_fp8 = mean_error(plain, serve(plain, dtype=dtype, **E4M3))
    assert mean_error(folder, driver) < 2 * (of_16_bits + of_fp8)


def test_no_input_passes_the_measured_limit():
    weight = torch.randn(3 * 16, 512, generator=torch.Generator().manual_seed(1))
    weight *= torch.logspace(-3, 3, 512)

    def project(x):
        return torch.rms_norm(x, (512,)) @ weight.T + 50

    attention_spec = AttentionSpec(1, 1, 16, 16, 1, 1.0, torch.float32, torch.device("cpu"))
    _, keys, values = measure_ranges(project, 512, attention_spec, None)
    _, worst_keys, worst_values = project(weight).diagonal().view(3, 16)  # each along its own row
    assert (worst_values <= values.mean + values.reach).all()
    assert (torch.hypot(*worst_keys.chunk(2)).repeat(2) <= keys.reach).all()
    assert (values.mean + values.reach < 2 * worst_values).all()


@pytest.mark.slow
def test_each_shard_finds_the_scales_of_its_heads(serve, checkpoint, tmp_path):
    name, change = EXTREMES["large values"]
    folder = changed(checkpoint(name), tmp_path / "model", change)
    usual = mean_error(checkpoint(name), serve(checkpoint(name), **E4M3))
    with shard_group(folder, 2, "--kv-cache-dtype", "fp8_e4m3fn") as group, group.driver() as both:
        assert mean_error(folder, both) < 2 * usual
