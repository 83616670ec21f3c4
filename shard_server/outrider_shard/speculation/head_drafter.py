"""Drafts from a head that reads the target's hidden states, such as MTP, EAGLE-3 or DFlash."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.indexing import DraftInputs
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints, PaddedRows
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.drafters.base import Attends
from outrider_shard.models.model import LoadedModel, ModelOutput
from outrider_shard.sampling.token_sampler import TokenSampler
from outrider_shard.speculation.drafter import CapturedDrafter, Proposer
from outrider_shard.speculation.head_attention import BlockAttention, StepAttention
from outrider_shard.speculation.head_cache import HeadCache
from outrider_shard.speculation.ngrams import NgramDrafter


class HeadDrafter(CapturedDrafter):
    """Proposes with a `DraftHead`, except for rows where a long n-gram match takes over."""

    def __init__(
        self,
        model: LoadedModel,
        input_batch: InputBatch,
        sampler: TokenSampler,
        ngrams: NgramDrafter,
        page_count: int,
    ) -> None:
        super().__init__(input_batch)
        assert model.draft_head is not None
        self.head, self._backend = model.draft_head
        self.input_batch, self.sampler, self.ngrams = input_batch, sampler, ngrams
        self.vocab_size = model.traits.vocab_size
        self.cache = HeadCache(model, input_batch, page_count)
        (self.blocks,) = self.cache.pool.blocks
        self.layer_caches = list(self.cache.pool.layers)

    def apply(self, step: pb.Step) -> None:
        self.cache.apply(step)
        self.ngrams.apply(step)

    def observe(self, batch: ModelInput, output: ModelOutput) -> None:
        self.cache.update(batch, output)
        self.ngrams.observe(batch, output)

    def set_up(
        self,
        target_caches: Sequence[Tensor],
        shapes: Iterable[tuple[int, int]],
        recorder: GraphRecorder,
    ) -> None:
        self.layer_caches += [target_caches[index] for index in self.head.target_caches]
        super().set_up(target_caches, shapes if self._backend.supports_graphs else (), recorder)

    def proposer(self, size: int, count: int, *, for_graph: bool) -> Proposer:
        padded = PaddedRows(self.input_batch, size, 1 + count)
        attends, backend = self.head.attends, self._backend

        def new(sequences: int, queries: int) -> AttentionMetadata:
            return backend.decode(sequences if for_graph else None, queries)

        attention: StepAttention | BlockAttention | None = None
        if attends is Attends.BLOCK:
            attention = BlockAttention(new, self.input_batch, padded, self.head.bidirectional_specs)
        elif attends is not Attends.NEVER:
            advances = attends is Attends.STEP_BY_STEP
            plans = count if advances and FastPath.TRITON_DECODE not in backend.fast_paths else 1
            parts = (new, self.input_batch, self.cache, padded)
            attention = StepAttention(*parts, advances=advances, plans=plans)
        return _HeadProposer(weakref.proxy(self), padded, attention)


class _HeadProposer:
    """A `Proposer` to the drafter, and a `Proposal` to the head."""

    _inputs: DraftInputs

    def __init__(
        self,
        drafter: HeadDrafter,
        padded: PaddedRows,
        attention: StepAttention | BlockAttention | None,
    ) -> None:
        self._drafter, self._padded, self._attention = drafter, padded, attention
        self.count = padded.width - 1

    def plan(self, rows: Ints) -> None:
        padded = self._padded.write(rows)
        if self._attention:
            self._attention.plan(padded)

    def __call__(self) -> Tensor:
        drafter, rows = self._drafter, self._padded.rows
        batch = drafter.input_batch
        self._inputs = batch.ops.draft_inputs(batch.state, drafter.cache.state, rows, self.count)
        drafts = drafter.head.propose(self)
        del self._inputs  # so that other graphs may use their memory
        return drafter.ngrams.replace_long_matches(rows, drafts)

    @property
    def last_tokens(self) -> Tensor:
        return self._inputs.last_tokens

    @property
    def features(self) -> Tensor:
        return self._inputs.features

    def step(self, ids: Tensor, index: int) -> ForwardContext:
        assert isinstance(self._attention, StepAttention)
        positions, attention = self._attention.step(index, self._inputs.step_positions)
        return self._context(ids, positions, self._padded.rows, attention)

    def block(self, ids: Tensor) -> ForwardContext:
        assert isinstance(self._attention, BlockAttention)
        positions = self._inputs.positions.T.contiguous().flatten()
        attention = self._attention.block()
        return self._context(ids.flatten(), positions, self._padded.token_rows, attention)

    def sample(self, logits: Tensor, index: int = 0, token_ids: Tensor | None = None) -> Tensor:
        drafter, rows, shape = self._drafter, self._padded.rows, logits.shape[:-1]
        if token_ids is not None:  # the noise goes by the target's ids
            whole = logits.new_full((*shape, drafter.vocab_size), -torch.inf)
            logits = whole.scatter_(-1, token_ids.expand_as(logits), logits)
        positions = self._inputs.positions[1 + index :][: shape[1:].numel()].T.contiguous()
        rows = rows[:, None].expand_as(positions).flatten()
        drafts, _ = drafter.sampler.at(logits.flatten(0, -2), rows, positions.flatten())
        return drafts.view(shape)

    def _context(
        self, ids: Tensor, positions: Tensor, rows: Tensor, attention: AttentionMetadata
    ) -> ForwardContext:
        drafter = self._drafter
        tokens = drafter.input_batch.tokens_at(ids, positions, rows)
        batch = ModelInput(tokens, [(slice(len(ids)), attention)])
        return drafter.head.context(batch, drafter.layer_caches)
