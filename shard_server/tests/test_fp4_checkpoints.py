"""MXFP4 and NVFP4 checkpoints in each library's layout, against their dequantized weights."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import change_tensors, copy_with
from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_kernels.ops import reference
from outrider_kernels.quantized import Fp4Weight
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.configs import read_config
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.registry import resolve_architecture
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.quantization.rounding import round_to_nearest
from outrider_shard.quantization.scheme import read_scheme
from outrider_shard.weights.readers import Checkpoint, RandomWeights
from packers import PACKERS, quantize, quantize_stacks
from shard_group import shard_group

CPU = torch.device("cpu")
PROMPTS = random_prompts([1, 16, 45])
STACKED = ("even-gpt-oss", "even-llama4", "even-gemma4-moe")


@pytest.fixture
def packed(checkpoint, tmp_path):
    """The folders of a quantized model, and of its dequantized copy."""

    def packed(form, name="even-llama", separate=False):
        folders = tmp_path / "packed", tmp_path / "plain"
        if name in STACKED:
            quantize_stacks(form, checkpoint(name), *folders, separate=separate)
        else:
            quantize(form, checkpoint(name), *folders, r"gate$|lm_head|visual|in_proj_[ab]")
        return folders

    return packed


def four_bit_weights(folder, *, rank=0, ranks=1, online=None):
    """By name, those of a model on PyTorch's ops. With `online`, the weights are random."""
    raw = read_raw_config(folder)
    method = quant_method_for(read_scheme(folder, raw), online)
    state = ParallelState(tp_rank=rank, tp_size=ranks)
    build = BuildContext(reference, torch.float32, CPU, state, method, max_positions=64)
    model = resolve_architecture(raw).load()(read_config(folder), build)
    source = RandomWeights(CPU, torch.float32) if online else Checkpoint(folder, CPU, torch.float32)
    model.load_weights(source)
    loaded = {name: parameter.data for name, parameter in model.named_parameters()}
    return {name: one for name, one in loaded.items() if isinstance(one, Fp4Weight)}


@pytest.mark.parametrize(
    ("form", "name", "separate"),
    [
        ("nvfp4", "even-qwen2-moe", True),
        ("mxfp4-openai", "even-gpt-oss", False),
        ("nvfp4-modelopt", "even-llama4", False),
        ("nvfp4-modelopt", "even-gemma4-moe", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("nvfp4-modelopt", "even-qwen3.5-moe", True),
                ("mxfp4", "even-qwen2-moe", True),
                ("nvfp4-modelopt", "even-gpt-oss", False),
                ("mxfp4", "even-gpt-oss", True),
                ("nvfp4", "even-llama4", True),
                ("mxfp4", "even-gemma4-moe", True),
            ]
        ),
    ],
)
def test_experts_match(serve, packed, form, name, separate):
    folder, plain = packed(form, name, separate)
    assert_greedy_match(Reference(plain), serve(folder).generate(PROMPTS, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "name", "flags"),
    [
        ("nvfp4", "even-llama", ()),
        ("mxfp4", "even-qwen2-moe", ("--pipeline-parallel-size", 2)),
        ("mxfp4-openai", "even-gpt-oss", ()),
        ("nvfp4-modelopt", "even-gpt-oss", ()),
    ],
)
def test_two_shards_match(packed, form, name, flags):
    folder, plain = packed(form, name)
    with shard_group(folder, 2, *flags) as group, group.driver() as driver:
        assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


def test_shards_keep_the_stored_bytes_in_whole_blocks(packed):
    folder, name = packed("mxfp4-openai", "even-gpt-oss")[0], "model.layers.1.mlp.experts.down_proj"
    parts = [four_bit_weights(folder, rank=rank, ranks=2)[name] for rank in range(2)]
    assert sorted(part.inputs for part in parts) == [64, 96]
    stored = load_file(folder / "model.safetensors")
    assert torch.cat([part.codes for part in parts], 2).equal(stored[f"{name}_blocks"].flatten(2))
    assert torch.cat([part.scales for part in parts], 2).equal(stored[f"{name}_scales"])


def test_modelopts_own_file_may_mix_formats(serve, checkpoint, tmp_path):
    """With FP8 keys beside NVFP4 queries and values, the three cannot be fused."""
    steps = [tmp_path / name for name in ("nvfp4", "half-plain", "fp8", "plain")]
    quantize("nvfp4-modelopt", checkpoint("even-llama"), *steps[:2], "k_proj|lm_head")
    quantize("fp8-modelopt", steps[1], *steps[2:], "^(?!.*k_proj)")
    keys = {k: v for k, v in load_file(steps[2] / "model.safetensors").items() if "k_proj" in k}
    folder = copy_with(steps[0], tmp_path / "mixed", quantization_config=None)
    change_tensors(folder, lambda tensors: tensors.update(keys))
    layers = {"q_proj": {"quant_algo": "W4A16_NVFP4"}, "k_proj": {"quant_algo": "FP8"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    settings["kv_cache_quant_algo"] = "FP8"
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_greedy_match(Reference(steps[3]), serve(folder).generate(PROMPTS, 8))


@pytest.mark.parametrize("flag", ["mxfp4", "nvfp4"])
def test_rounding_at_load_is_as_close_as_compressed_tensors(flag):
    weight = torch.randn(300, 160, generator=torch.Generator().manual_seed(0))
    ours, theirs = round_to_nearest(weight, flag).dequantized(), PACKERS[flag]()[1](weight)[1]
    assert (ours - weight).norm() <= 1.001 * (theirs - weight).norm()


@pytest.mark.parametrize(
    ("config", "fp4_format"),
    [
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            "mxfp4",
        ),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}}, "nvfp4"),
        ({"quant_algo": "NVFP4", "ignore": [r"re:.*attn\.[qkvo]_proj$"]}, "nvfp4"),
    ],
)
def test_random_weights_follow_the_config(checkpoint, tmp_path, config, fp4_format):
    folder = copy_with(checkpoint("even-gpt-oss"), tmp_path / "model", quantization_config=config)
    like = read_scheme(folder, read_raw_config(folder)).like
    weights = four_bit_weights(folder, online=like)
    assert len(weights) == 4
    for name, stack in weights.items():
        assert ("experts" in name, stack.format) == (True, fp4_format)
        assert stack.dequantized().std() == pytest.approx(0.02, rel=0.15)
        assert not stack[0].codes.equal(stack[1].codes)


