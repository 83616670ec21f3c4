"""Quantizes a checkpoint with each format's own library, rounding to the nearest value.

`python integration-tests/support/packers.py FORMAT SOURCE TARGET` does so for a model's folder.
"""

import json
import re
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

import fp4_packers

GROUP = 64


def _compressed_tensors(form, activations=None, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=activations)
    compressor, args = BaseCompressor.get_value_from_registry(form), scheme.weights

    def pack(weight):
        (outputs, inputs), block = weight.shape, args.block_structure
        rows, columns = block or (
            outputs if args.strategy == "tensor" else 1,
            args.group_size or inputs,
        )
        pool = partial(torch.nn.functional.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
        ends = (-pool(-weight[None])[0], pool(weight[None])[0])
        scales, zeros = calculate_qparams(
            *(e[0] if args.strategy == "tensor" else e for e in ends), args
        )
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = compressor.compress(state, scheme)
        plain = compressor.decompress(stored, scheme)["weight"]
        if activations and not activations["dynamic"]:
            stored["input_scale"] = torch.tensor([0.1])
        return stored, plain

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    return config.model_dump(mode="json"), pack


def _respelt(packer, config, scale_name):
    """Another library's name for the same codes and scales."""

    def pack(weight):
        stored, plain = theirs(weight)
        return {"weight": stored["weight"], scale_name: stored["weight_scale"].squeeze()}, plain

    _, theirs = packer()
    return config, pack


def _from_auto_round(module):
    """Without the code of its packages, which patches transformers and needs `datasets`."""
    if "auto_round" not in sys.modules:
        for name in ("auto_round", "auto_round.utils", "auto_round.export.export_to_awq"):
            sys.modules[name] = module_from_spec(find_spec(name))
        sys.modules["auto_round.utils"].get_packing_device = lambda _=None: "cpu"
    return import_module(module)


def _grid(weight, bits, symmetric):
    """Scales that float16 holds, zeros, and the weight with none of its values between steps."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high, steps = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0), 2**bits - 1
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / steps).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, steps)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, steps)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    return linear, scales, zeros


def _gptq(bits=4, symmetric=False, act_order=False):
    library = _from_auto_round("auto_round_extension.torch.qlinear_torch_zp")

    def pack(weight):
        outputs, inputs = weight.shape
        order = torch.arange(inputs)
        if act_order:  # matrices with the same input have the same order
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        linear, scales, zeros = _grid(weight[:, order], bits, symmetric)
        layer = library.QuantLinear(bits, GROUP, inputs, outputs, bias=False, g_idx=True)
        # The packer takes groups in turn, so it is handed the codes in the inputs' own order.
        wide_scales, wide_zeros = (one.repeat_interleave(GROUP, 1) for one in (scales, zeros))
        codes = (linear.weight / wide_scales + wide_zeros).round()[:, order.argsort()]
        exact, linear.weight.data = (
            linear.weight[:, order.argsort()],
            (codes - wide_zeros) * wide_scales,
        )
        layer.pack(linear, scales, zeros)
        layer.g_idx = layer.g_idx[order.argsort()]
        stored, layer.scales = layer.state_dict(), layer.scales.float()
        if outputs <= inputs:  # its forward pass fails on the others
            torch.testing.assert_close(layer(torch.eye(inputs)).T, exact)
        return stored, exact

    settings = {"bits": bits, "group_size": GROUP, "desc_act": act_order, "sym": symmetric}
    return {"quant_method": "gptq", "checkpoint_format": "gptq", **settings}, pack


def gptq_by_hand():
    """Symmetric, in 4 bits, for a machine without auto-round."""

    def pack(weight):
        linear, scales, _ = _grid(weight, 4, symmetric=True)
        codes = (linear.weight / scales.repeat_interleave(GROUP, 1)).round().long() + 8
        words = (codes.unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).int()
        stored = {
            "qweight": words.T.contiguous(),
            "qzeros": torch.full((scales.shape[1], len(weight) // 8), 0x77777777).int(),
            "scales": scales.T.half().contiguous(),
        }
        return stored, linear.weight.data

    return {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}, pack


def _awq():
    library = _from_auto_round("auto_round.export.export_to_awq.utils")

    def pack(weight):
        linear, scales, zeros = _grid(weight, 4, symmetric=False)
        layer = library.WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
        plain = library.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP
        ).T
        torch.testing.assert_close(plain, linear.weight)
        return layer.state_dict(), plain

    settings = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return {"quant_method": "awq", **settings}, pack


def import_bitsandbytes():
    """On some CPUs its import would fetch code from the Hub."""
    no_fetching = patch("kernels.get_kernel", side_effect=OSError, create=True)
    with no_fetching if find_spec("kernels") else nullcontext():
        return import_module("bitsandbytes")


def _bitsandbytes_4bit(kind, nested):
    from transformers import BitsAndBytesConfig

    functional = import_bitsandbytes().functional

    def pack(weight):
        codes, state = functional.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
        stored = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
        return {"weight": codes, **stored}, functional.dequantize_4bit(codes, state)

    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    return BitsAndBytesConfig(load_in_4bit=True, **options).to_dict(), pack


def _bitsandbytes_8bit():
    from transformers import BitsAndBytesConfig

    library = import_bitsandbytes()

    def pack(weight):
        layer = library.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
        layer.load_state_dict({"weight": weight})
        stored = layer.to("cpu").state_dict()
        return stored, library.functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"])

    return BitsAndBytesConfig(load_in_8bit=True).to_dict(), pack


_STATIC, _DYNAMIC = {"strategy": "tensor", "dynamic": False}, {"strategy": "token", "dynamic": True}
_FLOAT = {"type": "float"}
_fp8 = partial(_compressed_tensors, "float-quantized", type="float")
_fp8_tensor = partial(_fp8, _STATIC | _FLOAT, strategy="tensor")
_fp8_block = partial(_fp8, strategy="block", block_structure=[GROUP, GROUP])
_int8 = partial(_compressed_tensors, "int-quantized")
_packed = partial(_compressed_tensors, "pack-quantized", strategy="group", group_size=GROUP)

# Each gives its config, and a function from a matrix to its tensors and their dequantized matrix.
PACKERS = {
    "fp8-tensor": _fp8_tensor,
    "fp8-channel": partial(_fp8, _DYNAMIC | _FLOAT, strategy="channel"),
    "fp8-block": _fp8_block,
    "fp8-finegrained": partial(
        _respelt,
        _fp8_block,
        {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
        "weight_scale_inv",
    ),
    "fp8-modelopt": partial(
        _respelt, _fp8_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale"
    ),
    "w8a8-static": partial(_int8, _STATIC, strategy="channel"),
    "w8a8-dynamic": partial(_int8, _DYNAMIC, strategy="channel"),
    "w8a16": partial(_packed, num_bits=8, symmetric=False),
    "w4a16": partial(_packed, num_bits=4),
    "w4a16-asymmetric": partial(_packed, num_bits=4, symmetric=False),
    "gptq": partial(_gptq, symmetric=True),
    "gptq-act-order": partial(_gptq, act_order=True),
    "gptq-8bit": partial(_gptq, bits=8),
    "awq": _awq,
    "bnb-nf4": partial(_bitsandbytes_4bit, "nf4", nested=False),
    "bnb-nf4-nested": partial(_bitsandbytes_4bit, "nf4", nested=True),
    "bnb-fp4": partial(_bitsandbytes_4bit, "fp4", nested=False),
    "bnb-int8": _bitsandbytes_8bit,
    "nvfp4": partial(fp4_packers.compressed_tensors, "NVFP4"),
    "mxfp4": partial(fp4_packers.compressed_tensors, "MXFP4A16"),
    "nvfp4-modelopt": partial(fp4_packers.modelopt, "NVFP4"),
    "mxfp4-modelopt": partial(fp4_packers.modelopt, "W4A16_MXFP4"),
}


def quantize(form, source, packed, dequantized=None, skipped=r"\.gate$"):
    """Of the layers' matrices, all whose names do not match `skipped`."""
    config, pack = PACKERS[form]()
    plain = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    stored = dict(plain)
    for key, weight in list(plain.items()):
        module = key.removesuffix(".weight")
        is_matrix = weight.ndim == 2 and re.search(r"(layers\.|blocks\.|lm_head).*weight$", key)
        if is_matrix and "ngram_embedding" not in module and not re.search(skipped, module):
            tensors, plain[key] = pack(stored.pop(key).float())
            stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    _save(source, packed, stored, quantization_config=config)
    if dequantized:
        _save(source, dequantized, plain)


def quantize_stacks(form, source, packed, dequantized, *, separate=False):
    """Only the experts, of a model that has them stacked. `form` may also be "mxfp4-openai".

    With `separate`, each is stored as three linear layers.
    """
    config, pack = fp4_packers.openai() if form == "mxfp4-openai" else PACKERS[form]()
    family = json.loads((source / "config.json").read_text())["model_type"]
    turn = (lambda one: one.mT) if family.startswith(("gpt_oss", "llama4")) else (lambda one: one)
    plain = {key: one.clone() for key, one in load_file(source / "model.safetensors").items()}
    stored = dict(plain)
    for key in [key for key in plain if re.search(r"experts\.(gate_up|down)_proj$", key)]:
        stack = turn(stored.pop(key))  # a view of the plain one
        if not separate:
            tensors, exact = pack(stack.contiguous())
            stack.copy_(exact)
            for part, one in tensors.items():
                is_turned = part.startswith("weight") and one.ndim == 3
                stored[f"{key}_{part}".removesuffix("_weight")] = turn(one) if is_turned else one
            continue
        (prefix, _, name), half = key.rpartition("."), stack.shape[1] // 2
        gate, up = slice(half), slice(half, None)
        if family == "gpt_oss":
            gate, up = slice(0, None, 2), slice(1, None, 2)
        rows = {name: slice(None)} if name == "down_proj" else {"gate_proj": gate, "up_proj": up}
        biases = stored.pop(f"{key}_bias", None)
        for expert, (linear, taken) in product(range(len(stack)), rows.items()):
            tensors, stack[expert, taken] = pack(stack[expert, taken].contiguous())
            tensors |= {} if biases is None else {"bias": biases[expert, taken]}
            stored |= {f"{prefix}.{expert}.{linear}.{part}": one for part, one in tensors.items()}
    _save(source, packed, stored, quantization_config=config)
    _save(source, dequantized, plain)


def quantize_fp8_blocks(source, packed, dequantized, skipped):
    """By transformers' own `fp8`, which also takes stacked experts and lists what it leaves."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    plain = load_file(source / "model.safetensors")
    modules = {key: key.removesuffix(".weight") for key, one in plain.items() if one.ndim > 1}
    left = [module for module in modules.values() if re.search(skipped, module)]
    config = FineGrainedFP8Config(weight_block_size=(GROUP, GROUP), modules_to_not_convert=left)
    library, stored = Fp8Quantize(SimpleNamespace(quantization_config=config)), dict(plain)
    for key in (key for key, module in modules.items() if module not in left):
        stored |= library.convert({key: plain[key]})
        scales = stored[f"{key}_scale_inv"].repeat_interleave(GROUP, -1)
        plain[key] = stored[key].float() * scales.repeat_interleave(GROUP, -2)
    _save(source, packed, stored, quantization_config=config.to_dict())
    _save(source, dequantized, plain)


def _save(source, folder, tensors, **settings):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    copies = {key: one.clone(memory_format=torch.contiguous_format) for key, one in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    quantize(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), skipped=r"\.gate$|lm_head")
