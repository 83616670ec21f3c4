"""Quantized checkpoints against their dequantized weights in transformers."""

import json
import logging

import pytest
import torch

from checkpoints import change_tensors, copy_with, rounded_copy, save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS, run_every_way
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.rounding import round_to_nearest
from outrider_shard.quantization.scheme import ONLINE_QUANTIZATIONS, read_scheme
from outrider_shard.quantization.unpacked import to_kernel_layout
from packers import PACKERS, quantize
from shard_group import shard_group
from tiny_configs import NATIVE

PROMPTS = random_prompts([1, 16, 45])


@pytest.fixture
def packed(checkpoint, tmp_path):
    """The folders of a quantized model, and of its dequantized copy."""

    def packed(form, name="even-llama", skipped=r"\.gate$|lm_head"):
        folders = tmp_path / "packed", tmp_path / "plain"
        quantize(form, checkpoint(name), *folders, skipped)
        return folders

    return packed


@pytest.mark.parametrize("form", PACKERS)
def test_each_format_matches(serve, packed, device, caplog, form):
    folder, plain = packed(form)
    assert_greedy_match(Reference(plain), run_every_way(serve(folder, costs=FAST_DEVICE, **LIMITS)))
    driver = serve(folder, dtype="bfloat16", disable_fast_paths=(FastPath.ROUNDED_INPUTS,))
    assert_half_precision_match(plain, driver.generate(PROMPTS, 40), torch.bfloat16, device)
    assert not [
        record
        for record in caplog.records
        if record.levelno >= logging.WARNING and "outrider" in record.name
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "codes"),
    [("fp8-channel", torch.float8_e4m3fn), ("w8a8-static", torch.int8), ("w8a16", None)],
)
def test_inputs_are_rounded_where_the_checkpoint_says_so(
    serve, packed, device, fast_paths, form, codes
):
    if FastPath.ROUNDED_INPUTS not in fast_paths:
        pytest.skip("this GPU rounds no inputs")
    folder, plain = packed(form)
    outputs, exact = (
        serve(folder, dtype="bfloat16", disable_fast_paths=off).generate(PROMPTS, 40)
        for off in ((), (FastPath.ROUNDED_INPUTS,))
    )
    assert (outputs[2].logprobs != exact[2].logprobs) == (codes is not None)
    assert_half_precision_match(plain, outputs, torch.bfloat16, device, rounds_inputs_to=codes)


@pytest.mark.parametrize("form", ["gptq-act-order", "fp8-block", "bnb-nf4"])
def test_plain_pytorch_matches_too(serve, packed, form):
    folder, plain = packed(form)
    driver = serve(folder, attention="paged", disable_fast_paths=tuple(FastPath))
    assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


def test_a_quantized_model_drafts_and_checks_drafts(serve, packed):
    folder, plain = packed("gptq-act-order")
    driver = serve(folder, draft_model=str(folder), costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    outputs = driver.generate(PROMPTS, 30)
    assert sum(output.accepted for output in outputs) > 40
    assert_greedy_match(Reference(plain), outputs)


def test_the_weights_before_quantizing_do_not_match(serve, packed, checkpoint):
    outputs = serve(packed("w8a16")[0]).generate(PROMPTS, 8)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint("even-llama")), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NATIVE if name != "tiny-gpt2"])
def test_each_family_matches(serve, packed, name):
    """Their odd widths make blocks run on into the next row. Qwen3.5's smallest stay plain."""
    folder, plain = packed("bnb-nf4", name, r"lm_head|in_proj_[ab]")
    assert_greedy_match(Reference(plain), serve(folder).generate(PROMPTS, 8))


@pytest.mark.parametrize("form", ["fp8-block", "fp8-tensor", "w4a16", "gptq-act-order", "awq"])
def test_experts_match(serve, packed, form):
    folder, plain = packed(form, "even-mixtral")
    assert_greedy_match(Reference(plain), serve(folder).generate(PROMPTS, 8))


