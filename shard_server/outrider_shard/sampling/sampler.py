"""The sampler: from logits to tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import DeviceEvent, download, upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.batch.output import ModelRunnerOutput
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.base import LogitsProcessor, SampledRows
from outrider_shard.sampling.biases import LogitBias, MinTokens, Watermark
from outrider_shard.sampling.filters import MinP, TopK, TopP, TypicalP
from outrider_shard.sampling.grammar import GrammarProcessor
from outrider_shard.sampling.gumbel import GumbelSampler
from outrider_shard.sampling.logprobs import RawLogprobs, TopLogprobs
from outrider_shard.sampling.penalties import Dry, Penalties
from outrider_shard.sampling.restrictions import AllowedTokens, BadWords
from outrider_shard.sampling.thinking_budget import ThinkingBudget

_ROWS_PER_CHUNK = 128  # bounds the memory of counts and scores


class _ProcessorRows(NamedTuple):
    processor: LogitsProcessor[Any]
    in_use: npt.NDArray[np.bool_]  # by row
    states: npt.NDArray[np.object_]


class Sampler:
    """Passes each row's logits through the logits processors that it uses, then samples."""

    def __init__(
        self,
        model: LoadedModel,
        input_batch: InputBatch,
        max_tokens: int,
        grammars: GrammarProcessor | None,
    ) -> None:
        device, fast_paths = model.device, model.backend.fast_paths
        penalties = Penalties(counts_prompt=not model.traits.is_encoder_decoder)
        in_order: list[LogitsProcessor[Any] | None] = [
            *(RawLogprobs(), Watermark(device), penalties, Dry(device), LogitBias(), MinTokens()),
            *(grammars, ThinkingBudget(), AllowedTokens(device), BadWords()),
            *(TopK(), TopP(fast_paths), MinP(), TypicalP(fast_paths), TopLogprobs()),
        ]
        processors = list(filter(None, in_order))
        max_rows = len(input_batch.last_tokens)
        self._in_use = np.zeros((len(processors), max_rows), bool)
        self._states = np.full(self._in_use.shape, None)
        self._processors = list(map(_ProcessorRows, processors, self._in_use, self._states))
        self._reads_last_tokens = np.array([p.reads_last_tokens for p in processors])
        self._input_batch = input_batch
        self._device = device
        self.gumbel = GumbelSampler(model, input_batch)
        # Updated only for rows whose processors read it. Beyond a row's end it may hold junk.
        width = max(max_tokens, model.draft_tokens) + 1
        self.history = torch.empty((max_rows, width), dtype=torch.int32, device=device)
        self._last_tokens: Callable[[], Ints] = _not_fetched

    def clear(self) -> None:
        self._in_use[:], self._states[:] = False, None

    def apply(self, step: pb.Step) -> None:
        if released := list(step.released_rows):
            self._in_use[:, released], self._states[:, released] = False, None
        for new in step.new_rows:
            self._add_row(new)
        self.gumbel.apply(step)

    def before_forward(self) -> None:
        """Call it before each call of the sampler: if it can be, before that forward pass."""
        needed = self._in_use[self._reads_last_tokens].any()
        self._last_tokens = self._fetch_last_tokens() if needed else _not_fetched

    def needs_no_processors(self, rows: Ints) -> bool:
        """Whether `gumbel` is all that these rows need."""
        return not self._in_use[:, rows].any()

    def __call__(
        self, logits: Tensor, rows: Ints, indices: Ints, output: ModelRunnerOutput
    ) -> Tensor:
        """As `gumbel`, after the rows' processors."""
        scorings: list[tuple[slice | Tensor, Tensor]] = []
        for processor, in_use, states in self._processors:
            for part, at in self._parts(in_use[rows]):
                row_states = states[rows[part]].tolist()
                score_by = partial(_record_scoring, scorings, at)
                described = self._describe(rows[part], indices[part], output, score_by)
                logits = logits.float()
                if len(part) == len(rows):
                    logits = processor(logits, row_states, described)
                else:
                    logits[at] = processor(logits[at], row_states, described)
        on_device = upload(rows, self._device)
        sampled = self.gumbel(logits, on_device)
        for at, logprobs in scorings:
            token_ids, logprob = sampled[at].split(1, dim=1)
            rescored = logprobs.gather(1, token_ids.long())
            # A sample that had nothing to choose from must still show as NaN.
            sampled[at, 1:] = torch.where(logprob.isnan(), logprob, rescored)
        if any(f.processor.reads_history and f.in_use.any() for f in self._processors):
            positions = self._input_batch.computed_tokens[on_device]
            self.history[on_device, positions] = sampled[:, 0].int()
        return sampled

    def _parts(self, in_use: npt.NDArray[np.bool_]) -> Iterator[tuple[Ints, slice | Tensor]]:
        """A feature's users among the logits, some at a time, for the host and for the device."""
        (users,) = in_use.nonzero()
        for start in range(0, len(users), _ROWS_PER_CHUNK):
            span = slice(start, start + _ROWS_PER_CHUNK)
            part = users[span]
            yield part, span if len(users) == len(in_use) else upload(part, self._device)

    def _add_row(self, new: pb.NewRow) -> None:
        needs_history = False
        for processor, in_use, states in self._processors:
            states[new.row] = state = processor.new_state(new)
            in_use[new.row] = state is not None
            needs_history |= state is not None and processor.reads_history
        if needs_history:
            token_ids = upload(np.array(new.token_ids, np.int32), self._device)
            self.history[new.row, : len(token_ids)] = token_ids

    def _fetch_last_tokens(self) -> Callable[[], Ints]:
        copy, copied = download(self._input_batch.last_tokens), DeviceEvent(self._device)

        def wait() -> Ints:
            copied.wait()
            return copy.numpy()

        return wait

    def _describe(
        self,
        rows: Ints,
        indices: Ints,
        output: ModelRunnerOutput,
        score_by: Callable[[Tensor], None],
    ) -> SampledRows:
        lengths = self._input_batch.computed_tokens_host[rows]
        tokens = (self.history, self._last_tokens)
        return SampledRows(rows, indices, lengths, output, self._device, *tokens, score_by)


def _record_scoring(
    scorings: list[tuple[slice | Tensor, Tensor]], at: slice | Tensor, logprobs: Tensor
) -> None:
    scorings.append((at, logprobs))


def _not_fetched() -> Ints:
    raise AssertionError("a processor that reads the last tokens must say so")
