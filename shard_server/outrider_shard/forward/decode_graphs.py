"""CUDA graphs of decode steps. They advance their rows on the device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import SharedPrefix
from outrider_kernels.transfer import StaticBuffer
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch, Ints
from outrider_shard.forward.graph_capture import Graph, GraphRecorder
from outrider_shard.forward.graphs_by_size import GraphsBySize
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.token_sampler import TokenSampler


class _Captured(NamedTuple):
    attention: AttentionMetadata
    forward: Graph
    samples: dict[TokenSampler, Graph]  # on the last stage; other samplers start from `forward`


class DecodeGraphs(GraphsBySize[_Captured]):
    """A graph for each of a few batch sizes."""

    def __init__(
        self,
        model: LoadedModel,
        input_batch: InputBatch,
        run_model: Callable[[ModelInput], Tensor],
        recorder: GraphRecorder,
        samplers: Sequence[TokenSampler],
        sizes: Iterable[int],
        *,
        defers: bool,
    ) -> None:
        super().__init__(sizes)
        self._recorder = recorder
        self._model = model
        self._input_batch = input_batch
        self._run_model = run_model
        self._samplers = samplers if model.ranks.is_last_pp_rank else ()
        # The rows, then how far each advances: padding stays where it is.
        self._inputs = StaticBuffer(2 * self._max_size, torch.int64, model.device)
        self._query_starts = torch.arange(self._max_size + 1, device=model.device)
        self._capture_at_start(defers=defers)

    def can_run(self, batch: ForwardBatch) -> bool:
        is_plain = len(batch.prefilling) == 0 and not batch.draft_tokens
        return is_plain and len(batch.decoding) <= self._max_size

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The rows' hidden states, valid until the next graph runs."""
        return self._replay(batch).forward.output[: len(batch.rows)]

    def forward_for(self, batch: ForwardBatch, sampler: TokenSampler) -> Callable[[], Tensor]:
        """As `ForwardPass.forward_for`."""
        return partial(self._replay(batch).samples[sampler].run, len(batch.rows))

    def _replay(self, batch: ForwardBatch) -> _Captured:
        size, captured = self._at_least(len(batch.rows))
        self._prepare(batch.rows, batch.shared, size, captured.attention)
        captured.forward.replay()
        self._input_batch.computed_tokens_host[batch.rows] += 1
        return captured

    def _prepare(
        self, rows: Ints, shared: Sequence[SharedPrefix], size: int, attention: AttentionMetadata
    ) -> None:
        padded, advances = inputs = np.zeros((2, size), np.int64)
        padded[:] = self._input_batch.padding_row
        padded[: len(rows)], advances[: len(rows)] = rows, 1
        self._inputs.write(inputs)
        on_device = (self._inputs.tensor[:size], self._query_starts[: size + 1])
        sequences = self._input_batch.sequences(padded, np.ones_like(padded), *on_device, shared)
        attention.plan(sequences)

    def _capture(self, size: int) -> _Captured:
        decoder, input_batch, recorder = self._model.decoder, self._input_batch, self._recorder
        attention = self._model.backend.decode(graph_rows=size)
        self._prepare(np.empty(0, np.int64), (), size, attention)
        rows, advances = self._inputs.tensor[: 2 * size].view(2, size)

        def forward() -> Tensor:
            model_input = ModelInput(input_batch.last_sampled(rows), [(slice(size), attention)])
            hidden = self._run_model(model_input)
            input_batch.computed_tokens.index_add_(0, rows, advances)
            return hidden

        first = recorder.capture(forward)

        def sample(sampler: TokenSampler) -> Tensor:
            return sampler(decoder.head(first.output), rows)

        samples = {one: recorder.capture(partial(sample, one)) for one in self._samplers}
        return _Captured(attention, first, samples)
