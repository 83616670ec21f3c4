"""The interfaces of logits processors.

Logits have a line for each position that is sampled: one for a row, and one more for each draft.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import Ints
from outrider_shard.sampling.host_tokens import Context
from outrider_shard.sampling.report import Finding, PassReport

State = TypeVar("State")

# Finite, so that a token which is all but forbidden is still chosen if it is the only one left.
FINITE_MIN_LOGIT = -1e30


def log_softmax(scores: Tensor) -> Tensor:
    """Of each row. On a GPU, torch's order of summing would depend on where a row starts."""
    width = scores.shape[1]
    if scores.is_cuda and width % 4:
        scores = functional.pad(scores, (0, -width % 4), value=-torch.inf)
    return scores.log_softmax(-1)[:, :width]


def force_tokens(logits: Tensor, token_ids: Tensor, is_forced: Tensor) -> None:
    """In place, leaves one token in each line that `is_forced`. Both are [lines, 1]."""
    own = logits.gather(1, token_ids).masked_fill_(is_forced, 0)
    logits.add_(torch.where(is_forced, -torch.inf, 0.0)).scatter_(1, token_ids, own)


@dataclass(frozen=True)
class SampledLines:
    """The lines of logits that a processor is given. A row's are consecutive."""

    lines: Ints  # among all those of the pass
    width: int  # lines for each row
    rows: Tensor
    lengths: Tensor  # of the tokens before each, prompt and drafts included
    history: Tensor  # by row, if the processor `reads_history`
    # If it `reads_host_tokens`. It waits for the drafts, but not for this pass of the model.
    contexts: Callable[[], list[Context]]
    # Has the sampled tokens' logprobs taken from this [lines, vocabulary], not the last logits.
    score_tokens_by: Callable[[Tensor], None]
    pass_report: PassReport

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def report(self, find: Callable[..., Finding], *tensors: Tensor) -> None:
        """As `PassReport.add`."""
        self.pass_report.add(self.lines, find, *tensors)

    def column(self, values: Iterable[float]) -> Tensor:
        """One value a line, as [lines, 1] on the device."""
        return upload(np.fromiter(values, np.float32), self.device)[:, None]


class LogitsProcessor(ABC, Generic[State]):
    """One sampling feature. It sees only the rows that use it, so the others pay nothing.

    Drafts may be rejected, so they must leave no trace in a state.
    """

    reads_history: ClassVar[bool] = False
    reads_host_tokens: ClassVar[bool] = False

    @abstractmethod
    def new_state(self, new: pb.NewRow) -> State | None:
        """What to keep for the row, or None if it does not use this feature."""

    @abstractmethod
    def __call__(self, logits: Tensor, states: Sequence[State], lines: SampledLines) -> Tensor:
        """The new logits, [lines, vocabulary] in float32. The old ones may be overwritten.

        `states` has each line's row's.
        """


class TableProcessor(ABC):
    """A sampling feature that a graph can hold, since its settings are in a table on the device.

    It is given all the lines, and its kernels skip those of rows whose settings are zeros.
    """

    reads_history: ClassVar[bool] = False
    reads_host_tokens: ClassVar[bool] = False

    def __init__(self, max_rows: int, columns: int, device: torch.device) -> None:
        self._table = torch.zeros(max_rows, columns, dtype=torch.float32, device=device)
        self._is_set = np.zeros(max_rows, bool)

    @abstractmethod
    def new_state(self, new: pb.NewRow) -> Sequence[float] | None:
        """The row's settings, or None if it does not use this feature."""

    @abstractmethod
    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        """Changes the logits in place. The others are as in `SampledLines`."""

    def write(self, rows: Ints, states: Sequence[Sequence[float] | None]) -> None:
        """Takes what `new_state` gave for these rows."""
        is_set = np.array([state is not None for state in states])
        if is_set.any() or self._is_set[rows].any():
            unused, device = [0] * self._table.shape[1], self._table.device
            settings = np.array([state or unused for state in states], np.float32)
            self._table[upload(rows, device)] = upload(settings, device)
            self._is_set[rows] = is_set


Processor = LogitsProcessor[Any] | TableProcessor
