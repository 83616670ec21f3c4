"""An adapter as PEFT saves it."""

import hashlib
import math
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import regex
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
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
_PATTERN_SECONDS = 3

_Value = TypeVar("_Value")
ShapeCheck = Callable[[str, int, tuple[int, int]], None]  # a name, its rank, and the base's shape


class LowRank(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class AdapterFiles(NamedTuple):
    modules: dict[str, LowRank]  # by `bare_name`
    digest: str  # of all that bears on results


def bare_name(module: str) -> str:
    """Without the prefixes that depend on the class in which the model was wrapped."""
    return re.sub(r"^((model|transformer|language_model|text_model)\.)+", "", module)


def read_adapter(folder: Path, check: ShapeCheck | None = None) -> AdapterFiles:
    """`check` may refuse each module by its shapes, before any weight takes memory."""
    config, path = read_json(folder / CONFIG_FILE), folder / WEIGHTS_FILE
    for setting, value in config.items():
        if value and setting not in _KNOWN_SETTINGS.split() and value not in _ONLY.get(setting, ()):
            raise StartupError(f"{CONFIG_FILE} sets {setting} to {value!r}, which is not supported")
    if not path.is_file():
        raise StartupError(f"{folder} has no {WEIGHTS_FILE}")
    with _blaming(path), safe_open(path, "pt") as header:
        shapes = {key: header.get_slice(key).get_shape() for key in header.keys()}  # noqa: SIM118
    scales = _scales(config, _pairs_of(shapes), check)
    with _blaming(path):  # not mapped, since someone may be rewriting it
        tensors = safetensors.torch.load(path.read_bytes())
    if {key: list(tensor.shape) for key, tensor in tensors.items()} != shapes:
        raise StartupError(f"{path} changed while it was read")

    modules, digest = {}, hashlib.sha256()
    for module, (down, up) in _pairs_of(tensors).items():
        modules[bare_name(module)] = LowRank(down, up, scales[module])
        digest.update(f"{bare_name(module)} {scales[module]} {len(down)}".encode())
        for tensor in (down, up):
            if tensor.itemsize == 1 or not tensor.is_floating_point():
                raise StartupError(f"its {module} is stored as {tensor.dtype}")
            digest.update(str(tensor.dtype).encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
    if len(modules) < len(scales):
        raise StartupError(f"{WEIGHTS_FILE} has a module under two names")
    return AdapterFiles(modules, digest.hexdigest())


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _pairs_of(by_key: dict[str, _Value]) -> dict[str, tuple[_Value, _Value]]:
    """Each module's down and up."""
    halves: dict[str, dict[str, _Value]] = {}
    for key in sorted(by_key):
        if not (match := _KEY.fullmatch(key)):
            raise StartupError(f"it has the tensor {key}; only lora_A and lora_B are supported")
        halves.setdefault(match[1], {})[match[2]] = by_key[key]
    if lone := [module for module, own in halves.items() if len(own) < 2]:
        raise StartupError(f"{lone[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError(f"{WEIGHTS_FILE} has no tensors")
    return {module: (own["A"], own["B"]) for module, own in halves.items()}


def _scales(
    config: dict[str, Any], shapes: dict[str, tuple[list[int], list[int]]], check: ShapeCheck | None
) -> dict[str, float]:
    try:
        ranks = _by_module(config, "r", "rank_pattern", shapes)
        alphas = _by_module(config, "lora_alpha", "alpha_pattern", shapes)
        if not all(type(n) in (int, float) for n in (*ranks.values(), *alphas.values())):
            raise ValueError("r and lora_alpha must be numbers")
        divisor = math.sqrt if config.get("use_rslora") else float
        scales = {module: alphas[module] / divisor(ranks[module]) for module in shapes}
    except (ArithmeticError, AttributeError, TypeError, ValueError, regex.error) as error:
        raise StartupError(f"{CONFIG_FILE} has no valid rank and alpha: {error}") from error
    for module, (down, up) in shapes.items():
        if (len(down), len(up), *down[:1], *up[1:]) != (2, 2, rank := ranks[module], rank):
            raise StartupError(f"{module} does not have the rank {rank} that {CONFIG_FILE} gives")
        if check:
            check(bare_name(module), down[0], (up[0], down[1]))
    return scales


def _by_module(
    config: dict[str, Any], setting: str, exceptions: str, modules: Collection[str]
) -> dict[str, Any]:
    """A pattern could take for ever, and `re` would hold up the steps meanwhile."""
    found: dict[str, Any] = {}
    deadline = time.monotonic() + _PATTERN_SECONDS
    for key, value in (config.get(exceptions) or {}).items():
        pattern = regex.compile(rf"(.*\.)?({key})$")
        for module in (module for module in modules if module not in found):
            try:
                left = max(deadline - time.monotonic(), 0)
                found |= (
                    {module: value} if pattern.match(module, concurrent=True, timeout=left) else {}
                )
            except TimeoutError:
                raise StartupError(f"its {exceptions} takes too long to match") from None
    return dict.fromkeys(modules, config.get(setting, 8)) | found
