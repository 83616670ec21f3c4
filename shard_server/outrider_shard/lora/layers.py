"""The linear layers that LoRA adapters add to, and how an adapter is sliced and fused for them."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.lora import LoRAShape, LoRASlots, lora_slots_for
from outrider_runtime.errors import StartupError
from outrider_shard.lora.files import AdapterFiles, LoRAWeights, bare_name
from outrider_shard.weights.splits import MatrixSlice

PreparedAdapter = list[Any | None]  # in host memory: for each layer, what its slots take
_LAYERS = ("layers.", "h.")  # how the bare names of a text model's matrices begin

log = logging.getLogger(__name__)


class _LoRALayer(NamedTuple):
    slices: Sequence[MatrixSlice]  # whose outputs lie side by side
    slots: LoRASlots


class LoRALayers:
    """A layer gets slots only if one of the `first` adapters needs them, or a later one may."""

    def __init__(
        self,
        slot_count: int,
        first: Sequence[AdapterFiles],
        later_rank: int,
        dtype: torch.dtype,
        device: torch.device,
        fast_paths: FastPaths,
        other_stage_prefixes: tuple[str, ...] = (),
    ) -> None:
        """Modules under `other_stage_prefixes` are left to another pipeline stage."""
        self._other_stage_prefixes = other_stage_prefixes
        self.slot_count = slot_count
        self._ranks: dict[str, int] = {}
        for adapter in first:
            for name, module in adapter.modules.items():
                self._ranks[name] = max(len(module.down), self._ranks.get(name, later_rank))
        self._later_rank = later_rank
        self._dtype = dtype
        self._device = device
        self._fast_paths = fast_paths
        self._layers: list[_LoRALayer] = []
        self._shapes: dict[str, tuple[int, int]] = {}

    def open(self, slices: Sequence[MatrixSlice]) -> LoRASlots | None:
        """For each linear layer, before the model's weights are loaded."""
        slices = [part._replace(name=bare_name(part.name)) for part in slices]
        shapes = {part.name: part.shape for part in slices}
        self._shapes |= shapes
        if not (rank := sum(map(self._highest_rank, shapes))):
            return None
        outputs = sum(part.outputs.taken for part in slices)
        shape = LoRAShape(self.slot_count, rank, outputs, slices[0].inputs.taken)
        slots = lora_slots_for(shape, self._dtype, self._device, self._fast_paths)
        self._layers.append(_LoRALayer(slices, slots))
        return slots

    def check(self, name: str, rank: int, shape: tuple[int, int]) -> bool:
        """False if the model has no such matrix that can be adapted."""
        if name.startswith(self._other_stage_prefixes):
            return True
        if name not in self._shapes:
            return False
        if shape != self._shapes[name]:
            raise StartupError(
                f"it is for another model: its {name} has shape {list(shape)}, "
                f"and the base's has {list(self._shapes[name])}"
            )
        if rank > (highest := self._highest_rank(name)):
            raise StartupError(f"its {name} has rank {rank}, and --max-lora-rank is {highest}")
        return True

    def prepare(self, adapter: AdapterFiles) -> PreparedAdapter:
        """Any thread may call it. Whether it refuses does not depend on the rank in a stage."""
        for name, module in adapter.modules.items():
            down, up, scale = module
            # PEFT also saves a vision tower's matrices of the targets' names, trained or not.
            if name not in self._shapes and module.is_zero:
                continue
            if name.endswith(".kv_b_proj") and name not in self._shapes:
                raise StartupError(
                    f"it adapts {name}, which latent attention absorbs into its queries and "
                    "results; merge the adapter into the model, or train it without kv_b_proj"
                )
            is_matrix = down.ndim == up.ndim == 2
            if not (is_matrix and self.check(name, len(down), (len(up), down.shape[1]))):
                raise StartupError(
                    f"it adapts {name}, and only this model's attention, dense MLP and shared "
                    "expert matrices can be, not routed experts or their router"
                )
            parts = (down, up.float() * scale)
            if not all(part.to(self._dtype).isfinite().all() for part in parts):
                raise StartupError(f"its {name} has weights that are not finite in {self._dtype}")
        self._check_complete(adapter)
        fused = [_fused(layer.slices, adapter.modules) for layer in self._layers]
        pairs = zip(self._layers, fused, strict=True)
        return [item and layer.slots.prepare(*item) for layer, item in pairs]

    def fill(self, slot: int, adapter: PreparedAdapter) -> None:
        for layer, prepared in zip(self._layers, adapter, strict=True):
            layer.slots.fill(slot, prepared)

    def group(self, slots: Tensor) -> Tensor:
        """As `LoRASlots.group`."""
        return self._layers[0].slots.group(slots) if self._layers else slots

    def _check_complete(self, adapter: AdapterFiles) -> None:
        """Of the matrices that its config targets."""
        in_layers = (item for name, item in adapter.prefixes.items() if name.startswith(_LAYERS))
        prefix, config = next(in_layers, "model."), adapter.config
        full_names = {name: prefix + name for name in (*self._shapes, "embed_tokens")}
        missing = [
            full_name
            for name, full_name in (full_names | {"lm_head": "lm_head"}).items()
            if name not in adapter.modules and config.targets(full_name)
        ]
        if missing and config.starts_random:
            raise StartupError(
                f"it has no tensors for its target {missing[0]}, to which PEFT would give random "
                "weights, since init_lora_weights is false"
            )
        if missing:
            log.warning(
                "an adapter has no tensors for %d of its targets, such as %s; as in PEFT, those "
                "stay as in the base",
                *(len(missing), missing[0]),
            )

    def _highest_rank(self, name: str) -> int:
        return self._ranks.get(name, self._later_rank)


def _fused(
    slices: Sequence[MatrixSlice], modules: dict[str, LoRAWeights]
) -> tuple[Tensor, Tensor] | None:
    """One pair of matrices for all the slices, with the modules' ranks side by side."""
    downs, ups = [], []
    for name in dict.fromkeys(part.name for part in slices if part.name in modules):
        down, up, scale = modules[name]
        downs.append(down[:, slices[0].inputs.within_whole].float())
        rows = [
            up[part.outputs.within_whole].float() * scale
            if part.name == name
            else torch.zeros(part.outputs.taken, len(down))
            for part in slices
        ]
        ups.append(torch.cat(rows))
    return (torch.cat(downs), torch.cat(ups, 1)) if downs else None
