"""An adapter as PEFT saves it."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from outrider_shard.adapters.sources import CONFIG_FILE, WEIGHTS_FILE
from outrider_shard.errors import StartupError
from outrider_shard.weights.files import read_json

# Those that we read, or that bear only on training or on which tensors the file has.
_KNOWN_SETTINGS = """
    r lora_alpha use_rslora rank_pattern alpha_pattern auto_mapping base_model_name_or_path revision
    task_type peft_version inference_mode lora_dropout fan_in_fan_out target_modules exclude_modules
    layers_to_transform layers_pattern modules_to_save megatron_core qalora_group_size eva_config
    ensure_weight_tying runtime_config
"""
# The other ways to initialize also change the base's weights.
_ONLY = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class LowRank(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class AdapterFiles(NamedTuple):
    modules: dict[str, LowRank]  # by `bare_name`
    digest: str  # of all that bears on results


def bare_name(module: str) -> str:
    """Without the prefixes that depend on the class in which the model was wrapped."""
    return re.sub(r"^((model|transformer|language_model)\.)+", "", module)


def read_adapter(folder: Path) -> AdapterFiles:
    config = read_json(folder / CONFIG_FILE)
    for setting, value in ({"peft_type": "LORA"} | config).items():
        if value and setting not in _KNOWN_SETTINGS.split() and value not in _ONLY.get(setting, ()):
            raise StartupError(f"{CONFIG_FILE} sets {setting} to {value!r}, which is not supported")
    modules, digest = {}, hashlib.sha256()
    for module, (down, up) in sorted(_read_pairs(folder / WEIGHTS_FILE).items()):
        rank, scale = _rank_and_scale(config, module)
        if (down.ndim, up.ndim) != (2, 2) or (len(down), up.shape[1]) != (rank, rank):
            raise StartupError(f"{module} does not have the rank {rank} that {CONFIG_FILE} gives")
        if bare_name(module) in modules:
            raise StartupError(f"{module} is in {WEIGHTS_FILE} twice")
        modules[bare_name(module)] = LowRank(down, up, scale)
        digest.update(f"{bare_name(module)} {scale} {down.dtype} {up.dtype} {rank}".encode())
        for tensor in (down, up):
            digest.update(tensor.view(torch.uint8).numpy().data)
    return AdapterFiles(modules, digest.hexdigest())


def _read_pairs(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    if not path.is_file():
        raise StartupError(f"{path.parent} has no {path.name}")
    try:  # not mapped, since someone may be rewriting it
        tensors = safetensors.torch.load(path.read_bytes())
    except Exception as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    halves: dict[str, dict[str, Tensor]] = {}
    for key, tensor in sorted(tensors.items()):
        if not (match := _KEY.fullmatch(key)):
            raise StartupError(
                f"it has the tensor {key}; only lora_A and lora_B weights are supported"
            )
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise StartupError(f"its tensor {key} is stored as {tensor.dtype}")
        halves.setdefault(match[1], {})[match[2]] = tensor
    if lone := [module for module, own in halves.items() if len(own) < 2]:
        raise StartupError(f"{lone[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError(f"{path} has no tensors")
    return {module: (own["A"], own["B"]) for module, own in halves.items()}


def _rank_and_scale(config: dict[str, Any], module: str) -> tuple[int, float]:
    def value_of(setting: str, patterns: str) -> Any:
        own = config.get(patterns) or {}
        found = (value for key, value in own.items() if re.match(rf"(.*\.)?({key})$", module))
        return next(found, config.get(setting, 8))

    try:
        rank, alpha = value_of("r", "rank_pattern"), value_of("lora_alpha", "alpha_pattern")
        return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"{CONFIG_FILE} has no valid rank and alpha: {error}") from error
