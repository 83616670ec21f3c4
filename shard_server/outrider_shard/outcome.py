"""What a step yields, collected while the device may still be running it."""

from collections.abc import Callable
from typing import Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import Mark, download
from outrider_proto import generate_pb2 as pb


class Outcome:
    """The launch thread fills and seals it; then any thread may wait for it."""

    def __init__(self, device: torch.device) -> None:
        self.result = pb.StepResult()
        self._device = device
        self._fillers: list[Callable[[], None]] = []
        self._drawn: list[Tensor] = []
        self._end: Mark | None = None

    def when_done(self, fill: Callable[..., None], *tensors: Tensor) -> None:
        """Have `fill` called with the tensors as lists, once the device has computed them."""
        copies = [download(tensor) for tensor in tensors]
        self._fillers.append(lambda: fill(*(copy.tolist() for copy in copies)))

    def add_tokens(self, drawn: Tensor) -> None:
        """One more token for each row that samples, as `Sampler.draw` gives them."""
        self._drawn.append(download(drawn))

    def refuse(self, place: int, reason: str) -> None:
        """Void a row's tokens from this pass on."""
        notes = self.result.notes[place]
        if not notes.HasField("error"):
            notes.error, notes.tokens_before_error = reason, len(self._drawn)

    def seal(self, samples: npt.NDArray[np.bool_]) -> Self:
        self.result.token_counts.extend((samples * len(self._drawn)).tolist())
        self._end = Mark(self._device)
        return self

    def wait(self) -> pb.StepResult:
        assert self._end is not None
        self._end.wait()
        if self._drawn:
            token_ids, logprobs = (
                np.stack([part.numpy() for part in self._drawn], 1).reshape(-1, 2).T
            )
            self.result.token_ids.extend(token_ids.astype(np.int64).tolist())
            self.result.logprobs.extend(logprobs.tolist())
            self._drawn.clear()
        while self._fillers:  # emptied, since they refer to this object
            self._fillers.pop(0)()
        return self.result
