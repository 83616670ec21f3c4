"""A model with an FP8 cache, against transformers with its keys and values rounded alike."""

import shutil

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from checkpoints import change_tensors
from driving import FAST_DEVICE
from every_way import LIMITS, run_every_way
from matching import Reference
from outrider_runtime.errors import StartupError
from outrider_shard.kv_cache.sizing import page_bytes


def assert_rounds_alike(folder, outputs, fp8, scales=(1, 1)):
    """A value on the border of two may go either way, so the match is not one of every token."""

    def attend(module, queries, keys, values, *args, **kwargs):
        largest = torch.finfo(fp8).max
        keys, values = (
            (one / scale).clamp(-largest, largest).to(fp8).float() * scale
            for one, scale in zip((keys, values), scales, strict=True)
        )
        return AttentionInterface()["sdpa"](module, queries, keys, values, *args, **kwargs)

    AttentionInterface.register("rounded", attend)
    AttentionMaskInterface.register("rounded", AttentionMaskInterface()["sdpa"])
    ours = torch.tensor([logprob for output in outputs for logprob in output.logprobs])
    alike, exact = (
        (torch.cat([reference.logprobs(output) for output in outputs]) - ours).abs()
        for reference in (Reference(folder, attn_implementation="rounded"), Reference(folder))
    )
    assert alike.median() < 1e-4 < 1e-2 < exact.median()
    assert alike.mean() < exact.mean() / 10


@pytest.mark.parametrize("kind", ["e4m3fn", "e5m2"])
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mistral"])
def test_it_matches_in_a_quarter_of_float32s_memory(serve, checkpoint, name, kind):
    driver = serve(checkpoint(name), kv_cache_dtype=f"fp8_{kind}", costs=FAST_DEVICE, **LIMITS)
    assert_rounds_alike(checkpoint(name), run_every_way(driver), getattr(torch, f"float8_{kind}"))
    assert 4 * sum(page_bytes(driver.model)) == sum(page_bytes(serve(checkpoint(name)).model))


def with_scales(source, folder, names, scales):
    def add(tensors):
        for layer in range(2):
            for name, scale in zip(names, scales, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = scale.clone()

    return change_tensors(shutil.copytree(source, folder), add)


@pytest.mark.parametrize(
    ("name", "names", "keys", "values"),
    [
        ("tiny-llama", ("k_scale", "v_scale"), [[[0.03]], [[0.005]], [[70.0]]], [0.004]),
        ("tiny-qwen3", ("k_proj.k_scale", "v_proj.v_scale"), 0.0045, 0.37),
    ],
)
def test_a_checkpoints_scales_are_used(serve, checkpoint, tmp_path, name, names, keys, values):
    scales = torch.tensor(keys), torch.tensor(values)
    folder = with_scales(checkpoint(name), tmp_path / "model", names, scales)
    outputs = run_every_way(serve(folder, kv_cache_dtype="fp8_e4m3fn", **LIMITS))
    assert_rounds_alike(checkpoint(name), outputs, torch.float8_e4m3fn, scales)


def test_a_scale_of_zero_is_refused(serve, checkpoint, tmp_path):
    folder = with_scales(
        checkpoint("tiny-llama"), tmp_path / "model", ["kv_scale"], [torch.zeros(1)]
    )
    with pytest.raises(StartupError, match="kv_scale is not a positive scale"):
        serve(folder, kv_cache_dtype="fp8_e5m2")
