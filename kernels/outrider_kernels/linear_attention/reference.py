"""The gated delta rule in plain PyTorch, with its causal convolution and gated output norm.

The page table maps each page of tokens to a state slot, and neighbouring pages may share one. A
slot holds the state after the last of its tokens. So where the slot changes, the state at that
boundary stays behind as a checkpoint, with no separate copy.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.attention import SequenceBatch

CONV_KERNEL_SIZE = 4
# For a GPU's update log, which `state.py` describes.
LOG_PERIOD = 8
LOG_HEADER_FLOATS = 32


class DeltaRuleSpec(NamedTuple):
    """The numbers of key and value heads, and their sizes."""

    keys: int
    values: int
    key_dim: int
    value_dim: int
    decays_by_channel: bool = False  # each row of a matrix has its own, as in Kimi Delta Attention

    @property
    def sizes(self) -> tuple[int, ...]:
        return self[:4]

    @property
    def decays(self) -> int:
        """Of a head, for each token."""
        return self.key_dim if self.decays_by_channel else 1

    @property
    def channels(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.keys * self.key_dim] * 2 + [self.values * self.value_dim]

    @property
    def input_size(self) -> int:
        """Of both inputs of `DeltaRule.run`, for each token."""
        return sum(self.channels) + self.values * (self.value_dim + 1 + self.decays)

    @property
    def state_floats(self) -> int:
        """Of a head's matrix and convolution state."""
        inputs = 2 * self.key_dim + self.value_dim
        return self.key_dim * self.value_dim + (CONV_KERNEL_SIZE - 1) * inputs

    def cache_shape(self, slots: int) -> tuple[int, ...]:
        """In float32. A head has its matrix, its own convolution state, and an update log.

        Slots may lie any distance apart.
        """
        entries = 0 if self.decays_by_channel else LOG_PERIOD - 1
        log = LOG_HEADER_FLOATS + entries * (self.key_dim + self.value_dim)
        return slots, self.values, self.state_floats + log


class DeltaRuleWeights(NamedTuple):
    """One layer's parameters, all in float32."""

    conv_weight: Tensor  # [CONV_KERNEL_SIZE, channels]
    decay_rates: Tensor  # [value heads]: exp(A_log)
    dt_bias: Tensor  # [value heads * decays]
    norm_weight: Tensor  # [value_dim]
    eps: float
    gate_activation: Literal["silu", "sigmoid"] = "silu"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:4]


