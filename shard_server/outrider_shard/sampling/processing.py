"""Token samplers that apply logits processors, at all of a pass's positions at once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import download, upload
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.sampling.base import Processor, SampledLines, TableProcessor
from outrider_shard.sampling.gumbel import GumbelSampler
from outrider_shard.sampling.host_tokens import TokensInFlight, contexts_of, lines_of
from outrider_shard.sampling.report import PassReport
from outrider_shard.sampling.token_sampler import TokenSampler


class _HistorySampler(TokenSampler):
    """Puts the drafts in `history` for the processors, and then the sampled tokens over them."""

    def __init__(
        self, input_batch: InputBatch, gumbel: GumbelSampler, history: Tensor, *, writes: bool
    ) -> None:
        super().__init__(input_batch)
        self._gumbel = gumbel
        self._history = history
        self._writes_history = writes

    def after_drafts(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self._writes_history:
            self._history[rows[:, None], positions[:, :-1]] = drafts.int()
        return super().after_drafts(logits, rows, positions, drafts)

    def _sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, logprobs = self._gumbel.at(logits, rows, positions)
        if self._writes_history:
            self._history[rows, positions] = token_ids.int()
        return token_ids, logprobs


class TableSampler(_HistorySampler):
    """Applies the processors that a graph can hold."""

    def __init__(
        self,
        input_batch: InputBatch,
        gumbel: GumbelSampler,
        history: Tensor,
        processors: Sequence[Callable[[Tensor, Tensor, Tensor], None]],
        *,
        writes: bool,
    ) -> None:
        """`processors` are called as a `TableProcessor` is. It `writes` the history, or not."""
        super().__init__(input_batch, gumbel, history, writes=writes)
        self._processors = processors

    def at(self, logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float().contiguous()
        for processor in self._processors:
            processor(logits, rows, positions)
        return self._sample(logits, rows, positions)


class Stage(NamedTuple):
    """A processor that some of a pass's rows use."""

    processor: Processor
    users: Ints  # indices among those rows
    states: npt.NDArray[np.object_]  # of all of them


class PassSampler(_HistorySampler):
    """Applies any processors to the rows of one pass. It cannot be captured."""

    def __init__(
        self,
        input_batch: InputBatch,
        gumbel: GumbelSampler,
        history: Tensor,
        stages: Sequence[Stage],
        host_tokens: npt.NDArray[np.object_],
        drafts: TokensInFlight | None,
        report: PassReport,
        chunk_lines: int,
    ) -> None:
        """`host_tokens` has each row's `HostTokens`, or None."""
        writes = any(stage.processor.reads_history for stage in stages)
        super().__init__(input_batch, gumbel, history, writes=writes)
        self._stages = stages
        self._host_tokens = host_tokens
        self._drafts = drafts
        self._report = report
        self._chunk_lines = chunk_lines
        self._width = 1
        self._scorings: list[tuple[slice | Tensor, Tensor]] = []

    def after_drafts(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor
    ) -> tuple[Tensor, Tensor]:
        self._width = positions.shape[1]
        return super().after_drafts(logits, rows, positions, drafts)

    def at(self, logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float().contiguous()
        for stage in self._stages:
            logits = self._process(stage, logits, rows, positions)
        token_ids, logprobs = self._sample(logits, rows, positions)
        while self._scorings:
            at, scores = self._scorings.pop()
            rescored = scores.gather(1, token_ids[at, None])[:, 0]
            # A sample that had nothing to choose from must still show as NaN.
            logprobs[at] = torch.where(logprobs[at].isnan(), torch.nan, rescored)
        return token_ids, logprobs

    def keep(self, token_ids: Tensor) -> None:
        self._report.close(token_ids)
        (followed,) = self._host_tokens.nonzero()
        if len(followed):
            sampled = TokensInFlight(download(token_ids), token_ids.device)
            for index in followed.tolist():
                self._host_tokens[index].expect(sampled, index)

    def _process(self, stage: Stage, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        processor, users, all_states = stage
        if isinstance(processor, TableProcessor):
            processor(logits, rows, positions)
            return logits
        for part, lines, at in self._chunks(users, logits.device):
            described = SampledLines(
                lines,
                self._width,
                rows[at],
                positions[at],
                self._history,
                partial(contexts_of, self._host_tokens, part, self._drafts),
                partial(self._score_by, at),
                self._report,
            )
            states = all_states[part].repeat(self._width).tolist()
            if len(lines) == len(logits):
                return processor(logits, states, described)
            logits[at] = processor(logits[at], states, described)
        return logits

    def _chunks(
        self, users: Ints, device: torch.device
    ) -> Iterator[tuple[Ints, Ints, slice | Tensor]]:
        """Some users at a time, and their lines of the logits for the host and for the device."""
        size = max(self._chunk_lines // self._width, 1)
        for start in range(0, len(users), size):
            part = users[start : start + size]
            lines = lines_of(part, self._width)
            first, end = int(lines[0]), int(lines[-1]) + 1
            is_span = end - first == len(lines)
            yield part, lines, slice(first, end) if is_span else upload(lines, device)

    def _score_by(self, at: slice | Tensor, logprobs: Tensor) -> None:
        self._scorings.append((at, logprobs))
