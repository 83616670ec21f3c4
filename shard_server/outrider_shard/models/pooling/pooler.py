"""From the last hidden states of some sequences to one vector for each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb

Ints = npt.NDArray[np.int64]
StageFunction = Callable[[Tensor], Tensor]

_SLICE_ROWS = 64  # bounds the memory of an LM head's logits
_COMPILED_ROWS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 33, _SLICE_ROWS)  # every tiling of a head's GEMMs


class PooledTokens(NamedTuple):
    """Which tokens of each sequence are pooled: `counts` of them, from position `firsts`."""

    firsts: Ints
    counts: Ints  # at least 1

    @classmethod
    def of(cls, lengths: Ints, unpooled: Ints) -> "PooledTokens":
        firsts = np.minimum(unpooled, lengths - 1)
        return cls(firsts, lengths - firsts)

    def indices(self, starts: Ints | int = 0) -> Ints:
        """All their positions in turn, each added to its sequence's entry of `starts`."""
        shifts = starts + self.firsts - (self.counts.cumsum() - self.counts)
        indices: Ints = np.arange(self.counts.sum()) + shifts.repeat(self.counts)
        return indices


class Pooler:
    """Pools tokens in the model's modes, and then applies its stages: dense layers, or a head."""

    def __init__(
        self,
        info: pb.PoolingInfo,
        stages: Sequence[StageFunction],
        hidden_size: int,
        *,
        is_invariant: bool = False,
    ) -> None:
        self.info = info
        self.hidden_size = hidden_size
        self.needs_all_tokens = list(info.modes) != ["lasttoken"]
        self._stages = stages
        self._slice_rows = 1 if is_invariant else _SLICE_ROWS  # torch's GEMMs round by their size

    def __call__(self, states: Tensor, indices: Tensor, tokens: PooledTokens) -> Tensor:
        """`indices` say where in `states` each of `tokens` is. No sequence affects another."""
        counts, device = tokens.counts, states.device
        ends = counts.cumsum()
        offsets, lasts = upload(np.stack([ends - counts, ends - 1]), device)
        if not states.is_cuda:  # where `embedding_bag` would round its sums to 16 bits
            states = states.float()
        parts = []
        for mode in self.info.modes:
            if mode in ("cls", "lasttoken"):
                part = states[indices[offsets if mode == "cls" else lasts]]
            elif mode == "weightedmean":
                weights = tokens.indices() + 1.0
                weights /= np.add.reduceat(weights, ends - counts).repeat(counts)
                on_device = upload(weights.astype(np.float32), device).to(states.dtype)
                part = functional.embedding_bag(
                    indices, states, offsets, mode="sum", per_sample_weights=on_device
                )
            else:
                reduction = "max" if mode == "max" else "mean"
                part = functional.embedding_bag(indices, states, offsets, mode=reduction)
            if mode == "mean_sqrt_len_tokens":
                part = part * upload(np.sqrt(counts, dtype=np.float32), device)[:, None]
            parts.append(part.float())
        return self.finish(torch.cat(parts, 1) if len(parts) > 1 else parts[0])

    def finish(self, pooled: Tensor) -> Tensor:
        """Applies the stages. The result is in float32."""
        if not self._stages:
            return pooled.float()
        parts = []
        for part in pooled.float().split(self._slice_rows):
            for stage in self._stages:
                part = stage(part).float()
            parts.append(part)
        return torch.cat(parts)

    def warm_up(self, device: torch.device) -> None:
        """Compiles the kernels of the stages."""
        width = self.hidden_size * len(self.info.modes)
        for rows in _COMPILED_ROWS if device.type == "cuda" else ():
            self.finish(torch.zeros(rows, width, device=device))
