"""MXFP4 and NVFP4, each layout packed and dequantized by its own library. `packers.py` uses it."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from outrider_kernels.quantized import round_to_fp4


def compressed_tensors(preset):
    """`preset` is such as NVFP4 or MXFP4A16."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, form = preset_name_to_scheme(preset, ["Linear"]), f"{preset[:5].lower()}-pack-quantized"
    compressor, args = BaseCompressor.get_value_from_registry(form), scheme.weights

    def pack(weight):
        overall = generate_gparam(*weight.aminmax()) if preset.startswith("NV") else None
        ends = weight.unflatten(1, (-1, args.group_size)).aminmax(dim=2)
        state = {"weight": weight, "weight_scale": calculate_qparams(*ends, args, overall)[0]}
        if overall is not None:
            state["weight_global_scale"] = overall
        if preset == "NVFP4":
            state["input_global_scale"] = torch.tensor([300.0])
        stored = compressor.compress(state, scheme)
        # It decompresses to bfloat16 only. These are its steps in float32.
        rounded = compressor.decompress(stored, scheme)
        values = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        plain = dequantize(values, rounded["weight_scale"].float(), args=args, global_scale=overall)
        torch.testing.assert_close(plain.bfloat16(), rounded["weight"])
        return stored, plain

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    return config.model_dump(mode="json"), pack


@cache
def _modelopt_tensors():
    """Without the code of its packages, which patches transformers and needs SciPy."""
    top = "modelopt.torch.quantization"
    for name in ("modelopt.torch", top, f"{top}.utils", f"{top}.qtensor", f"{top}.backends"):
        sys.modules[name] = module_from_spec(find_spec(name))
    for name in (f"{top}.config", "modelopt.torch.utils", "modelopt.torch.utils.network"):
        sys.modules[name] = Mock()
    core = import_module(f"{top}.utils.core_utils")
    vars(sys.modules[f"{top}.utils"]).update(
        (name, value) for name, value in vars(core).items() if not name.startswith("_")
    )
    return SimpleNamespace(
        nvfp4=import_module(f"{top}.qtensor.nvfp4_tensor").NVFP4QTensor,
        mxfp4=import_module(f"{top}.qtensor.mxfp4_tensor").MXFP4QTensor,
    )


def _modelopt_nvfp4(weight):
    packed, scales, overall = _modelopt_tensors().nvfp4.quantize(weight, 16)
    plain = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    return stored | {"input_scale": torch.tensor(0.01)}, plain


def _modelopt_mxfp4(weight):
    packed, scales = _modelopt_tensors().mxfp4.quantize(weight, 32)
    plain = packed.dequantize(scale=scales, block_sizes={-1: 32})
    scales = scales.view(*weight.shape[:-1], -1)
    return {"weight": packed._quantized_data, "weight_scale": scales}, plain


def modelopt(algorithm):
    """Its functions also take a stack of experts, which then has one global scale."""
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    return config, _modelopt_nvfp4 if "NVFP4" in algorithm else _modelopt_mxfp4


def openai():
    """For stacks of experts. transformers reads this layout, but needs a GPU to write it.

    ModelOpt rounds the weights, or we do on a host without it.
    """
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(weight):
        has_library = find_spec("modelopt") is not None
        stored = (
            _modelopt_mxfp4(weight)[0] if has_library else round_to_fp4(weight, "mxfp4").tensors
        )
        codes, scales = stored.values()
        blocks = codes.unflatten(-1, (-1, 16))
        plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        return {"blocks": blocks, "scales": scales}, plain

    return {"quant_method": "mxfp4"}, pack
