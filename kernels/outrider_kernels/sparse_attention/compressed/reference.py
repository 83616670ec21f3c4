"""Compressed attention in plain PyTorch: the reference, and the CPU's path."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.reference import IndexerSpec

MAX_VALUES = 1 << 24  # products or gathered values held at a time


class CompressedAttentionSpec(NamedTuple):
    """One layer's sizes, with this rank's heads."""

    heads: int
    head_dim: int
    rotary_dim: int
    window: int  # in keys, the query's own included
    group_tokens: int  # a divisor or a multiple of `page_tokens`; 0 for a layer without entries
    indexer: IndexerSpec | None  # whose blocks are the groups
    eps: float  # of every norm
    page_tokens: int
    dtype: torch.dtype
    device: torch.device
    invariant: bool = False

    @property
    def page_entries(self) -> int:
        """A page has room for at least one, since any page may come to end a group."""
        return max(self.page_tokens // self.group_tokens, 1)


class PagedCache(NamedTuple):
    """A cache, and the pass's tokens with its page table."""

    cache: Tensor  # [pages, tokens or entries, width], contiguous
    tokens: PagedTokens

    def slots(self, which: slice | Tensor, positions: Tensor) -> Tensor:
        """For [some of the tokens, any] positions in their rows. The cache must be by token."""
        table, rows, _, size = self.tokens
        return table[rows[which, None], positions // size].long() * size + positions % size


class CompressorWeights(NamedTuple):
    """Groups overlap if the bias is twice as wide as the norm."""

    position_bias: Tensor  # [group_tokens, width] in float32, added to the gates
    norm: Tensor  # [an entry's width]


class TorchCompressedAttention:
    """Gathers the keys of a few tokens at a time."""

    def __init__(self, spec: CompressedAttentionSpec) -> None:
        self._spec = spec

    def rotate(
        self, x: Tensor, cos_sin: Tensor, norm: Tensor | None = None, *, inverse: bool = False
    ) -> None:
        for part in self._turns(len(x), x[0].numel()):
            x[part] = self._rotated(x[part], cos_sin[part], norm, -1 if inverse else 1)

    def compress(
        self, pending: PagedCache, weights: CompressorWeights, cos_sin: Tensor, entries: PagedCache
    ) -> None:
        (size, width), dim = weights.position_bias.shape, len(weights.norm)
        positions, halves = pending.tokens.positions, width // dim
        (ending,) = (positions % size == size - 1).nonzero(as_tuple=True)
        back = torch.arange(1 - halves * size, 1, device=positions.device)
        for part in self._turns(len(ending), 2 * len(back) * width):
            tokens = ending[part]
            ends = positions[tokens, None]
            slots = pending.slots(tokens, (ends + back).clamp(min=0))
            values, gates = pending.cache.flatten(0, 1)[slots].float().chunk(2, 2)
            gates = gates + weights.position_bias.repeat(halves, 1)
            gates.masked_fill_((ends + back < 0)[..., None], -torch.inf)
            if halves == 2:
                values, gates = (
                    torch.cat([one[:, :size, :dim], one[:, size:, dim:]], 1)
                    for one in (values, gates)
                )
            pooled = (values * gates.softmax(1)).sum(1, keepdim=True)
            entry = self._rotated(pooled, cos_sin[tokens], weights.norm).to(entries.cache.dtype)
            entries.cache.flatten(0, 1)[self._entry_slots(entries, tokens, ends // size)] = entry

    def select(
        self, queries: Tensor, head_weights: Tensor, keys: PagedCache, max_kv_count: int
    ) -> Tensor:
        indexer, size = self._spec.indexer, self._spec.group_tokens
        assert indexer is not None
        selected = keys.tokens.page_table.new_zeros(len(queries), indexer.top_blocks)
        for span, positions, _ in keys.tokens.sequences():
            groups = torch.arange(positions.stop // size, device=queries.device)
            (slots,) = self._entry_slots(keys, slice(span.start, span.start + 1), groups[None])
            cached = keys.cache.flatten(0, 1)[slots].float()
            counts = (keys.tokens.positions[span, None] + 1) // size
            for part in self._turns(len(positions), indexer.heads * positions.stop // size):
                seen = positions[part].stop // size
                products = queries[span][part].to(torch.float32, copy=True) @ cached[:seen].T
                weights = head_weights[span][part, None].to(torch.float32, copy=True)
                scores = (weights @ products.relu_())[:, 0]
                scores.masked_fill_(groups[:seen] >= counts[part], -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : indexer.top_blocks]
                selected[span][part, : best.shape[1]] = slots[best.sort().values]
        return selected

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: PagedCache,
        entries: PagedCache | None,
        selected: Tensor | None,
    ) -> Tensor:
        spec, positions, out = self._spec, window.tokens.positions, torch.empty_like(queries)
        counts = (positions + 1) // spec.group_tokens if entries else torch.zeros_like(positions)
        if spec.indexer:
            counts = counts.clamp(max=spec.indexer.top_blocks)
        back = torch.arange(1 - spec.window, 1, device=positions.device)
        for part in self._turns(len(queries), (spec.window + int(counts.max())) * spec.head_dim):
            seen = positions[part, None] + back
            keys = window.cache.flatten(0, 1)[window.slots(part, seen.clamp(min=0))]
            is_unused = seen < 0
            if entries:
                ranks = torch.arange(int(counts[part].max()), device=positions.device)
                is_beyond = ranks >= counts[part, None]
                if selected is None:
                    slots = self._entry_slots(entries, part, ranks[None])
                else:
                    slots = selected[part, : len(ranks)]
                more = entries.cache.flatten(0, 1)[slots.masked_fill(is_beyond, 0)]
                keys = torch.cat([keys, more.masked_fill_(is_beyond[..., None], 0)], 1)
                is_unused = torch.cat([is_unused, is_beyond], 1)
            keys = keys.float()
            scores = queries[part].to(torch.float32, copy=True) @ keys.mT * spec.head_dim**-0.5
            scores.masked_fill_(is_unused[:, None], -torch.inf)
            scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2)
            out[part] = scores.softmax(2)[..., :-1] @ keys
        return out

    def _entry_slots(self, entries: PagedCache, which: slice | Tensor, groups: Tensor) -> Tensor:
        size, page_tokens = self._spec.group_tokens, self._spec.page_tokens
        slots = entries.slots(which, (groups + 1) * size - 1)
        return slots // min(size, page_tokens)

    def _rotated(self, x: Tensor, cos_sin: Tensor, norm: Tensor | None, sign: int = 1) -> Tensor:
        x, width = x.to(torch.float32, copy=True), self._spec.rotary_dim
        if norm is not None:
            x = torch.rms_norm(x, norm.shape, norm.float(), self._spec.eps)
        cos, sin = (half[:, None, : width // 2] for half in cos_sin.chunk(2, 1))
        even, odd, sin = x[..., -width::2], x[..., 1 - width :: 2], sign * sin
        pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return torch.cat([x[..., :-width], pairs.flatten(-2)], -1)

    def _turns(self, tokens: int, values_each: int) -> Iterator[slice]:
        """PyTorch's rounding depends on a tensor's size, so only single tokens are invariant."""
        step = 1 if self._spec.invariant else max(MAX_VALUES // max(values_each, 1), 1)
        return (slice(start, start + step) for start in range(0, tokens, step))
