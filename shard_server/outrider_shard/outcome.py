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
        self._end: Mark | None = None

    def when_done(self, fill: Callable[..., None], *tensors: Tensor) -> None:
        """Have `fill` called with the tensors as lists, once the device has computed them."""
        copies = [download(tensor) for tensor in tensors]
        self._fillers.append(lambda: fill(*(copy.tolist() for copy in copies)))

    def add_tokens(self, token_ids: Tensor, logprobs: Tensor) -> None:
        self.when_done(self.result.token_ids.extend, token_ids)
        self.when_done(self.result.logprobs.extend, logprobs)

    def seal(self, samples: npt.NDArray[np.bool_]) -> Self:
        self.result.token_counts.extend(samples.astype(int).tolist())
        self._end = Mark(self._device)
        return self

    def wait(self) -> pb.StepResult:
        assert self._end is not None
        self._end.wait()
        while self._fillers:  # emptied, since they refer to this object
            self._fillers.pop(0)()
        return self.result
