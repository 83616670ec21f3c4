"""A mixture of experts. Each rank has a slice of every expert, so all have the same work."""

import torch
from torch import Tensor

from outrider_kernels.ops import Routing
from outrider_shard.layers.context import Loader
from outrider_shard.layers.norm import Normed


class Experts:
    def __init__(self, loader: Loader) -> None:
        spec, names, hidden = loader.spec.experts, loader.spec.names, loader.spec.hidden_size
        assert spec is not None
        # transformers 5 can also save all the experts in two tensors, under its own names.
        is_stacked = loader.has("mlp.experts.gate_up_proj")
        loader = loader.within("mlp" if is_stacked else names.experts)
        total, width, own = spec.total, spec.width, loader.ranks.share(spec.width)

        def up(expert: int) -> Tensor:
            if is_stacked:
                shape, one = (total, 2 * width, hidden), range(expert, expert + 1)
                both = loader.read("experts.gate_up_proj", shape, one).view(2, width, hidden)
                return both[:, own.start : own.stop].flatten(0, 1)
            parts = (f"experts.{expert}.{part}.weight" for part in names.expert_parts[:2])
            return torch.cat([loader.read(part, (width, hidden), own) for part in parts])

        def down(expert: int) -> Tensor:
            if is_stacked:
                shape, one = (total, hidden, width), range(expert, expert + 1)
                return loader.read("experts.down_proj", shape, one, range(hidden), own)[0]
            name = f"experts.{expert}.{names.expert_parts[2]}.weight"
            return loader.read(name, (hidden, width), range(hidden), own)

        ops = self._ops = loader.ops
        self._ranks = loader.ranks
        self._routing = Routing(spec.chosen, spec.renormalizes)
        self._router = ops.pack(loader.read("gate.weight", (total, hidden)))
        self._up = ops.pack_experts(map(up, range(total)), total, gated=True)
        self._down = ops.pack_experts(map(down, range(total)), total)

    def __call__(self, normed: Normed, residual: Tensor) -> Tensor:
        x, norm = normed
        assert norm is not None
        scores = self._ops.logits(x, norm, self._router)
        onto = residual if self._ranks.size == 1 else torch.zeros_like(residual)
        self._ops.add_experts(onto, x, norm, scores, self._routing, self._up, self._down)
        return onto if onto is residual else residual.add_(self._ranks.sum(onto))