@pytest.mark.parametrize("skipped", [r"k_proj|up_proj|lm_head", r"layers\.0"])
def test_any_matrices_may_be_left_plain_and_the_head_may_be_quantized(serve, packed, skipped):
    folder, plain = packed("w4a16-asymmetric", skipped=skipped)
    assert_greedy_match(Reference(plain), serve(folder).generate(PROMPTS, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(
            (form, "even-llama")
            for form in ("gptq-act-order", "awq", "fp8-block", "bnb-nf4-nested")
        ),
        ("w4a16-asymmetric", "even-mixtral"),
        ("w8a8-dynamic", "tiny-phi3"),
    ],
)
def test_two_shards_match(packed, form, name):
    """They cut groups and blocks in two."""
    folder, plain = packed(form, name)
    with shard_group(folder, 2) as group, group.driver(**LIMITS) as driver:
        assert_greedy_match(Reference(plain), run_every_way(driver))


@pytest.mark.parametrize(
    ("form", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("fp8-modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_the_settings_may_be_in_a_file_of_their_own(serve, packed, tmp_path, form, file, content):
    folder, plain = packed(form)
    older = copy_with(folder, tmp_path / "older", quantization_config=None)
    (older / file).write_text(json.dumps(content))
    assert_greedy_match(Reference(plain), serve(older).generate(PROMPTS, 8))


def test_gptqs_second_version_stores_its_zeros_as_they_are(serve, packed, tmp_path):
    folder, plain = packed("gptq-act-order")
    config = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}
    newer = copy_with(folder, tmp_path / "newer", quantization_config=config)
    change_tensors(newer, lambda all: [t.add_(0x11111111) for k, t in all.items() if "qzeros" in k])
    assert_greedy_match(Reference(plain), serve(newer).generate(PROMPTS, 8))


@pytest.mark.parametrize(
    ("flag", "form"),
    [
        ("fp8", "fp8-channel"),
        ("bitsandbytes-nf4", "bnb-nf4"),
        ("bitsandbytes-fp4", "bnb-fp4"),
        ("bitsandbytes", "bnb-int8"),
    ],
)
def test_rounding_at_load_is_as_close_as_the_librarys(flag, form):
    weight = torch.randn(1701, 160, generator=torch.Generator().manual_seed(0)).half().float()
    weight[3] = 0
    ours, theirs = (
        to_kernel_layout(round_to_nearest(weight, flag)).dequantized(),
        PACKERS[form]()[1](weight.clone())[1],
    )
    assert torch.isclose(ours, theirs, atol=1e-6).float().mean() > 0.99
    assert (ours - weight).norm() <= 1.001 * (theirs - weight).norm()


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        *((flag, "tiny-llama") for flag in ONLINE_QUANTIZATIONS),
        ("eetq", "tiny-gpt2"),
        ("fp8", "tiny-mixtral"),
        ("fp8", "tiny-qwen3.5-moe"),
    ],
)
def test_the_flag_serves_the_rounded_weights(serve, checkpoint, tmp_path, flag, name):
    plain = rounded_copy(checkpoint(name), tmp_path / "plain", flag, transposed=name == "tiny-gpt2")
    outputs = serve(checkpoint(name), quantize=flag).generate(PROMPTS, 8)
    assert_greedy_match(Reference(plain), outputs)
    if name == "tiny-mixtral":
        stacked = save_random(name, tmp_path / "stacked", save_original_format=False)
        assert_greedy_match(Reference(plain), serve(stacked, quantize=flag).generate(PROMPTS, 8))


@pytest.mark.parametrize("flag", ["gptq", "fp8"])
def test_random_weights_can_be_quantized(serve, checkpoint, flag):
    runs = [serve(checkpoint("even-llama"), load_format="dummy", quantize=q) for q in (None, flag)]
    plain, quantized = (driver.generate(PROMPTS[2:], 1)[0].logprobs[0] for driver in runs)
    assert 0 < abs(plain - quantized) < 0.5


