"""A fixed acceptance length, for benchmarks: with random weights, drafts are hardly ever right."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.transfer import StaticBuffer


class FixedAcceptance:
    """Gives each row `length` tokens a pass on average, as far as the pass has enough drafts.

    A row's fractions add up, so with 2.5 it gets 2 and 3 in turn.
    """

    def __init__(self, length: float, max_rows: int, device: torch.device) -> None:
        self._drafts = length - 1
        self._fractions = torch.zeros(max_rows, dtype=torch.float64, device=device)
        self._is_exempt = StaticBuffer(max_rows, torch.bool, device)

    def exempt(self, is_exempt: npt.NDArray[np.bool_]) -> None:
        """Which of the next pass's rows accept only the drafts that are right."""
        self._is_exempt.write(is_exempt)

    def __call__(self, rows: Tensor, right: Tensor, count: int) -> Tensor:
        """How many of `count` drafts each row accepts, in place of `right`. It can be captured."""
        due = self._fractions[rows] + self._drafts
        self._fractions[rows] = due.frac()
        return torch.where(self._is_exempt.tensor[: len(rows)], right, due.long().clamp_(max=count))
