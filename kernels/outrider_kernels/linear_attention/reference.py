"""The gated delta rule in plain PyTorch, with the convolution before it and the norm after it.

The page table gives a slot of the cache for each page of tokens, and neighbouring pages may have
the same one. A slot holds the state after the last of its tokens. So where the slot changes, the
state at that boundary stays behind, and nothing is ever copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.attention import SequenceBatch

CONV_KERNEL_SIZE = 4


class DeltaRuleSpec(NamedTuple):
    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def channels(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.keys * self.key_dim] * 2 + [self.values * self.value_dim]

    def cache_shape(self, slots: int) -> tuple[int, ...]:
        """In float32. A head has its matrix, and its own copy of the convolution's last inputs."""
        inputs = 2 * self.key_dim + self.value_dim
        return slots, self.values, self.key_dim * self.value_dim + (CONV_KERNEL_SIZE - 1) * inputs


class DeltaRuleWeights(NamedTuple):
    """All in float32."""

    taps: Tensor  # [TAPS, channels]
    rates: Tensor  # [value heads]: of forgetting
    biases: Tensor  # [value heads]: of the step
    gains: Tensor  # [value_dim]
    eps: float


class TorchDeltaRule:
    def __init__(self, heads: DeltaRuleSpec, page_tokens: int) -> None:
        self._heads = heads
        self._page_tokens = page_tokens

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(
        self, projected: Tensor, parameters: DeltaRuleWeights, cache: Tensor, out: Tensor
    ) -> None:
        """projected: for each token, the channels, then the output's gates, and each value head's
        strength and step. out: [tokens, value heads * value_dim].
        """
        given, token = self._sequences, 0
        for row, count, end in zip(given.rows, given.query_counts, given.kv_counts, strict=True):
            slots = given.page_table[row, : -(-end // self._page_tokens)].tolist()
            for position in range(end - count, end):
                state = cache[slots[position // self._page_tokens]]
                state[:] = cache[slots[(position - 1) // self._page_tokens]] if position else 0
                out[token] = self._advance(projected[token].float(), parameters, state).flatten()
                token += 1

    def _advance(self, x: Tensor, parameters: DeltaRuleWeights, state: Tensor) -> Tensor:
        heads, (taps, rates, biases, gains, eps) = self._heads, parameters
        key_dim, value_dim, channels = heads.key_dim, heads.value_dim, heads.channels
        x, gates, strengths, steps = x.split([sum(channels), channels[2], *[heads.values] * 2])
        matrix = state[:, : key_dim * value_dim].unflatten(1, (key_dim, value_dim))
        earlier = state[:, key_dim * value_dim :].unflatten(1, (CONV_KERNEL_SIZE - 1, -1))

        inputs = torch.cat([earlier, self._by_head(x[None])], 1)
        earlier[:] = inputs[:, 1:]
        mixed = functional.silu((inputs * self._by_head(taps)).sum(1, keepdim=True))
        query, key, value = mixed.split([key_dim, key_dim, value_dim], 2)
        query, key = (v * (v.square().sum(2, keepdim=True) + 1e-6).rsqrt() for v in (query, key))

        matrix *= torch.exp(-rates * functional.softplus(steps + biases))[:, None, None]
        matrix += key.mT * (value - key @ matrix) * strengths.sigmoid()[:, None, None]
        y = torch.rms_norm((query @ matrix)[:, 0] * key_dim**-0.5, [value_dim], gains, eps)
        return y * functional.silu(gates).view_as(y)

    def _by_head(self, x: Tensor) -> Tensor:
        """[n, channels] to [value heads, n, a query's and a key's and a value's channels]."""
        heads = self._heads
        parts = [
            part.unflatten(1, (count, -1)).repeat_interleave(heads.values // count, 1)
            for part, count in zip(
                x.split(heads.channels, 1), (heads.keys, heads.keys, heads.values), strict=True
            )
        ]
        return torch.cat(parts, 2).transpose(0, 1)