def ct(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


def w8(kind, **inputs):
    config = ct(type=kind, num_bits=8, strategy="channel")
    config["config_groups"]["all"]["input_activations"] = {"type": kind, "num_bits": 8} | inputs
    return config


@pytest.mark.parametrize(
    ("config", "rounds"),
    [
        (w8("int", strategy="token"), True),
        (w8("float", strategy="group"), True),
        (w8("int", strategy="group"), False),
        (w8("int", symmetric=False), False),
        (w8("float", type="int"), False),
        (ct(num_bits=8), False),
        (ct(), False),
        ({"quant_method": "fp8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, False),
        ({"quant_method": "gptq", "bits": 8}, False),
        ({"load_in_8bit": True}, False),
    ],
)
def test_only_a_checkpoint_made_for_it_lets_inputs_be_rounded(tmp_path, config, rounds):
    assert read_scheme(tmp_path, {"quantization_config": config}).quantize_activations == rounds


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "exl2"}, "format 'exl2' is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with bits 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:a": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "AWQ with version 'gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "Q4"}}}, "Q4"),
        (ct(type="float", num_bits=6), "num_bits 6"),
        (ct(type="float", group_size=64), "FP4 with group_size 64"),
        (ct(type="float", group_size=16, symmetric=False), "FP4 with symmetric False"),
        (ct(strategy="tensor_group"), "'tensor_group'"),
        (ct() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (ct() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (ct() | {"config_groups": 5}, "not valid"),
        ("gptq", "not valid"),
    ],
)
def test_other_formats_are_refused_by_name(serve, checkpoint, tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(checkpoint("even-llama"), tmp_path / "model", quantization_config=config))


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("form", "part", "change", "cause"),
    [
        ("gptq", "qzeros", None, f"{DOWN}.qzeros is missing"),
        ("gptq", "g_idx", lambda t: t + 1, "names groups that have no scale"),
        ("gptq", "qweight", lambda t: t[1:], r"qweight has shape \[39, 192\]"),
        ("awq", "scales", lambda t: t * torch.inf, "not finite"),
        ("fp8-block", "weight_scale", lambda t: t[:, 1:].clone(), "do not fit its group size"),
        ("fp8-tensor", "weight", lambda t: t.to(torch.float8_e5m2), "stored as torch.float8_e5m2"),
        ("w8a8-static", "weight_scale", None, f"{DOWN}.weight_scale is missing"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "not valid"),
        ("bnb-int8", "weight_format", lambda t: t + 2, "tiled order"),
    ],
)
def test_a_broken_tensor_is_named(serve, packed, form, part, change, cause):
    def spoil(tensors):
        old = tensors.pop(f"{DOWN}.{part}")
        tensors |= {f"{DOWN}.{part}": change(old)} if change else {}

    change_tensors(folder := packed(form)[0], spoil)
    with pytest.raises(StartupError, match=cause):
        serve(folder)


def test_a_tensor_that_would_change_the_product_is_not_ignored(serve, packed):
    extra = {f"{DOWN}.pre_quant_scale": torch.ones(320)}
    folder = change_tensors(packed("fp8-modelopt")[0], lambda all: all.update(extra))
    with pytest.raises(StartupError, match=f"{DOWN}.pre_quant_scale is not supported"):
        serve(folder)


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
def test_settings_left_beside_plain_weights_mean_nothing(serve, checkpoint, tmp_path, file):
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model")
    (folder / file).write_text('{"bits": 3}')
    assert serve(folder).model.quantization == ""


def test_what_cannot_be_quantized_so_says_why(serve, packed, checkpoint, tmp_path):
    folder, _ = packed("fp8-channel")
    for model, options, cause in [
        (folder, {"quantize": "eetq"}, "does not fit a checkpoint that is quantized with compr"),
        (checkpoint("tiny-llama"), {"quantize": "awq"}, "needs a checkpoint in that format"),
        (
            checkpoint("tiny-olmo3"),
            {"quantize": "fp8", "model_tier": "transformers"},
            "cannot have",
        ),
        (copy_with(folder, tmp_path / "a", quantization_config=None), {}, "quantization_config"),
    ]:
        with pytest.raises(StartupError, match=cause):
            serve(model, **options)


def test_experts_that_differ_are_refused(serve, packed):
    with pytest.raises(StartupError, match="experts are not all quantized alike"):
        serve(packed("w4a16", "even-mixtral", r"\.gate$|experts\.2")[0])