def runs_of_slots(
    batch: SequenceBatch, page_tokens: int, cache: Tensor
) -> Iterator[tuple[slice, int, Tensor]]:
    """Tokens that share a slot, the first one's position, and the slot with the state before it."""
    rows = batch.rows[: len(batch.kv_counts)]
    # Not from the host's counts, which do not know how many drafts were accepted.
    starts, computed = batch.query_starts.tolist(), batch.computed_tokens[rows].tolist()
    for index, row in enumerate(rows):
        token, start = starts[index], computed[index]
        end = start + starts[index + 1] - token
        slots = batch.page_table[row, : -(-end // page_tokens)].tolist()
        pairs = ((slots[at // page_tokens], at) for at in range(start, end))
        for slot, run in groupby(pairs, itemgetter(0)):
            positions = [at for _, at in run]
            first = positions[0]
            cache[slot] = cache[slots[(first - 1) // page_tokens]] if first else 0
            yield slice(token, token + len(positions)), first, cache[slot]
            token += len(positions)


class TorchDeltaRule:
    """The reference, token by token. As the fallback it takes `chunk_tokens` at a time."""

    def __init__(self, spec: DeltaRuleSpec, page_tokens: int, chunk_tokens: int = 1) -> None:
        self._spec = spec
        self._page_tokens = page_tokens
        self._chunk_tokens = chunk_tokens

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        cache, inputs = cache[..., : self._spec.state_floats], torch.cat([projected, beta_dt], 1)
        for span, _, state in runs_of_slots(self._sequences, self._page_tokens, cache):
            chunks = (one[span].split(self._chunk_tokens) for one in (inputs, out))
            for chunk, outputs in zip(*chunks, strict=True):
                outputs[:] = self._advance(chunk.float(), weights, state)

    def _advance(self, x: Tensor, weights: DeltaRuleWeights, state: Tensor) -> Tensor:
        spec, (conv_weight, decay_rates, dt_bias, norm_weight, eps, _) = self._spec, weights
        key_dim, value_dim, channels = spec.key_dim, spec.value_dim, spec.channels
        x, gates, beta, dt = x.split([sum(channels), channels[2], spec.values, len(dt_bias)], 1)
        matrix = state[:, : key_dim * value_dim].unflatten(1, (key_dim, value_dim))
        conv_state = state[:, key_dim * value_dim :].unflatten(1, (CONV_KERNEL_SIZE - 1, -1))

        inputs = torch.cat([conv_state, self._by_head(x)], 1)  # [heads, tokens, channels]
        conv_state[:] = inputs[:, len(x) :]
        windows = inputs.unfold(1, CONV_KERNEL_SIZE, 1).mT
        mixed = functional.silu((windows * self._by_head(conv_weight)[:, None]).sum(2))
        query, key, value = mixed.split([key_dim, key_dim, value_dim], 2)
        query, key = (v * (v.square().sum(2, keepdim=True) + 1e-6).rsqrt() for v in (query, key))

        dt = functional.softplus(dt + dt_bias).unflatten(1, (spec.values, -1))
        log_decay = (-decay_rates[:, None] * dt).transpose(0, 1)
        recur = _recur_in_turn if len(x) == 1 or spec.decays_by_channel else _recur_in_parallel
        y = recur(matrix, query, key, value, beta.sigmoid().T[:, :, None], log_decay)
        y = torch.rms_norm(y * key_dim**-0.5, [value_dim], norm_weight, eps)
        gates = functional.silu(gates) if weights.gate_activation == "silu" else gates.sigmoid()
        return y.transpose(0, 1).flatten(1) * gates

    def _by_head(self, x: Tensor) -> Tensor:
        """[n, channels] to [value heads, n, a query's and a key's and a value's channels]."""
        spec = self._spec
        parts = [
            part.unflatten(1, (count, -1)).repeat_interleave(spec.values // count, 1)
            for part, count in zip(
                x.split(spec.channels, 1), (spec.keys, spec.keys, spec.values), strict=True
            )
        ]
        return torch.cat(parts, 2).transpose(0, 1)


def _recur_in_turn(matrix: Tensor, *inputs: Tensor) -> Tensor:
    """Updates `matrix` in place. The others are [heads, tokens, size]."""
    outputs, by_token = [], zip(*(one.split(1, 1) for one in inputs), strict=True)
    for query, key, value, beta, log_decay in by_token:
        matrix *= log_decay.exp().mT
        matrix.addcmul_(key.mT, (value - key @ matrix) * beta)
        outputs.append(query @ matrix)
    return torch.cat(outputs, 1)


def _recur_in_parallel(
    matrix: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """The same at once, for one decay a head: the tokens' deltas solve a triangular system."""
    since_start = log_decay.cumsum(1).exp()
    # [i, j]: the decay from token j to token i. A difference of two sums would lose small ones.
    between = log_decay.expand(-1, -1, key.shape[1]).tril(-1).cumsum(1).exp().tril()
    deltas = torch.linalg.solve_triangular(
        key @ key.mT * between * beta,
        (value - key @ matrix * since_start) * beta,
        upper=False,
        unitriangular=True,
    )
    y: Tensor = query @ matrix * since_start + (query @ key.mT * between) @ deltas
    matrix *= since_start[:, -1:]
    matrix.baddbmm_(key.mT * between[:, -1:], deltas)
    return y
