"""The interface of a logits processor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import ModelRunnerOutput

State = TypeVar("State")

# Finite, so that a token which is all but forbidden is still chosen if it is the only one left.
FINITE_MIN_LOGIT = -1e30


def log_softmax(scores: Tensor) -> Tensor:
    """Of each row. On a GPU, torch's order of summing would depend on where a row starts."""
    width = scores.shape[1]
    if scores.is_cuda and width % 4:
        scores = functional.pad(scores, (0, -width % 4), value=-torch.inf)
    return scores.log_softmax(-1)[:, :width]


@dataclass(frozen=True)
class SampledRows:
    """The rows whose logits a processor is given."""

    rows: Ints
    indices: Ints  # the rows' indices in the step's result
    lengths: Ints  # of their tokens so far, prompt included
    output: ModelRunnerOutput
    device: torch.device
    all_history: Tensor
    all_last_tokens: Callable[[], Ints]
    # Has the sampled tokens' logprobs taken from this [rows, vocabulary], not from the last logits.
    score_tokens_by: Callable[[Tensor], None]

    def history(self) -> tuple[Tensor, Tensor]:
        """Each row's tokens as [rows, longest], padded with 0, and which of them are real."""
        longest = int(self.lengths.max())
        real = torch.arange(longest, device=self.device) < self.column(self.lengths, np.int64)
        tokens = self.all_history[:, :longest][upload(self.rows, self.device)]
        return tokens.long() * real, real

    def last_tokens(self) -> list[int]:
        """Waits for the step before, but not for this step's forward pass."""
        token_ids: list[int] = self.all_last_tokens()[self.rows].tolist()
        return token_ids

    def column(self, values: Iterable[float], dtype: type = np.float32) -> Tensor:
        """One value a row, as [rows, 1] on the device."""
        return upload(np.fromiter(values, dtype), self.device)[:, None]


class LogitsProcessor(ABC, Generic[State]):
    """One sampling feature. It sees only the rows that use it, so the others pay nothing."""

    reads_history: ClassVar[bool] = False
    reads_last_tokens: ClassVar[bool] = False

    @abstractmethod
    def new_state(self, new: pb.NewRow) -> State | None:
        """What to keep for the row, or None if it does not use this feature."""

    @abstractmethod
    def __call__(self, logits: Tensor, states: Sequence[State], rows: SampledRows) -> Tensor:
        """The new logits, [rows, vocabulary] in float32. The old ones may be overwritten."""
