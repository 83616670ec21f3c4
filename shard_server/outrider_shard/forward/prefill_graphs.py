"""Steps with short prompts as graphs: launching their kernels would take longer than running them.

A graph has a fixed number of tokens. The device reads which of them decode, which belong to which
prompt, and which are padding.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import StaticBuffer
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch
from outrider_shard.forward.draft_limits import max_draft_rows
from outrider_shard.forward.graph_capture import Graph, GraphRecorder
from outrider_shard.forward.graphs_by_size import GraphsBySize
from outrider_shard.layers.cache_spec import AttentionCacheSpec
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.model import LoadedModel

_MAX_CHUNKS = 16
_MAX_DECODING = 256
# flashinfer's prefill runs only outside graphs. Beyond this many queries times keys, it gains more
# than a graph does. That is with full attention in every layer; other layers raise the limit.
_MAX_SCORES = 1 << 21
_TILE_QUERIES = 128
_TOKENS_FOR_MAX_SCORES = 1024  # with larger graphs, several chunks may each have that many

_NO_ROWS = np.empty(0, np.int64)
_EMPTY_BATCH = ForwardBatch(
    _NO_ROWS, (), _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS > 0
)


class _Attentions(NamedTuple):
    decode: AttentionMetadata
    prefill: AttentionMetadata


class PrefillGraphs(GraphsBySize[tuple[_Attentions, Graph]]):
    """A graph for each of a few token counts."""

    def __init__(
        self,
        model: LoadedModel,
        input_batch: InputBatch,
        run_model: Callable[[ModelInput], Tensor],
        recorder: GraphRecorder,
        sizes: Iterable[int],
        draft_tokens: int,
        *,
        defers: bool,
    ) -> None:
        """Each decoding row of its batches has `draft_tokens`."""
        super().__init__(size for size in sizes if size > draft_tokens)
        self._recorder = recorder
        self._width = 1 + draft_tokens
        self._max_decoding = max_draft_rows(model) if draft_tokens else _MAX_DECODING
        self._model = model
        self._input_batch = input_batch
        self._run_model = run_model
        self._max_scores = _max_scores(model)
        self._max_step_scores = self._max_scores * max(self._max_size / _TOKENS_FOR_MAX_SCORES, 1)
        self._tokens = StaticBuffer(
            input_batch.token_columns * self._max_size, torch.int64, model.device
        )
        # The chunks' rows, where each chunk starts, and the decoding rows.
        parts = [_MAX_CHUNKS + 1, _MAX_CHUNKS + 1, self._max_decoding]
        self._rows = StaticBuffer(sum(parts), torch.int64, model.device)
        self._chunk_rows, self._chunk_starts, self._decode_rows = self._rows.tensor.split(parts)
        self._decode_starts = torch.arange(parts[2] + 1, device=model.device) * self._width
        self._capture_at_start(defers=defers)

    def can_run(self, batch: ForwardBatch) -> bool:
        key_counts = self._input_batch.computed_tokens_host[batch.prefilling] + batch.chunk_counts
        scores = np.maximum(batch.chunk_counts, _TILE_QUERIES) * key_counts
        return bool(
            batch.token_count <= self._max_size
            and 0 < len(batch.prefilling) <= _MAX_CHUNKS
            and batch.last_seen is None
            and self._model.backend.suits_graph(batch.chunk_counts, key_counts)
            and len(batch.decoding) <= self._max_decoding
            and scores.max() <= self._max_scores
            and scores.sum() <= self._max_step_scores
        )

    def forward(self, batch: ForwardBatch) -> tuple[Tensor, AttentionMetadata]:
        """Advances the rows. Returns every token's hidden state, and the decoding rows' attention.

        They are valid until the next graph runs.
        """
        size, (attentions, graph) = self._at_least(batch.token_count)
        self._prepare(batch, size, attentions)
        graph.replay()
        self._input_batch.advance(batch.rows, batch.counts)
        return graph.output[: batch.token_count], attentions.decode

    def _prepare(self, batch: ForwardBatch, size: int, attentions: _Attentions) -> None:
        input_batch, decoding = self._input_batch, batch.decoding
        self._tokens.write(input_batch.token_columns_of(batch, size))
        rows, counts = np.zeros((2, _MAX_CHUNKS + 1), np.int64)
        rows[: len(batch.prefilling)] = batch.prefilling
        counts[: len(batch.prefilling)] = batch.chunk_counts
        starts = batch.decode_tokens + counts.cumsum() - counts
        unused = np.full(self._max_decoding - len(decoding), input_batch.padding_row)
        self._rows.write(np.concatenate([rows, starts, decoding, unused]))

        on_device = (self._decode_rows, self._decode_starts)
        widths = np.full_like(decoding, self._width)
        attentions.decode.plan(input_batch.sequences(decoding, widths, *on_device, batch.shared))
        on_device = (self._chunk_rows[:-1], self._chunk_starts)
        attentions.prefill.plan(input_batch.sequences(rows[:-1], counts[:-1], *on_device))

    def _described(self, size: int) -> Tensor:
        return self._tokens.tensor[: self._input_batch.token_columns * size].view(-1, size)

    def _capture(self, size: int) -> tuple[_Attentions, Graph]:
        backend = self._model.backend
        decode = backend.decode(min(size // self._width, self._max_decoding), self._width)
        attentions = _Attentions(decode, backend.prefill(size))
        self._prepare(_EMPTY_BATCH, size, attentions)

        def forward() -> Tensor:
            tokens = self._input_batch.tokens(self._described(size), has_drafts=self._width > 1)
            segments = [(slice(size), attention) for attention in attentions]
            return self._run_model(ModelInput(tokens, segments))

        return attentions, self._recorder.capture(forward)


def _max_scores(model: LoadedModel) -> float:
    specs = model.traits.cache_specs
    full_layers = sum(isinstance(spec, AttentionCacheSpec) and not spec.window for spec in specs)
    if model.backend.name != "flashinfer" or not full_layers:
        return math.inf
    return _MAX_SCORES * len(specs) / full_layers
