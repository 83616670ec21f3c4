"""Grammars in sampling graphs: the host fills a buffer of masks between a pass's two graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.sampling import NO_MASK, apply_masks
from outrider_kernels.transfer import DeviceEvent, StaticBuffer
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import ModelRunnerOutput
from outrider_shard.sampling.grammar import GrammarProcessor, GrammarState
from outrider_shard.sampling.host_tokens import TokensInFlight, contexts_of, lines_of
from outrider_shard.sampling.report import PassReport
from outrider_shard.sampling.token_sampler import TokenSampler


class MaskBuffer:
    """Masks at a fixed address, for any of a pass's first `max_lines` lines of logits."""

    def __init__(self, max_lines: int, words: int, device: torch.device) -> None:
        self.max_lines, self.device = max_lines, device
        self._masks = torch.empty((max_lines, words), dtype=torch.int32, device=device)
        self._slots = StaticBuffer(max_lines, torch.int64, device)
        self._no_slots = np.full(max_lines, NO_MASK)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._last_read = DeviceEvent(device)
        self.clear()

    def __call__(self, logits: Tensor, *_: Tensor) -> None:
        """Applies them in place, as a `TableProcessor` would. It can be captured."""
        apply_masks(logits[: self.max_lines], self._slots.tensor, self._masks)

    def clear(self) -> None:
        """From here on in the stream, no line has a mask."""
        self._slots.write(self._no_slots)

    def run_with(self, lines: Ints, masks: Tensor, read: Callable[[], Tensor]) -> Tensor:
        """Calls `read` with these lines' `masks` in place. On a GPU they must be pinned."""
        slots = self._no_slots.copy()
        slots[lines] = np.arange(len(lines))
        self._slots.write(slots)
        if self._copy_stream is None:
            self._masks[: len(masks)] = masks
        else:
            # The copy runs beside the forward pass, so nothing else orders it after the last read.
            self._last_read.wait()
            with torch.cuda.stream(self._copy_stream):
                self._masks[: len(masks)].copy_(masks, non_blocking=True)
            torch.cuda.current_stream().wait_stream(self._copy_stream)
        result = read()
        self._last_read = DeviceEvent(self.device)
        return result


class GrammarRows(NamedTuple):
    """Those of a pass's rows that have a grammar."""

    processor: GrammarProcessor
    users: Ints  # indices among the pass's rows
    states: npt.NDArray[np.object_]  # of all of them
    host_tokens: npt.NDArray[np.object_]  # the same


class GraphPass(NamedTuple):
    """One pass of a sampler that can be captured, with `width` lines for each row."""

    sampler: TokenSampler
    width: int
    buffer: MaskBuffer | None
    grammars: GrammarRows | None

    def run(
        self,
        sample: Callable[[], Tensor],
        output: ModelRunnerOutput,
        drafts: TokensInFlight | None = None,
    ) -> Tensor:
        """Adds the tokens from `sample` to a step without prompts, and returns `add_tokens`' copy.

        With grammars it first waits for the pass before, so queue this one's forward pass first.
        """
        if self.buffer is None or self.grammars is None:
            if self.buffer:
                self.buffer.clear()
            return output.add_tokens(sample())
        processor, users, all_states, host_tokens = self.grammars
        lines = lines_of(users, self.width)
        states: Sequence[GrammarState] = all_states[users].repeat(self.width).tolist()
        contexts = partial(contexts_of, host_tokens, users, drafts)
        masks, errors = processor.masks_for(states, contexts, self.width, self.buffer.device)
        sampled = self.buffer.run_with(lines, masks, sample)
        shape = (len(sampled), self.width, 2)
        if errors:
            report = PassReport(output, np.arange(len(sampled)))
            report.add(lines, errors.get)
            report.close(sampled.view(shape)[..., 0])
        copy = output.add_tokens(sampled)
        in_flight = TokensInFlight(copy.view(shape)[..., 0], sampled.device)
        for index in users.tolist():
            host_tokens[index].expect(in_flight, index)
        return copy
