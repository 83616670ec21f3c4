"""A model's forward passes: in a CUDA graph where one fits, and otherwise eagerly."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch, Ints
from outrider_shard.forward.decode_graphs import DecodeGraphs
from outrider_shard.forward.draft_limits import prefill_draft_count
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.forward.prefill_graphs import PrefillGraphs
from outrider_shard.kv_cache.pool import KVCachePool
from outrider_shard.layers.cache_spec import pages_for
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.model import LoadedModel, ModelOutput, Network
from outrider_shard.sampling.token_sampler import TokenSampler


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
    defers_graphs: bool = False  # leaves most to their first use, or to `capture_next`

    def new_input_batch(self, device: torch.device, features: Tensor | None = None) -> InputBatch:
        row_pages = pages_for(self.max_total_tokens)
        return InputBatch(self.max_rows, row_pages, self.page_counts, device, features)


class PassOutput(NamedTuple):
    """A forward pass's result, valid until the next pass."""

    hidden: Tensor
    decode_attention: AttentionMetadata  # as planned for the decoding rows, for `commit`


class ForwardPass:
    """Runs one model, the target or the draft, on a batch. It owns that model's KV cache."""

    def __init__(
        self,
        model: LoadedModel,
        sizes: BufferSizes,
        input_batch: InputBatch,
        samplers: Sequence[TokenSampler],
        recorder: GraphRecorder,
        observe: Callable[[ModelInput, ModelOutput], None] | None = None,
    ) -> None:
        """`observe` follows the model in every pass, and is captured with it."""
        self.model = model
        self.input_batch = input_batch
        self.pool = KVCachePool(
            model.decoder.caches, model.traits.cache_group_ids, sizes.page_counts, sizes.shared_pool
        )
        self.caches = self.pool.layers
        # No bound method, whose reference cycle would keep a warm-up's buffers alive.
        self.run_model = partial(_run_model, model.decoder, self.caches, observe)
        if model.decoder.stage_input:
            verified_tokens = max(sizes.graph_rows, default=0) * (1 + model.draft_tokens)
            model.decoder.stage_input.reserve(max([verified_tokens, *sizes.graph_tokens]))
        self._prefill = model.backend.prefill()
        self._decode = cache(partial(model.backend.decode, None))  # by a row's tokens
        parts, defers = (model, input_batch, self.run_model, recorder), sizes.defers_graphs
        self._prefill_graphs = {
            drafts: PrefillGraphs(*parts, sizes.graph_tokens, drafts, defers=defers)
            for drafts in sorted({0, prefill_draft_count(model)})
        }
        self._decode_graphs = DecodeGraphs(*parts, samplers, sizes.graph_rows, defers=defers)

    def capture_next(self) -> bool:
        """Captures one of the deferred graphs. False if none is left."""
        for_prompts = any(graphs.capture_next() for graphs in self._prefill_graphs.values())
        return for_prompts or self._decode_graphs.capture_next()

    def __call__(
        self, batch: ForwardBatch, on_prompt_states: Callable[[Tensor], None] | None = None
    ) -> Tensor:
        """Advances the rows, and returns the hidden states of `batch.output_indices`.

        `on_prompt_states` is called with the hidden states of all the prefilled tokens.
        """
        if self._decode_graphs.can_run(batch):
            return self._decode_graphs.forward(batch)
        return self.run_mixed(batch, on_prompt_states).hidden

    def run_mixed(
        self, batch: ForwardBatch, on_prompt_states: Callable[[Tensor], None] | None = None
    ) -> PassOutput:
        """As a call, for a batch with chunks or drafts. Rows with drafts do not advance."""
        wanted, graphs = upload(batch.output_indices, self.model.device), self._graphs_for(batch)
        if not (on_prompt_states or graphs):
            return self._run_eagerly(batch, wanted)
        hidden, attention = graphs.forward(batch) if graphs else self._run_eagerly(batch, None)
        if on_prompt_states:
            on_prompt_states(hidden[batch.decode_tokens :])
        return PassOutput(hidden[wanted], attention)

    def all_hidden_states(self, batch: ForwardBatch) -> Tensor:
        """Advances the rows. Every token's hidden state is valid until the next pass."""
        if self._decode_graphs.can_run(batch):
            return self._decode_graphs.forward(batch)
        graphs = self._graphs_for(batch)
        return (graphs.forward(batch) if graphs else self._run_eagerly(batch, None))[0]

    def forward_for(self, batch: ForwardBatch, sampler: TokenSampler) -> Callable[[], Tensor]:
        """Runs a decode-only batch, and returns the call that samples it with one of `samplers`.

        Make that call before any other graph runs. Its result is valid until the next pass.
        """
        if self._decode_graphs.can_run(batch):
            return self._decode_graphs.forward_for(batch, sampler)
        logits = self.model.decoder.head(self(batch))
        return partial(sampler, logits, upload(batch.rows, self.model.device))

    def _graphs_for(self, batch: ForwardBatch) -> PrefillGraphs | None:
        graphs = self._prefill_graphs.get(batch.draft_tokens)
        return graphs if graphs and graphs.can_run(batch) else None

    def _run_eagerly(self, batch: ForwardBatch, output_indices: Tensor | None) -> PassOutput:
        input_batch, device, decoded = self.input_batch, self.model.device, batch.decode_tokens
        segments: list[tuple[slice, AttentionMetadata]] = []
        decode = self._decode(width := 1 + batch.draft_tokens)
        if decoded:
            widths = np.full_like(batch.decoding, width)
            self._plan(decode, batch.decoding, widths, shared=batch.shared)
            segments.append((slice(decoded), decode))
        if len(batch.prefilling):
            self._plan(
                self._prefill, batch.prefilling, batch.chunk_counts, last_seen=batch.last_seen
            )
            segments.append((slice(decoded, None), self._prefill))
        columns = upload(input_batch.token_columns_of(batch, batch.token_count), device)
        tokens = input_batch.tokens(columns, has_drafts=width > 1)
        lengths = input_batch.computed_tokens_host[batch.rows] + batch.counts
        # A decoding row's length on the host may lack the drafts that the last pass accepted.
        lengths[len(batch.prefilling) :] += self.model.draft_tokens + (width if width > 1 else 0)
        hidden = self.run_model(ModelInput(tokens, segments, output_indices, int(lengths.max())))
        input_batch.advance(batch.rows, batch.counts)
        return PassOutput(hidden, decode)

    def _plan(self, attention: AttentionMetadata, rows: Ints, counts: Ints, **more: Any) -> None:
        starts = np.concatenate([[0], counts.cumsum()])
        on_device = upload(rows, self.model.device), upload(starts, self.model.device)
        attention.plan(self.input_batch.sequences(rows, counts, *on_device, **more))


def _run_model(
    network: Network,
    caches: Sequence[Tensor],
    observe: Callable[[ModelInput, ModelOutput], None] | None,
    batch: ModelInput,
) -> Tensor:
    output = network(batch, caches)
    if observe:
        observe(batch, output)
    return output.hidden
