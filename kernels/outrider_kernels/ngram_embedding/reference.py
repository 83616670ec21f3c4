"""The n-gram embedding in plain PyTorch: the reference, and the CPU's path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.paged_tokens import PagedTokens

_MAX_DRAFTS = 15


class NGramSpec(NamedTuple):
    """There are `heads_per_order` hash functions for each order from 2 to `max_order`."""

    max_order: int  # also the convolution's dilation
    heads_per_order: int
    eos_id: int  # an n-gram does not reach back past it
    channels: int  # of all the residual streams
    conv_taps: int

    @property
    def heads(self) -> int:
        return (self.max_order - 1) * self.heads_per_order

    @property
    def history(self) -> int:
        """How many earlier tokens a token reads."""
        return max(self.conv_taps - 1, 1) * self.max_order

    @property
    def ring_size(self) -> int:
        """With room for a pass's drafts, so that a rejected one overwrites nothing needed."""
        return self.history + _MAX_DRAFTS

    def cache_shape(self, slots: int) -> tuple[int, ...]:
        """In float32: a ring by position. An entry has a token's convolution inputs, and its id."""
        return slots, self.ring_size, self.channels + 16


class NGramTable(NamedTuple):
    """This rank's rows of the table, and how to hash into it."""

    rows: Tensor  # in host memory, which is pinned for a GPU
    byte_values: Tensor | None  # [256] in float32, if `rows` has FP8 values as bytes
    held: range  # of the whole table. If `rows` is shorter, as with random weights, it repeats
    multipliers: Tensor  # [max_order]
    head_sizes: Tensor  # [heads]
    head_offsets: Tensor  # [heads]


class GateWeights(NamedTuple):
    """The parameters of the gate and of the convolution, all in float32."""

    key_norm: Tensor  # [streams, hidden], as are the next two
    query_norm: Tensor
    conv_norm: Tensor
    conv_weight: Tensor  # [taps, channels]
    eps: float


class TorchNGramEmbedding:
    """Loops over sequences."""

    def __init__(self, spec: NGramSpec, dtype: torch.dtype, *, invariant: bool = False) -> None:
        self._spec, self._dtype, self._invariant = spec, dtype, invariant

    def look_up(
        self, ids: Tensor, table: NGramTable, states: Tensor, tokens: PagedTokens
    ) -> Tensor:
        spec, hashes = self._spec, ids.new_empty(len(ids), self._spec.max_order - 1)
        for span, positions, slots in tokens.sequences():
            past = self._past(states, slots, positions.start, tokens)[:, spec.channels].long()
            past[: max(spec.ring_size - positions.start, 0)] = spec.eos_id
            sequence, mixed = torch.cat([past, ids[span]]), ids[span] * table.multipliers[0]
            has_ended = torch.zeros_like(mixed, dtype=torch.bool)
            for back in range(1, spec.max_order):
                earlier = sequence[spec.ring_size - back : -back]
                has_ended |= earlier == spec.eos_id
                mixed ^= earlier.masked_fill(has_ended, spec.eos_id) * table.multipliers[back]
                hashes[span, back - 1] = mixed
        hashes = hashes.repeat_interleave(spec.heads_per_order, 1)
        local = hashes % table.head_sizes + table.head_offsets - table.held.start
        found = table.rows[local.cpu() % len(table.rows)].to(ids.device)
        found = found if table.byte_values is None else table.byte_values[found.long()]
        is_held = (local >= 0) & (local < len(table.held))
        return found.where(is_held[..., None], 0).flatten(1).to(self._dtype)

    def add(
        self,
        streams: Tensor,
        projected: Tensor,
        weights: GateWeights,
        ids: Tensor,
        states: Tensor,
        tokens: PagedTokens,
    ) -> None:
        if self._invariant and len(ids) > 1:
            for at, one in tokens.one_by_one():
                self.add(streams[at], projected[at], weights, ids[at], states, one)
            return
        spec, hidden = self._spec, streams.shape[2]

        def normed(x: Tensor, weight: Tensor) -> Tensor:
            return torch.rms_norm(x.float(), [hidden], None, weights.eps) * weight

        keys, queries = projected[:, :-1], normed(streams, weights.query_norm)
        scores = (normed(keys, weights.key_norm) * queries).sum(2, keepdim=True) * hidden**-0.5
        gated = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid() * projected[:, -1:]
        entries = torch.cat([normed(gated, weights.conv_norm).flatten(1), ids[:, None].float()], 1)
        for span, positions, slots in tokens.sequences():
            past = self._past(states, slots, positions.start, tokens)
            sequence, total = torch.cat([past, entries[span]]), torch.zeros_like(gated[span])
            for back, tap in enumerate(weights.conv_weight.flip(0)):
                inputs = sequence[spec.ring_size - back * spec.max_order :][: len(positions), :-1]
                total += (inputs * tap).view_as(total)
            streams[span] += gated[span] + functional.silu(total)
            names = slots.tolist()
            ends = {names[at // tokens.page_tokens]: at + 1 for at in positions}
            for slot, end in ends.items():
                kept = sequence[end - positions.start :][: spec.ring_size]
                states[slot, :, : spec.channels + 1] = kept.roll(end % spec.ring_size, 0)

    def _past(self, states: Tensor, slots: Tensor, position: int, tokens: PagedTokens) -> Tensor:
        """The entries before `position`, oldest first. Those before the sequence are zeros."""
        ring = states[slots[(position - 1) // tokens.page_tokens], :, : self._spec.channels + 1]
        return ring.roll(-position % len(ring), 0) if position else torch.zeros_like(ring)
