"""An adapter as PEFT saves it."""

import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.lora.config import AdapterConfig
from outrider_shard.lora.sources import CONFIG_FILE, WEIGHTS_FILE
from outrider_shard.weights.files import read_json, unreadable_weights

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MAX_UNUSED_WEIGHTS = 1 << 28  # that are read, though the model has no use for them

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
# Takes a name, its rank, and the base's shape. False if the model has no place for that name.
ShapeCheck = Callable[[str, int, tuple[int, int]], bool]


class LoRAWeights(NamedTuple):
    """One module's lora_A and lora_B."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float

    @property
    def is_zero(self) -> bool:
        """As a module is that training never reached."""
        return not (self.down.any() and self.up.any())


class AdapterFiles(NamedTuple):
    """An adapter as it was read, before it is sliced for a rank."""

    modules: dict[str, LoRAWeights]  # by `bare_name`
    digest: str  # of all that bears on results
    config: AdapterConfig
    prefixes: dict[str, str]  # what `bare_name` took from each module's name


def bare_name(module: str) -> str:
    """Without the prefixes that depend on the class in which the model was wrapped."""
    return re.sub(r"^((model|transformer|backbone|language_model|text_model)\.)+", "", module)


def read_config(folder: Path) -> AdapterConfig:
    return AdapterConfig(read_json(folder / CONFIG_FILE))


def read_adapter(
    folder: Path, config: AdapterConfig, check: ShapeCheck | None = None
) -> AdapterFiles:
    """`check` may refuse each module by its shapes, before any weight takes memory."""
    if not (path := folder / WEIGHTS_FILE).is_file():
        raise StartupError(f"{folder} has no {WEIGHTS_FILE}")
    with _blaming(path), safe_open(path, "pt") as header:
        shapes = {key: header.get_slice(key).get_shape() for key in header.keys()}  # noqa: SIM118
    scales = _scales_of_targets(config, _pairs_of(shapes), check)
    with _blaming(path):  # not mapped, since someone may be rewriting it
        tensors = safetensors.torch.load(path.read_bytes())
    if {key: list(tensor.shape) for key, tensor in tensors.items()} != shapes:
        raise StartupError(f"{path} changed while it was read")

    pairs, modules, digest = _pairs_of(tensors), {}, hashlib.sha256()
    for module, scale in scales.items():
        down, up = pairs[module]
        modules[bare_name(module)] = LoRAWeights(down, up, scale)
        digest.update(f"{bare_name(module)} {scale} {len(down)}".encode())
        for tensor in (down, up):
            if tensor.itemsize == 1 or not tensor.is_floating_point():
                raise StartupError(f"its {module} is stored as {tensor.dtype}")
            digest.update(str(tensor.dtype).encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
    if len(modules) < len(scales):
        raise StartupError(f"{WEIGHTS_FILE} has a module under two names")
    if ignored := pairs.keys() - scales.keys():
        log.warning(
            "%s has tensors for %d modules that %s does not target, such as %r; as in PEFT, they "
            "are not applied",
            *(path, len(ignored), CONFIG_FILE, min(ignored)),
        )
    prefixes = {bare_name(module): module.removesuffix(bare_name(module)) for module in scales}
    return AdapterFiles(modules, digest.hexdigest(), config, prefixes)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise unreadable_weights(path, error) from error


def _pairs_of(by_key: dict[str, _Value]) -> dict[str, tuple[_Value, _Value]]:
    """Each module's down and up."""
    halves: dict[str, dict[str, _Value]] = {}
    for key in sorted(by_key):
        if not (match := _KEY.fullmatch(key)):
            raise StartupError(f"it has the tensor {key}; only lora_A and lora_B are supported")
        halves.setdefault(match[1], {})[match[2]] = by_key[key]
    if lone := [module for module, item in halves.items() if len(item) < 2]:
        raise StartupError(f"{lone[0]} has only one of lora_A and lora_B")
    if not halves:
        raise StartupError(f"{WEIGHTS_FILE} has no tensors")
    return {module: (item["A"], item["B"]) for module, item in halves.items()}


def _scales_of_targets(
    config: AdapterConfig, shapes: dict[str, tuple[list[int], list[int]]], check: ShapeCheck | None
) -> dict[str, float]:
    scales, unused_weights = {}, 0
    for module, (down, up) in shapes.items():
        is_used = config.targets(module)
        if is_used:
            rank, scales[module] = config.rank_and_scale(module)
            # A vision tower's convolution has more dimensions.
            if min(len(down), len(up)) < 2 or (down[0], up[1]) != (rank, rank):
                raise StartupError(
                    f"{module} does not have the rank {rank} that {CONFIG_FILE} gives"
                )
            shape = (up[0] * math.prod(up[2:]), math.prod(down[1:]))
            is_used = check is None or check(bare_name(module), down[0], shape)
        unused_weights += 0 if is_used else math.prod(down) + math.prod(up)
        if check and unused_weights > _MAX_UNUSED_WEIGHTS:
            raise StartupError(f"it has too many weights that cannot be applied, as for {module}")
    if not scales:
        raise StartupError(
            f"{CONFIG_FILE} targets none of the modules that it has tensors for, "
            f"such as {min(shapes)}; see its target_modules"
        )
    return scales
