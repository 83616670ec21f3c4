"""Where a checkpoint has a model's matrices, after transformers' renaming and fusing on load."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from outrider_shard.weights.readers import Checkpoint

# The tensor that holds a matrix's codes, in the formats that give it another name.
_PACKED = re.compile(r"(?P<module>.+)\.(qweight|weight_packed)|(?P<stack>.+_proj)_blocks")
_STACKED = [(MergeModulelist, 0)]
_STACKED_AND_JOINED = [(MergeModulelist, 0), (Concatenate, 1)]


class StoredTensor(NamedTuple):
    """A tensor of the checkpoint that transformers would load into some parameter."""

    key: str  # as it would be if it were plain
    is_quantized: bool
    converter: Any = None  # transformers' `WeightConverter`, if it is more than renamed
    source_index: int = 0  # among the converter's patterns


class StoredNames:
    """By the names of the model's parameters. Without a checkpoint, each is stored as itself."""

    def __init__(self, model: Any, checkpoint: Checkpoint | None) -> None:
        state = model.state_dict()
        self.tensors: dict[str, list[StoredTensor]] = defaultdict(list)
        if checkpoint is None:
            self.tensors |= {name: [StoredTensor(name, False)] for name in state}
            return
        transforms = get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        for stored in sorted(checkpoint.names(), key=dot_natural_key):
            key = stored
            if packed := _PACKED.fullmatch(stored):
                key = packed["stack"] or f"{packed['module']}.weight"
            name, pattern = rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                dtype = checkpoint.peek(stored).dtype
                is_coded = dtype.itemsize == 1 or not dtype.is_floating_point
                tensor = StoredTensor(key, is_coded and state[name].is_floating_point())
                if pattern is not None:
                    converter = by_pattern[pattern]
                    index = converter.source_patterns.index(pattern)
                    tensor = tensor._replace(converter=converter, source_index=index)
                self.tensors[name].append(tensor)

    def renamed(self, name: str) -> StoredTensor | None:
        """The parameter's tensor, if loading changes no more than its name."""
        found = self.tensors.get(name, [])
        return found[0] if len(found) == 1 and found[0].converter is None else None

    def of_experts(self, name: str, *, is_gated: bool) -> list[str] | None:
        """As `ParallelExperts.load_weights` takes them. None if loading does more than stack."""
        if stack := self.renamed(name):
            return [stack.key]
        found = self.tensors.get(name, [])
        steps = _STACKED_AND_JOINED if is_gated else _STACKED
        if not found or any(_steps(one.converter) != steps for one in found):
            return None
        names = sorted({(one.source_index, _with_star(one.key)) for one in found})
        is_regular = [index for index, _ in names] == list(range(1 + is_gated))
        return [name for _, name in names] if is_regular else None


def keys_outside(keys: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Those that are no part of the `taken` matrices, as a scale or a bias would be."""
    owners = set(map(_owner, taken))
    return [key for key in keys if _owner(key) not in owners]


def _owner(key: str) -> str:
    """The linear layer, or the stack of experts."""
    if stack := re.fullmatch(r"(.+\.(gate_up|down)_proj)(_\w+)?", key):
        return stack[1]
    return key.partition(".weight.")[0] if ".weight." in key else key.rpartition(".")[0]


def _steps(converter: Any) -> list[tuple[type, int | None]]:
    return [(type(one), getattr(one, "dim", None)) for one in getattr(converter, "operations", ())]


def _with_star(key: str) -> str:
    return re.sub(r"^(.*)\.\d+\.", r"\1.*.", key).removesuffix(".weight")
