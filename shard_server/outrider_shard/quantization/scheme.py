"""What a model's settings say of its quantization. The launcher reads them, so no torch here."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from outrider_runtime.errors import StartupError
from outrider_shard.weights.files import may_have_tensor, read_json

# The values of --quantize. Some round a plain checkpoint, and some only name a stored format.
ONLINE_QUANTIZATIONS = (
    *("fp8", "mxfp4", "nvfp4"),
    *("eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
)
STORED_ONLY = ("awq", "compressed-tensors", "gptq", "marlin")

_FLAG_BY_BITS = {4: "gptq", 8: "eetq"}
_FP4_BY_GROUP = {16: "nvfp4", 32: "mxfp4"}
# ModelOpt's `quant_algo`, and its weights' format. 4-bit ones run weight-only.
_MODELOPT_ALGORITHMS = {
    **dict.fromkeys(["nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"], "nvfp4"),
    **dict.fromkeys(["mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"], "mxfp4"),
    **dict.fromkeys(["fp8", "fp8_per_channel_per_token", "fp8_pb_wo"], "fp8"),
}

_Config = dict[str, Any]


class QuantScheme(NamedTuple):
    """A checkpoint's format. Only its tensors tell which matrices have it, and in how many bits."""

    name: str
    flags: tuple[str, ...]  # the values of --quantize that agree with it
    like: str  # the rounding that gives much the same layout, for random weights and for its size
    spans: tuple[int, ...] = ()  # so many rows or columns may share a scale
    stores_zeros_less_one: bool = False
    quantize_activations: bool = False  # its 8-bit matrices are meant for inputs of the same type
    fp8_block: tuple[int, int] | None = None  # rows and columns, if its scales are for blocks
    unquantized: tuple[str, ...] = ()  # modules that it lists as such; only for random weights

    def lists_as_unquantized(self, module: str) -> bool:
        """A listed name may lack outer and inner parts, or have a multimodal model's prefix.

        It may have wildcards, or be a regular expression after `re:`.
        """
        return any(
            re.match(name[3:], module)
            if name.startswith("re:")
            else fnmatchcase(f".{module}.", f"*.{name}.*")
            for name in self.unquantized
        )


def read_scheme(folder: Path, raw_config: _Config) -> QuantScheme | None:
    """None for a plain checkpoint. Refuses what we cannot read rightly."""
    try:
        if (config := _find_config(folder, raw_config)) is None:
            return None
        method = str(config.get("quant_method") or _unstated_method(config)).lower()
        if method not in _METHODS:
            raise StartupError(
                f"the quantization format {method!r} is not supported; these are: "
                + ", ".join(_METHODS)
            )
        scheme = _METHODS[method](config)
        return scheme and scheme._replace(unquantized=_unquantized_modules(config))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"the quantization settings are not valid: {error!r}") from error


def online_quantization_for(
    flag: str | None, scheme: QuantScheme | None, *, is_random: bool
) -> str | None:
    """How to quantize the matrices as they load, if at all."""
    if flag and scheme and flag not in scheme.flags:
        raise StartupError(
            f"--quantize {flag} does not fit a checkpoint that is quantized with {scheme.name}; "
            "leave the flag out"
        )
    if is_random:
        return scheme.like if scheme else flag
    if scheme is None and flag in STORED_ONLY:
        raise StartupError(
            f"--quantize {flag} needs a checkpoint in that format, and this one is plain; "
            f"for it, choose among {', '.join(ONLINE_QUANTIZATIONS)}"
        )
    return None if scheme else flag


def bits_of(flag: str) -> int:
    return 8 if flag in ("fp8", "eetq", "bitsandbytes") else 4


def _find_config(folder: Path, raw: _Config) -> _Config | None:
    for holder in (raw, raw.get("text_config") or {}):
        if config := holder.get("quantization_config") or holder.get("compression_config"):
            return {"expert_dtype": holder.get("expert_dtype"), **config}
    for name, (method, part) in _OLDER_FILES.items():
        if (folder / name).exists() and may_have_tensor(folder, part):
            return {"quant_method": method} | read_json(folder / name)
    return None


def _unquantized_modules(config: _Config) -> tuple[str, ...]:
    config = config.get("quantization") or config
    settings = ("modules_to_not_convert", "exclude_modules", "ignore")
    listed = [str(name) for setting in settings for name in config.get(setting) or ()]
    return tuple(
        f"re:{re.compile(name[3:]).pattern}"
        if name.startswith("re:")
        else re.sub(r"^(model\.)?language_model\.", "", name).strip(".")
        for name in listed
    )


def _unstated_method(config: _Config) -> str | None:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    is_modelopt = (config.get("producer") or {}).get("name") == "modelopt"
    return "modelopt" if is_modelopt or config.keys() & {"quantization", "quant_algo"} else None


def _require(method: str, config: _Config, setting: str, *supported: object) -> None:
    value = config.get(setting)
    if (value.lower() if isinstance(value, str) else value) not in supported:
        raise StartupError(f"{method} with {setting} {value!r} is not supported")


def _gptq(config: _Config) -> QuantScheme:
    variants = [config, *(config | variant for variant in (config.get("dynamic") or {}).values())]
    for variant in variants:
        _require("GPTQ", variant, "bits", 4, 8)
        for setting in ("checkpoint_format", "format"):
            _require("GPTQ", variant, setting, None, "gptq", "gptq_v2")
        _require("GPTQ", variant, "pack_dtype", None, "int32")
        _require("GPTQ", variant, "is_marlin_format", None, False)
        _require("GPTQ", variant, "adapter", None)
    is_v2 = "gptq_v2" in str([config.get("checkpoint_format"), config.get("format")]).lower()
    spans = tuple(int(variant.get("group_size") or 0) for variant in variants)
    like = _FLAG_BY_BITS[config["bits"]]
    return QuantScheme("gptq", ("gptq", "marlin"), like, spans, stores_zeros_less_one=not is_v2)


