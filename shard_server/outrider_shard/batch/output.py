"""What a step yields, collected while the device may still be running it."""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import DeviceEvent, download
from outrider_proto import generate_pb2 as pb

NO_TOKEN = -1


class IntermediateTensors(NamedTuple):
    """From one pipeline stage to the next."""

    hidden: Tensor | None = None  # of all of a pass's tokens
    drafts: Tensor | None = None


class ModelRunnerOutput:
    """The launch thread fills and seals it; then any thread may wait for it, once."""

    def __init__(self, device: torch.device, draft_tokens: int = 0) -> None:
        self._draft_tokens = draft_tokens
        self.result = pb.StepResult()
        self.intermediate = IntermediateTensors()
        self._device = device
        self._fillers: list[Callable[[], None]] = []
        self._drawn: list[Tensor] = []
        self._end: DeviceEvent | None = None

    def when_done(self, fill: Callable[..., None], *tensors: Tensor) -> None:
        """Have `fill` called with the tensors as lists, once the device has computed them."""
        copies = [download(tensor) for tensor in tensors]
        self._fillers.append(lambda: fill(*(copy.tolist() for copy in copies)))

    def add_tokens(self, drawn: Tensor) -> Tensor:
        """Tokens for each row that samples: one as `GumbelSampler` gives them, or [rows, n, 2].

        A pass adds one more than it has drafts, of which the last may be `NO_TOKEN`. The result is
        a copy on the host, which is valid after a later `DeviceEvent`.
        """
        self._drawn.append(copy := download(drawn))
        return copy

    def refuse(self, place: int, reason: str) -> None:
        """Void a row's tokens from the next on. Those before must have been added one by one."""
        self._refuse_after(len(self._drawn), place, reason)

    def refuse_where(self, is_refused: Tensor, places: list[int], reason: str) -> None:
        """The same for each of `places` whose flag the device sets."""
        token_count = len(self._drawn)

        def fill(flags: list[bool]) -> None:
            for place in compress(places, flags):
                self._refuse_after(token_count, place, reason)

        self.when_done(fill, is_refused)

    def seal(self, samples: npt.NDArray[np.bool_]) -> Self:
        self._samples = samples
        self._end = DeviceEvent(self._device)
        return self

    def wait(self) -> pb.StepResult:
        assert self._end is not None
        self._end.wait()
        while self._fillers:  # emptied, since they refer to this object
            self._fillers.pop(0)()
        counts = np.zeros(len(self._samples), np.int64)
        if self._drawn:
            counts[self._samples] = self._report_tokens()
            self._drawn.clear()
        self.result.token_counts.extend(counts.tolist())
        return self.result

    def _refuse_after(self, token_count: int, place: int, reason: str) -> None:
        notes = self.result.notes[place]
        if not notes.HasField("error") or token_count < notes.tokens_before_error:
            notes.error, notes.tokens_before_error = reason, token_count

    def _report_tokens(self) -> npt.NDArray[np.int64]:
        """Returns how many each row that samples has."""
        drawn = np.concatenate([part.numpy().reshape(len(part), -1, 2) for part in self._drawn], 1)
        given = drawn[..., 0] != NO_TOKEN
        token_ids, logprobs = drawn[given].T
        self.result.token_ids.extend(token_ids.astype(np.int64).tolist())
        self.result.logprobs.extend(logprobs.tolist())
        if self._draft_tokens:
            by_pass = given.reshape(-1, 1 + self._draft_tokens)
            self.result.accepted_drafts.extend(by_pass[:, 1:].sum(1).tolist())
            for place, notes in self.result.notes.items():
                notes.tokens_before_error = given[place, : notes.tokens_before_error].sum()
        counts: npt.NDArray[np.int64] = given.sum(1)
        return counts
