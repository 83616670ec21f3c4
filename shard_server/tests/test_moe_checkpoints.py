"""Models with a shared expert and linear attention, in the layouts in which they are published."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import change_tensors, save_random
from driving import random_prompts
from every_way import LIMITS, run_every_way
from lora import save_adapter
from matching import Reference, assert_greedy_match
from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.quantization import experts
from packers import GROUP, quantize, quantize_fp8_blocks
from shard_group import shard_group

PROMPTS = random_prompts([1, 21])
WRAPPED, NEXT, QWEN2 = "even-qwen3.5-moe", "even-qwen3-next", "even-qwen2-moe"
# What Qwen's FP8 checkpoints leave in bfloat16. Its GPTQ ones quantize only the routed experts.
SMALL = r"lm_head|embed_tokens|visual|\.gate$|shared_expert_gate|in_proj_(a|b|ba)$|conv1d"
ALL_BUT_EXPERTS = rf"{SMALL}|attn|shared_expert"
EXPERT = "model.layers.0.mlp.experts.3"


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    """Two experts' gate_up_proj at a time, so that the last batch is short."""
    monkeypatch.setattr(experts, "_CPU_BATCH_WEIGHTS", 2 * 256 * 128)
    monkeypatch.setattr(experts, "_GPU_BATCH_WEIGHTS", 2 * 256 * 128)


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    folder = save_random(WRAPPED, tmp_path_factory.mktemp("stacked"), save_original_format=False)
    tensors = load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.down_proj" in tensors
    return folder


@pytest.fixture
def packed(checkpoint, stacked, tmp_path):
    """The folders of a quantized model, and of its dequantized copy."""

    def packed(form, name, skipped=SMALL):
        source = stacked if name == "stacked" else checkpoint(name)
        folders = tmp_path / "packed", tmp_path / "plain"
        if form == "fp8":
            quantize_fp8_blocks(source, *folders, skipped)
        else:
            quantize(form, source, *folders, skipped)
        return folders

    return packed


def has_folded_shared_expert(driver):
    return driver.model.decoder.layers[0].mlp.shared_expert is None


def test_stacked_experts_in_the_wrapper_with_mtp_tensors_aside(serve, stacked, tmp_path, caplog):
    folder = shutil.copytree(stacked, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    inner = {key: key.removeprefix("model.language_model.") for key in tensors}
    mtp = {
        f"mtp.{name}": torch.full_like(tensors[key], torch.nan)
        for key, name in inner.items()
        if name.startswith(("layers.0.", "norm."))
    }
    save_file(mtp, folder / "mtp.safetensors")
    (folder / "model.safetensors").rename(folder / "main.safetensors")
    files = dict.fromkeys(tensors, "main.safetensors") | dict.fromkeys(mtp, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with caplog.at_level(logging.WARNING):
        outputs = serve(folder, model_tier="native").generate(PROMPTS, 8)
    assert "not used" not in caplog.text and "more layers" not in caplog.text
    assert_greedy_match(Reference(stacked), outputs)


@pytest.mark.parametrize(
    ("form", "name", "skipped", "folds"),
    [
        ("fp8", WRAPPED, SMALL, True),
        ("fp8", "stacked", SMALL, True),
        ("gptq", WRAPPED, ALL_BUT_EXPERTS, False),
        ("awq", NEXT, SMALL, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("fp8", NEXT, SMALL, True),
                ("fp8", QWEN2, SMALL, False),
                ("fp8-channel", WRAPPED, rf"{SMALL}|linear_attn", True),
                ("awq", WRAPPED, rf"{ALL_BUT_EXPERTS}|layers\.1\.", False),
                ("awq", QWEN2, SMALL, False),
                ("gptq", NEXT, SMALL, True),
                ("gptq", QWEN2, SMALL, False),
                ("gptq-8bit", WRAPPED, SMALL, True),
                ("w4a16-asymmetric", NEXT, SMALL, True),
                ("bnb-int8", QWEN2, SMALL, False),
                *((form, "even-qwen3.5", SMALL, None) for form in ("fp8", "awq", "gptq")),
            ]
        ),
    ],
    ids=lambda value: "" if "|" in str(value) else str(value),
)
def test_each_quantized_layout_matches(serve, packed, form, name, skipped, folds):
    folder, plain = packed(form, name, skipped)
    driver = serve(folder)
    assert folds is None or has_folded_shared_expert(driver) == folds
    assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), [("fp8", "stacked"), ("gptq", NEXT)])
