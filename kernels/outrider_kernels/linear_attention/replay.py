"""Verifies drafts with the kernels of any recurrence, and then commits the accepted tokens.

Verifying runs them on a copy of the layer's states, and saves their inputs. Committing runs them
again, on the real states and the accepted inputs. So kernels that chunking does not affect give the
bits of decoding token by token.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.linear_attention.reference import DeltaRuleWeights
from outrider_kernels.linear_attention.workspace import VerifyShape, VerifyWorkspace
from outrider_kernels.transfer import StaticBuffer

# Takes a kernel, its inputs, a cache and `out`.
Operation = Callable[[Any, tuple[Tensor, ...], Tensor, Tensor], None]


class _Call(NamedTuple):
    """One layer's use of the kernel."""

    operation: Operation
    saved: Tensor  # [tokens, the inputs side by side]
    input_sizes: list[int]
    cache: Tensor
    output_size: int


class Replay:
    """`create` makes a prefill kernel, for a graph if it is given the most tokens.

    A layer's inputs have `input_size` values a token in all.
    """

    def __init__(
        self,
        create: Callable[[int | None], Any],
        cache_shape: Callable[[int], tuple[int, ...]],
        input_size: int,
        shape: VerifyShape,
        workspace: VerifyWorkspace,
    ) -> None:
        graph_tokens = shape.graph_rows and shape.graph_rows * shape.queries
        self._verifier, self._committer = create(graph_tokens), create(graph_tokens)
        self._cache_shape, self._input_size = cache_shape, input_size
        self._shape, self._workspace = shape, workspace
        self._offsets = torch.arange(shape.queries, device=workspace.device)
        self._resize(shape.graph_rows or 0)

    def _resize(self, size: int) -> None:
        (page_tokens, queries, _), workspace = self._shape, self._workspace
        self._size, copies_shape = size, self._cache_shape(size)
        copies, self._unused = workspace.take(
            (math.prod(copies_shape), torch.float32),
            (workspace.layers * size * queries * self._input_size, workspace.dtype),
        )
        self._copies = copies.view(copies_shape)
        self._calls: dict[tuple[int, int], _Call] = {}
        self._indices = torch.arange(size, device=workspace.device)
        self._table = self._indices.int()[:, None].repeat(1, 3 + queries // page_tokens)
        self._positions, self._slots = (torch.zeros_like(self._indices) for _ in range(2))
        self._starts = StaticBuffer(size + 1, torch.int64, workspace.device)
        self._kept_starts = torch.zeros_like(self._starts.tensor)

    def plan(self, sequences: SequenceBatch) -> None:
        planned = len(sequences.kv_counts)
        if self._shape.graph_rows is None and planned != self._size:
            self._resize(planned)
        counts = (np.arange(self._size) < planned) * self._shape.queries
        self._starts.write(np.concatenate([[0], counts.cumsum()]))
        on_copies = (self._table, self._positions, self._indices, self._starts.tensor)
        self._verifier.plan(SequenceBatch(*on_copies, counts, counts))
        self._sequences = replace(
            sequences,
            rows=sequences.rows[: self._size],
            query_starts=self._kept_starts,
            query_counts=counts,
            kv_counts=counts,
        )
        self._committer.plan(self._sequences)

    def commit(self, counts: Tensor) -> None:
        counts = functional.pad(counts, (0, self._size - len(counts)))
        torch.cumsum(counts, 0, out=self._kept_starts[1:])
        kept_first = (self._offsets >= counts[:, None]).flatten().int().argsort(stable=True)
        for operation, saved, input_sizes, cache, output_size in self._calls.values():
            inputs = saved.index_select(0, kept_first).split_with_sizes(input_sizes, 1)
            operation(self._committer, inputs, cache, saved.new_empty(len(saved), output_size))

    def _verify(
        self, operation: Operation, inputs: tuple[Tensor, ...], cache: Tensor, out: Tensor
    ) -> None:
        """A layer may have several operations, if their numbers of inputs differ."""
        tokens, key = self._size * self._shape.queries, (cache.data_ptr(), len(inputs))
        if key not in self._calls:
            sizes = [one.shape[1] for one in inputs]
            saved, self._unused = self._unused.tensor_split([tokens * sum(sizes)])
            saved = saved.view(tokens, sum(sizes))
            self._calls[key] = _Call(operation, saved, sizes, cache, out.shape[1])
        if key == next(iter(self._calls)):
            self._locate_states()
        inputs = tuple(one[:tokens] for one in inputs)
        torch.cat(inputs, 1, out=self._calls[key].saved[: len(out)])
        torch.index_select(cache, 0, self._slots, out=self._copies)
        operation(self._verifier, inputs, self._copies, out[:tokens])

    def _locate_states(self) -> None:
        """A copy's position moves back to its second page, which kernels cannot tell from later."""
        batch, page_tokens = self._sequences, self._shape.page_tokens
        computed = batch.computed_tokens[batch.rows]
        self._slots.copy_(batch.page_table[batch.rows, (computed - 1).clamp(min=0) // page_tokens])
        torch.minimum(computed, computed % page_tokens + page_tokens, out=self._positions)


class ReplayedDeltaRule(Replay):
    """A `DeltaRule` that verifies."""

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        self._verify(
            lambda rule, inputs, *rest: rule.run(*inputs, weights, *rest),
            (projected, beta_dt),
            cache,
            out,
        )
