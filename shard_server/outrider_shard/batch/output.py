"""A step's results, collected while the device may still be running it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.indexing import NO_TOKEN as NO_TOKEN
from outrider_kernels.transfer import DeviceEvent, download
from outrider_proto import generate_pb2 as pb


class IntermediateTensors(NamedTuple):
    """What one pipeline stage sends to the next."""

    hidden: Tensor | None = None  # of all of a pass's tokens
    drafts: Tensor | None = None


class ModelRunnerOutput:
    """A launched step's result. The launch thread fills it; then any thread may wait, once."""

    def __init__(self, device: torch.device, draft_tokens: int = 0) -> None:
        self._draft_tokens = draft_tokens
        self.result = pb.StepResult()
        self.intermediate = IntermediateTensors()
        self._device = device
        self._callbacks: list[Callable[[], None]] = []
        self._sampled: list[Tensor] = []
        self._of_prompts: list[Tensor] = []  # beside rows with drafts
        self._end: DeviceEvent | None = None

    def when_done(self, fill: Callable[..., None], *tensors: Tensor) -> None:
        """Have `fill` called with the tensors as lists, once the device has computed them."""
        copies = [download(tensor) for tensor in tensors]
        self._callbacks.append(lambda: fill(*(copy.tolist() for copy in copies)))

    def when_done_with_array(self, fill: Callable[..., None], tensor: Tensor) -> None:
        """As `when_done`, with a numpy array."""
        copy = download(tensor)
        self._callbacks.append(lambda: fill(copy.numpy()))

    def add_tokens(self, sampled: Tensor) -> Tensor:
        """Tokens for each row that samples: one as `TokenSampler` gives them, or [rows, n, 2].

        A pass adds one more than it has drafts, of which the last may be `NO_TOKEN`. The result is
        a copy on the host, which is valid after a later `DeviceEvent`.
        """
        self._sampled.append(copy := download(sampled))
        return copy

    def end_prompts(self) -> None:
        """In a step with drafts: the tokens so far are the prompts', and the rest the others'."""
        self._of_prompts, self._sampled = self._sampled, []

    @property
    def next_position(self) -> int:
        """Where the next `add_tokens` begins, among a row's tokens and `NO_TOKEN`s."""
        return len(self._sampled) * (1 + self._draft_tokens)

    def fail_row(self, index: int, position: int, reason: str) -> None:
        """Fails a row from that position on, unless it has failed no later."""
        extras = self.result.extras[index]
        if not extras.HasField("error") or position < extras.tokens_before_error:
            extras.error, extras.tokens_before_error = reason, position

    def mark_launched(self, samples: npt.NDArray[np.bool_]) -> Self:
        self._samples = samples
        self._end = DeviceEvent(self._device)
        return self

    def wait(self) -> pb.StepResult:
        assert self._end is not None
        self._end.wait()
        while self._callbacks:  # emptied, since they refer to this object
            self._callbacks.pop(0)()
        counts = np.zeros(len(self._samples), np.int64)
        given = [self._report_tokens(one) for one in (self._of_prompts, self._sampled) if one]
        if given:
            counts[self._samples] = np.concatenate([part.sum(1) for part in given])
        if self._draft_tokens and self._sampled:
            self._report_drafts(given[-1])
        self._of_prompts, self._sampled = [], []
        self.result.token_counts.extend(counts.tolist())
        return self.result

    def _report_tokens(self, parts: list[Tensor]) -> npt.NDArray[np.bool_]:
        """Adds the tokens to the result. Returns [rows, tokens]: which are not `NO_TOKEN`."""
        sampled = np.concatenate([part.numpy().reshape(len(part), -1, 2) for part in parts], 1)
        given: npt.NDArray[np.bool_] = sampled[..., 0] != NO_TOKEN
        token_ids, logprobs = sampled[given].T
        self.result.token_ids.extend(token_ids.astype(np.int64).tolist())
        self.result.logprobs.extend(logprobs.tolist())
        return given

    def _report_drafts(self, given: npt.NDArray[np.bool_]) -> None:
        by_pass = given.reshape(-1, 1 + self._draft_tokens)
        self.result.accepted_drafts.extend(by_pass[:, 1:].sum(1).tolist())
        first = len(self._samples) - len(given)
        for index, extras in self.result.extras.items():
            if index >= first:
                before_error = given[index - first, : extras.tokens_before_error]
                extras.tokens_before_error = before_error.sum()
