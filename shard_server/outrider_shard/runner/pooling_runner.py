"""The model runner of a decoder that pools: its rows are prefilled, and end with a vector."""

from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, Ints
from outrider_shard.batch.output import IntermediateTensors, ModelRunnerOutput
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.kv_cache.hidden_states import new_hidden_state_cache
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.pooling.pooler import PooledTokens
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.sampling.grammar import GrammarProcessor

_SLICE_ROWS = 64  # bounds the indices of rows that end together behind a long cached prefix


def new_runner(
    model: LoadedModel, sizes: BufferSizes, grammars: GrammarProcessor | None = None
) -> ModelRunner:
    """For the model's task."""
    return PoolingRunner(model, sizes) if model.pooler else ModelRunner(model, sizes, grammars)


class PoolingRunner(ModelRunner):
    """Unless only the last token is pooled, every token's last hidden state is kept in its page.

    So a mean is right whatever the chunks were, and whichever request computed the prefix.
    """

    def __init__(self, model: LoadedModel, sizes: BufferSizes) -> None:
        assert model.pooler and isinstance(model.decoder, CausalLM)
        self._pooler, self._final_norm = model.pooler, model.decoder.last_hidden_state
        self._states = states = new_hidden_state_cache(model, sizes.page_counts[0])
        blocks = [] if states is None else [states.flatten(1).view(torch.uint8)[None]]
        super().__init__(model, sizes, more_blocks=blocks)
        self._listeners.remove(self._sampler)
        self._listeners.remove(self._scorer)
        self._unpooled = np.zeros(sizes.max_rows, np.int64)  # by row
        if model.ranks.is_last_pp_rank:
            self._pooler.warm_up(model.device)

    def _run(self, prefill: pb.Prefill, batch: ForwardBatch, output: ModelRunnerOutput) -> None:
        """Only the warm-up has rows that decode."""
        (ending,) = batch.samples[: len(batch.prefilling)].nonzero()
        if self._states is None:
            hidden = self._forward(batch)
            if len(ending):
                last = self._final_norm(hidden[upload(ending, hidden.device)])
                output.when_done_with_array(
                    partial(_fill, output.result, ending), self._pooler.finish(last)
                )
            return
        hidden = self._final_norm(self._forward.all_hidden_states(batch)[batch.decode_tokens :])
        states, ends = self._states.flatten(0, 1), self._input_batch.computed_tokens_host
        chunks = PooledTokens(ends[batch.prefilling] - batch.chunk_counts, batch.chunk_counts)
        states[self._slots(batch.prefilling, chunks)] = hidden.to(states.dtype)
        for start in range(0, len(ending), _SLICE_ROWS):
            rows = batch.prefilling[indices := ending[start : start + _SLICE_ROWS]]
            tokens = PooledTokens.of(ends[rows], self._unpooled[rows])
            pooled = self._pooler(states, self._slots(rows, tokens), tokens)
            output.when_done_with_array(partial(_fill, output.result, indices), pooled)

    def launch(
        self, step: pb.Step, received: IntermediateTensors | None = None
    ) -> ModelRunnerOutput:
        for new in step.new_rows:
            self._unpooled[new.row] = new.unpooled_tokens
        return super().launch(step, received)

    def _slots(self, rows: Ints, tokens: PooledTokens) -> Tensor:
        by_token, positions = self._input_batch.upload(rows.repeat(tokens.counts), tokens.indices())
        table = self._input_batch.tokens_at(positions, positions, by_token).page_tables[0]
        pages = table[by_token, positions // PAGE_TOKENS].long()
        return pages * PAGE_TOKENS + positions % PAGE_TOKENS


def _fill(result: pb.StepResult, indices: Ints, vectors: npt.NDArray[np.float32]) -> None:
    for index, vector in zip(indices.tolist(), vectors, strict=True):
        result.extras[index].pooled = vector.tobytes()