def test_so_they_do_on_shards_that_share_a_key_head(packed, form, name):
    folder, plain = packed(form, name)
    with shard_group(folder, 2) as group, group.driver(**LIMITS) as driver:
        assert_greedy_match(Reference(plain), run_every_way(driver))


def test_each_expert_may_have_an_act_order_of_its_own(serve, packed):
    """Swapping two groups' numbers changes no weight."""

    def swap_groups(tensors):
        for part in ("scales", "qzeros"):
            tensors[f"{EXPERT}.down_proj.{part}"] = tensors[f"{EXPERT}.down_proj.{part}"].flip(0)
        tensors[f"{EXPERT}.down_proj.g_idx"] = 1 - tensors[f"{EXPERT}.down_proj.g_idx"]

    folder, plain = packed("gptq-act-order", NEXT)
    outputs = serve(change_tensors(folder, swap_groups)).generate(PROMPTS, 8)
    assert_greedy_match(Reference(plain), outputs)


def test_a_broken_expert_is_named(serve, packed, tmp_path):
    folder, plain = packed("fp8", NEXT)
    scale, weight = f"{EXPERT}.up_proj.weight_scale_inv", f"{EXPERT}.up_proj.weight"
    unquantized = {weight: load_file(plain / "model.safetensors")[weight]}
    faults = {
        f"{scale} is missing|{weight}_scale is missing": lambda all: all.pop(scale),
        f"{EXPERT}.up_proj .* not finite": lambda all: all[scale].fill_(torch.inf),
        f"{EXPERT}.up_proj .* has shape": lambda all: all.update({weight: all[weight][1:]}),
        "experts are not all quantized alike": lambda all: all.update(unquantized),
    }
    for index, (cause, change) in enumerate(faults.items()):
        with pytest.raises(StartupError, match=cause):
            serve(change_tensors(shutil.copytree(folder, tmp_path / str(index)), change))


def test_stacked_scales_for_other_experts_are_refused(serve, packed):
    scale = "model.language_model.layers.0.mlp.experts.down_proj_scale_inv"
    folder, _ = packed("fp8", "stacked")
    with pytest.raises(StartupError, match=f"{scale} has shape"):
        serve(change_tensors(folder, lambda all: all.update({scale: all[scale][1:]})))


def test_random_weights_have_the_layout_of_a_block_fp8_checkpoint(serve, packed):
    def layout(weight):
        if isinstance(weight, list):
            return [layout(one) for one in weight]
        if isinstance(weight, torch.Tensor):
            return weight.shape, weight.dtype
        changes = (weight.scales.diff(dim=-2) != 0).any(-1)  # from one row to the next
        return layout([*weight.tensors.values()]), weight.quantize_activations, changes.tolist()

    folder, _ = packed("fp8", WRAPPED)
    options = {"attention": "paged", "disable_fast_paths": tuple(FastPath)}
    real, random = (
        {name: layout(one.data) for name, one in driver.model.decoder.named_parameters()}
        for driver in (serve(folder, **options), serve(folder, load_format="dummy", **options))
    )
    assert random == real
    quantized, beta_dt = random["model.layers.0.linear_attn.in_proj.weight"]
    assert quantized[2].index(True) == GROUP - 1 and beta_dt == ((8, 128), torch.float32)


def test_an_adapter_on_routed_experts_is_refused_by_name(serve, checkpoint, tmp_path):
    base, settings = checkpoint(QWEN2), {"r": 2, "target_modules": ["q_proj"]}
    on_stacks = save_adapter(
        base, tmp_path / "stacks", target_parameters=["mlp.experts.down_proj"], **settings
    )
    with pytest.raises(StartupError, match=r"target_parameters to .*experts\.down_proj"):
        serve(base, lora_adapters=(LoRASource("a", str(on_stacks)),))

    def to_expert(tensors):
        """As PEFT saved them under transformers 4."""
        for key in list(tensors):
            tensors[key.replace("self_attn", "mlp.experts.3")] = tensors.pop(key)

    on_one = change_tensors(save_adapter(base, tmp_path / "one", **settings), to_expert)
    with pytest.raises(StartupError, match=r"it adapts layers\.0\.mlp\.experts\.3.*routed experts"):
        serve(base, lora_adapters=(LoRASource("a", str(on_one)),))