def _awq(config: _Config) -> QuantScheme:
    config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")} | config
    _require("AWQ", config, "bits", 4)
    for setting in ("version", "format", "checkpoint_format"):
        _require("AWQ", config, setting, None, "gemm")
    _require("AWQ", config, "backend", None, "auto", "autoawq", "auto_trainable")
    return QuantScheme("awq", ("awq", "marlin"), "awq", (int(config["group_size"]),))


def _compressed_tensors(config: _Config) -> QuantScheme:
    name, spans, like = "compressed-tensors", list[int](), "eetq"
    quantize_activations: list[bool] = []
    fp4_formats: list[str] = []
    dense = (
        *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    )
    _require(name, config, "format", None, "mixed-precision", *dense)
    _require(f"{name}' sparsity", config.get("sparsity_config") or {}, "format", None, "dense")
    for setting in ("transform_config", "moe_sparsity_config"):
        if config.get(setting):
            raise StartupError(f"{name} with a {setting} is not supported")
    for group in (config.get("config_groups") or {}).values():
        _require(name, group, "format", None, *dense)
        weights = group.get("weights")
        if weights and (weights.get("type"), weights.get("num_bits")) == ("float", 4):
            _require(f"{name}' FP4", weights, "strategy", "group", "tensor_group")
            _require(f"{name}' FP4", weights, "group_size", *_FP4_BY_GROUP)
            _require(f"{name}' FP4", weights, "symmetric", None, True)
            fp4_formats.append(_FP4_BY_GROUP[weights["group_size"]])
        elif weights:
            _require(name, weights, "type", "int", "float")
            _require(name, weights, "num_bits", *([4, 8] if weights["type"] == "int" else [8]))
            _require(name, weights, "strategy", None, "tensor", "channel", "group", "block")
            spans += [weights.get("group_size") or 0, *(weights.get("block_structure") or ())]
            like = "fp8" if weights["type"] == "float" else _FLAG_BY_BITS[weights["num_bits"]]
            if weights["num_bits"] == 8:
                quantize_activations.append(
                    _can_quantize_activations(group.get("input_activations"), weights["type"])
                )
    like = max(fp4_formats, default=like)
    flags = (name, "marlin" if like in _FLAG_BY_BITS.values() else like)
    all_round = bool(quantize_activations) and all(quantize_activations)
    return QuantScheme(name, flags, like, tuple(map(int, spans)), quantize_activations=all_round)


def _can_quantize_activations(inputs: _Config | None, kind: str) -> bool:
    """Whether a scale for each token, with no zero, will do. Floats gain little by finer ones."""
    if not inputs or (inputs.get("type"), inputs.get("num_bits")) != (kind, 8):
        return False
    is_coarse = inputs.get("strategy") in (None, "tensor", "token")
    return bool(inputs.get("symmetric", True)) and (is_coarse or kind == "float")


def _fp8(config: _Config) -> QuantScheme:
    _require("FP8", config, "fmt", None, "e4m3", "float8_e4m3fn")  # the last is MiniMax's
    spans = tuple(map(int, config.get("weight_block_size") or ()))
    block = (spans[0], spans[1]) if len(spans) == 2 and min(spans) > 0 else None
    _require("FP8", config, "moe_quant_algo", None, "nvfp4")
    like = "mxfp4" if config.get("expert_dtype") == "fp4" else "fp8"  # experts are most of a model
    like = "nvfp4" if config.get("moe_quant_algo") else like
    return QuantScheme("fp8", ("fp8",), like, spans, quantize_activations=True, fp8_block=block)


def _modelopt(config: _Config) -> QuantScheme | None:
    config = config.get("quantization") or config
    if not (config.get("quant_algo") or config.get("config_groups")):
        return None  # only the KV cache was calibrated
    is_mixed = str(config.get("quant_algo")).lower() == "mixed_precision"
    algorithms = set()
    for layer in config["quantized_layers"].values() if is_mixed else [config]:
        _require("ModelOpt", layer, "quant_algo", *_MODELOPT_ALGORITHMS)
        algorithms.add(layer["quant_algo"].lower())
    flags = tuple(sorted({_MODELOPT_ALGORITHMS[one] for one in algorithms}))
    is_w8a8 = "fp8" in flags and "fp8_pb_wo" not in algorithms
    return QuantScheme("modelopt", flags, max(flags), (128,), quantize_activations=is_w8a8)


def _mxfp4(config: _Config) -> QuantScheme:
    return QuantScheme("mxfp4", ("mxfp4",), "mxfp4")


def _bitsandbytes(config: _Config) -> QuantScheme:
    if not (config.get("load_in_4bit") or config.get("_load_in_4bit")):
        return QuantScheme("bitsandbytes", ("bitsandbytes",), "bitsandbytes")
    _require("bitsandbytes", config, "bnb_4bit_quant_type", None, "nf4", "fp4")
    flag = f"bitsandbytes-{config.get('bnb_4bit_quant_type') or 'fp4'}"
    return QuantScheme("bitsandbytes", (flag, "bitsandbytes"), flag)


_METHODS: dict[str, Callable[[_Config], QuantScheme | None]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
# Each with a tensor of its format, since such a file is often left beside plain weights.
_OLDER_FILES = {
    "hf_quant_config.json": ("modelopt", "weight_scale"),
    "quantize_config.json": ("gptq", "qweight"),
    "quant_config.json": ("awq", "qweight"),
}
