"""A model's forward passes over the rows: in a graph, where one fits."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_shard.batch.row_table import ForwardBatch, Ints, RowTable
from outrider_shard.forward.decode_graphs import DecodeGraphs
from outrider_shard.forward.graph_capture import Recorder
from outrider_shard.forward.prefill_graphs import PrefillGraphs
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.gumbel import GumbelSampler


class BufferSizes(NamedTuple):
    """What a runner's buffers are made for."""

    page_counts: Sequence[int]  # by cache group
    max_rows: int
    max_total_tokens: int
    graph_rows: Collection[int] = ()
    graph_tokens: Collection[int] = ()
    image_cache_tokens: int = 0
    host_page_counts: Sequence[int] = ()

    def new_table(self, device: torch.device, image_features: Tensor | None = None) -> RowTable:
        row_pages = pages_for(self.max_total_tokens)
        return RowTable(self.max_rows, row_pages, self.page_counts, device, image_features)


class ForwardPass:
    """Owns the model's KV."""

    def __init__(
        self,
        model: LoadedModel,
        sizes: BufferSizes,
        table: RowTable,
        gumbel: GumbelSampler,
        recorder: Recorder,
    ) -> None:
        self.model = model
        self.table = table
        self.pool = KVCachePool(
            model.decoder.caches, model.traits.cache_group_ids, sizes.page_counts
        )
        self.caches = self.pool.layers
        self._gumbel = gumbel
        if model.decoder.stage_input:
            checked = max(sizes.graph_rows, default=0) * (1 + model.draft_tokens)
            model.decoder.stage_input.reserve(max([checked, *sizes.graph_tokens]))
        self._prefill = model.backend.prefill()
        self._decode = model.backend.decode()
        parts = (model, table, self.caches, recorder)
        self._prefill_graphs = PrefillGraphs(*parts, sizes.graph_tokens)
        self._decode_graphs = DecodeGraphs(*parts, gumbel, sizes.graph_rows)

    def __call__(
        self, work: ForwardBatch, with_chunks: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """Advances the rows, and returns the hidden state of each one's last token.

        `with_chunks` is called with those of all the chunks' tokens.
        """
        if self._decode_graphs.fit(work):
            return self._decode_graphs.forward(work)
        last_tokens = upload(work.last_tokens, self.model.device)
        if not (with_chunks or self._prefill_graphs.fit(work)):
            return self._without_graph(work, last_tokens)
        every = self.of_every_token(work)
        if with_chunks:
            with_chunks(every[len(work.decoding) :])
        return every[last_tokens]

    def of_every_token(self, work: ForwardBatch) -> Tensor:
        """Advances the rows. The hidden states are valid until the next pass."""
        for graphs in (self._decode_graphs, self._prefill_graphs):
            if graphs.fit(work):
                return graphs.forward(work)[: work.token_count]
        return self._without_graph(work, None)

    def and_draw(self, work: ForwardBatch) -> Tensor:
        """For rows that all decode: what `GumbelSampler` gives, valid until the next pass."""
        if self._decode_graphs.fit(work):
            return self._decode_graphs.forward_and_draw(work)
        logits = self.model.decoder.head(self(work))
        return self._gumbel(logits, upload(work.rows, self.model.device))

    def _without_graph(self, work: ForwardBatch, wanted: Tensor | None) -> Tensor:
        table, device, decoding = self.table, self.model.device, len(work.decoding)
        attentions: list[tuple[slice, AttentionMetadata]] = []
        if decoding:
            self._plan(self._decode, work.decoding, np.ones(decoding, int), shared=work.shared)
            attentions.append((slice(decoding), self._decode))
        if len(work.prefilling):
            self._plan(self._prefill, work.prefilling, work.chunk_counts, last_seen=work.last_seen)
            attentions.append((slice(decoding, None), self._prefill))
        tokens = table.tokens(upload(table.describe_tokens(work, work.token_count), device))
        hidden = self.model.decoder(ModelInput(tokens, attentions, wanted), self.caches)
        table.advance(work.rows, work.counts)
        return hidden

    def _plan(self, attention: AttentionMetadata, rows: Ints, counts: Ints, **more: Any) -> None:
        starts = np.concatenate([[0], counts.cumsum()])
        on_device = upload(rows, self.model.device), upload(starts, self.model.device)
        attention.plan(self.table.sequences(rows, counts, *on_device, **more))
