"""A model's forward passes: in a CUDA graph where one fits, and otherwise eagerly."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch, Ints
from outrider_shard.forward.decode_graphs import DecodeGraphs
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.forward.prefill_graphs import PrefillGraphs
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.gumbel import GumbelSampler


class BufferSizes(NamedTuple):
    """The limits that a model runner's buffers and graphs are made for."""

    page_counts: Sequence[int]  # by cache group
    max_rows: int
    max_total_tokens: int
    graph_rows: Collection[int] = ()
    graph_tokens: Collection[int] = ()
    image_cache_tokens: int = 0
    host_page_counts: Sequence[int] = ()
    shared_pool: pb.SharedPool | None = None

    def new_input_batch(self, device: torch.device, features: Tensor | None = None) -> InputBatch:
        row_pages = pages_for(self.max_total_tokens)
        return InputBatch(self.max_rows, row_pages, self.page_counts, device, features)


class ForwardPass:
    """Runs one model, the target or the draft, on a batch. It owns that model's KV cache."""

    def __init__(
        self,
        model: LoadedModel,
        sizes: BufferSizes,
        input_batch: InputBatch,
        gumbel: GumbelSampler,
        recorder: GraphRecorder,
    ) -> None:
        self.model = model
        self.input_batch = input_batch
        self.pool = KVCachePool(
            model.decoder.caches, model.traits.cache_group_ids, sizes.page_counts, sizes.shared_pool
        )
        self.caches = self.pool.layers
        self._gumbel = gumbel
        if model.decoder.stage_input:
            verified_tokens = max(sizes.graph_rows, default=0) * (1 + model.draft_tokens)
            model.decoder.stage_input.reserve(max([verified_tokens, *sizes.graph_tokens]))
        self._prefill = model.backend.prefill()
        self._decode = model.backend.decode()
        parts = (model, input_batch, self.caches, recorder)
        self._prefill_graphs = PrefillGraphs(*parts, sizes.graph_tokens)
        self._decode_graphs = DecodeGraphs(*parts, gumbel, sizes.graph_rows)

    def __call__(
        self, batch: ForwardBatch, on_prompt_states: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """Advances the rows, and returns the hidden state of each one's last token.

        `on_prompt_states` is called with the hidden states of all the prefilled tokens.
        """
        if self._decode_graphs.can_run(batch):
            return self._decode_graphs.forward(batch)
        last_tokens = upload(batch.last_tokens, self.model.device)
        if not (on_prompt_states or self._prefill_graphs.can_run(batch)):
            return self._run_eagerly(batch, last_tokens)
        hidden = self.all_hidden_states(batch)
        if on_prompt_states:
            on_prompt_states(hidden[len(batch.decoding) :])
        return hidden[last_tokens]

    def all_hidden_states(self, batch: ForwardBatch) -> Tensor:
        """Advances the rows. Every token's hidden state is valid until the next pass."""
        for graphs in (self._decode_graphs, self._prefill_graphs):
            if graphs.can_run(batch):
                return graphs.forward(batch)[: batch.token_count]
        return self._run_eagerly(batch, None)

    def forward_and_sample(self, batch: ForwardBatch) -> Tensor:
        """For a decode-only batch: `GumbelSampler`'s output, valid until the next pass."""
        if self._decode_graphs.can_run(batch):
            return self._decode_graphs.forward_and_sample(batch)
        logits = self.model.decoder.head(self(batch))
        return self._gumbel(logits, upload(batch.rows, self.model.device))

    def _run_eagerly(self, batch: ForwardBatch, output_indices: Tensor | None) -> Tensor:
        input_batch, device, decoding = self.input_batch, self.model.device, len(batch.decoding)
        segments: list[tuple[slice, AttentionMetadata]] = []
        if decoding:
            self._plan(self._decode, batch.decoding, np.ones(decoding, int), shared=batch.shared)
            segments.append((slice(decoding), self._decode))
        if len(batch.prefilling):
            self._plan(
                self._prefill, batch.prefilling, batch.chunk_counts, last_seen=batch.last_seen
            )
            segments.append((slice(decoding, None), self._prefill))
        columns = upload(input_batch.token_columns_of(batch, batch.token_count), device)
        tokens = input_batch.tokens(columns)
        longest = int((input_batch.computed_tokens_host[batch.rows] + batch.counts).max())
        model_input = ModelInput(tokens, segments, output_indices, longest)
        hidden = self.model.decoder(model_input, self.caches).hidden
        input_batch.advance(batch.rows, batch.counts)
        return hidden

    def _plan(self, attention: AttentionMetadata, rows: Ints, counts: Ints, **more: Any) -> None:
        starts = np.concatenate([[0], counts.cumsum()])
        on_device = upload(rows, self.model.device), upload(starts, self.model.device)
        attention.plan(self.input_batch.sequences(rows, counts, *on_device, **more))