def with_byte(byte):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = byte
        return tensor

    return change


DOWN, STACK = "model.layers.1.mlp.down_proj", "model.layers.1.mlp.experts.down_proj"
FAULTS = {
    ("nvfp4-modelopt", "even-llama"): [
        (f"{DOWN}.weight_scale", None, "is missing"),
        (f"{DOWN}.weight_scale_2", None, "is missing"),
        (f"{DOWN}.weight_scale", lambda t: t[:, 1:].clone(), r"has shape \[192, 19\]"),
        (f"{DOWN}.weight_scale", lambda t: t.flatten(), r"has shape \[3840\]"),  # as if swizzled
        (f"{DOWN}.weight_scale", lambda t: t.float(), "is stored as torch.float32"),
        (f"{DOWN}.weight_scale", lambda t: t.view(torch.uint8), "is stored as torch.uint8"),
        (f"{DOWN}.weight_scale", with_byte(0x7F), "has a scale that is NaN"),
        (f"{DOWN}.weight_scale", with_byte(0xB8), "has a scale that is NaN or negative"),
        (f"{DOWN}.weight_scale_2", lambda t: t * torch.nan, "is negative or gives no finite"),
        (f"{DOWN}.weight", lambda t: t.unflatten(1, (-1, 8)), "has .* an unknown 4-bit layout"),
        (f"{DOWN}.pre_quant_scale", lambda _: torch.ones(320), "is not supported"),
    ],
    ("nvfp4", "even-llama"): [
        (f"{DOWN}.weight_global_scale", lambda t: t * 0, "is negative or gives no finite"),
        (f"{DOWN}.weight_global_scale", lambda t: t / 0, "is negative or gives no finite"),
        (f"{DOWN}.weight_zero_point", lambda _: torch.ones(192, 20), "are not supported"),
    ],
    ("mxfp4-openai", "even-gpt-oss"): [
        (f"{STACK}_scales", None, "is missing"),
        (f"{STACK}_scales", lambda t: t[1:], r"has shape \[3, 160, 5\]"),
        (f"{STACK}_scales", lambda t: t.mT.contiguous(), r"has shape \[5, 160\]"),
        (f"{STACK}_scales", with_byte(0xFF), "has a scale that is NaN"),
        (f"{STACK}_scales", with_byte(0xFE), "gives weights .* overflow torch.float32$"),
        (f"{STACK}_blocks", lambda t: t.flatten(2), "has .* an unknown 4-bit layout"),
    ],
}


@pytest.mark.parametrize(("form", "name"), FAULTS)
def test_a_broken_tensor_is_named_before_any_weight_is_read(
    serve, packed, tmp_path, monkeypatch, form, name
):
    folder, _ = packed(form, name)
    monkeypatch.setattr(CausalLM, "load_weights", lambda *_: pytest.fail("it began to read"))
    for index, (key, change, cause) in enumerate(FAULTS[form, name]):

        def spoil(tensors, key=key, change=change):
            old = tensors.pop(key, None)
            tensors |= {key: change(old)} if change else {}

        with pytest.raises(StartupError, match=f"{re.escape(key)} {cause}"):
            serve(change_tensors(copy_with(folder, tmp_path / str(index)), spoil))


@pytest.mark.parametrize(
    ("form", "name", "found"),
    [("nvfp4", "even-llama", "weight_packed"), ("mxfp4-openai", "even-gpt-oss", "_blocks")],
)
def test_a_lost_quantization_config_is_named(serve, packed, tmp_path, form, name, found):
    folder = copy_with(packed(form, name)[0], tmp_path / "lost", quantization_config=None)
    with pytest.raises(StartupError, match=f"{found}, for which config.json needs a quantization"):
        serve(folder)


def test_weights_beyond_float16_are_refused_in_it(serve, packed):
    folder = packed("mxfp4")[0]
    change_tensors(folder, lambda tensors: with_byte(127 + 14)(tensors[f"{DOWN}.weight_scale"]))
    with pytest.raises(StartupError, match=r"overflow torch\.float16; use --dtype bfloat16"):
        serve(folder, dtype="float16")
    serve(folder)
