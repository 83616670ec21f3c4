"""FP8 checkpoints with the settings and the spare tensors that their publishers give them."""

from functools import partial

import pytest
import torch

from checkpoints import change_tensors, copy_with
from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.scheme import read_scheme
from packers import quantize

_STATIC = {"dynamic": False, "num_bits": 8, "type": "float"}
PRODUCER = {"producer": {"name": "modelopt", "version": "0.31.0"}}
MODELOPT = PRODUCER | {
    "config_groups": {"group_0": {"input_activations": _STATIC, "weights": _STATIC}},
    "ignore": ["lm_head"],
    "quant_algo": "FP8",
    "kv_cache_scheme": "FP8",
}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


@pytest.fixture(scope="module")
def fp8(checkpoint, tmp_path_factory):
    """With one scale a matrix, and its dequantized copy."""
    root = tmp_path_factory.mktemp("fp8")
    quantize("fp8-modelopt", checkpoint("even-llama"), root / "packed", root / "plain", "lm_head")
    return root / "packed", Reference(root / "plain")


@pytest.mark.parametrize(
    ("config", "weight_scale", "spare"),
    [
        (MODELOPT, "weight_scale", ["input_scale", "k_scale", "k_bias"]),
        ({"quant_algo": "FP8"}, "weight_scale", ["input_scale"]),
        (STATIC_FP8, "weight_scale_inv", ["activation_scale"]),
        (STATIC_FP8, "weight_scale", ["act_scale", "output_scale"]),
        (STATIC_FP8 | {"fmt": "float8_e4m3fn"}, "weight_scale_inv", []),  # as MiniMax M2
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", ["input_scale_ub"]),
    ],
)
def test_it_loads_and_matches(serve, fp8, tmp_path, config, weight_scale, spare):
    def respell(tensors):
        for key in [key for key in tensors if key.endswith(".weight_scale")]:
            module = key.removesuffix(".weight_scale")
            tensors[f"{module}.{weight_scale}"] = tensors.pop(key)
            tensors |= {f"{module}.{part}": torch.tensor(0.03).bfloat16() for part in spare}

    packed, reference = fp8
    folder = change_tensors(copy_with(packed, tmp_path / "a", quantization_config=config), respell)
    assert_greedy_match(reference, serve(folder).generate(random_prompts([20]), 4))


def test_ministral_3_loads_in_its_wrapper_with_static_fp8(serve, checkpoint, tmp_path):
    def respell(tensors):
        for key in [key for key in tensors if key.endswith(".weight_scale")]:
            tensors[f"{key}_inv"] = tensors.pop(key).reshape(())
            tensors[key.replace("weight_scale", "activation_scale")] = torch.tensor(0.03)

    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize("fp8-modelopt", checkpoint("seeing-ministral3"), packed, plain, "vision_tower|lm_head")
    folder = copy_with(packed, tmp_path / "static", quantization_config=STATIC_FP8)
    driver = serve(change_tensors(folder, respell), model_tier="native")
    assert_greedy_match(Reference(plain), driver.generate(random_prompts([50]), 4))


@pytest.mark.slow
def test_granite_4_has_a_scale_for_each_row_of_its_stacked_experts(serve, checkpoint, tmp_path):
    def pack(tensors, *, is_stored):
        for key in [key for key in tensors if key.endswith("put_linear.weight")]:
            scales = tensors[key].abs().amax(-1, keepdim=True) / 448
            codes = (tensors[key] / scales).to(torch.float8_e4m3fn)
            tensors[key] = codes if is_stored else codes.float() * scales
            tensors |= {f"{key}_scale": scales} if is_stored else {}

    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}
    source = checkpoint("tiny-granite-hybrid")
    packed = copy_with(source, tmp_path / "packed", quantization_config=config)
    plain = change_tensors(copy_with(source, tmp_path / "plain"), partial(pack, is_stored=False))
    driver = serve(change_tensors(packed, partial(pack, is_stored=True)), model_tier="native")
    assert_greedy_match(Reference(plain), driver.generate(random_prompts([20]), 4))


@pytest.mark.slow
def test_minimax_m2_names_no_type_and_is_not_float32(serve, checkpoint, tmp_path):
    saved = checkpoint("tiny-minimax-m2")
    named, unnamed = (
        copy_with(saved, tmp_path / str(one), dtype=one) for one in ("bfloat16", None)
    )
    assert serve(unnamed, dtype=None).model.dtype == serve(named, dtype=None).model.dtype


def test_modelopt_may_have_calibrated_only_the_cache(serve, checkpoint, tmp_path):
    config = PRODUCER | {"ignore": [], "kv_cache_scheme": "FP8"}
    folder = copy_with(checkpoint("even-llama"), tmp_path / "model", quantization_config=config)
    older = PRODUCER | {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    outputs = serve(folder).generate(random_prompts([20]), 4)
    assert_greedy_match(Reference(checkpoint("even-llama")), outputs)
    assert read_scheme(folder, {"quantization_config": older}) is None


def test_modelopts_other_formats_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="ModelOpt with quant_algo 'W4A16_AWQ'"):
        read_scheme(tmp_path, {"quantization_config": PRODUCER | {"quant_algo": "W4A16_AWQ"}})
