"""A fixed acceptance length, for benchmarks: with random weights, drafts are hardly ever right."""

import numpy as np
import numpy.typing as npt
import torch

from outrider_kernels.indexing import FixedLength
from outrider_kernels.transfer import StaticBuffer


class FixedAcceptance:
    """Gives each row `length` tokens a pass on average, as far as the pass has enough drafts.

    A row's fractions add up, so with 2.5 it gets 2 and 3 in turn.
    """

    def __init__(self, length: float, max_rows: int, device: torch.device) -> None:
        self._is_exempt = StaticBuffer(max_rows, torch.bool, device)
        drafts = torch.tensor([length - 1], dtype=torch.float64, device=device)
        self.state = FixedLength(drafts, drafts.new_zeros(max_rows), self._is_exempt.tensor)

    def exempt(self, is_exempt: npt.NDArray[np.bool_]) -> None:
        """Which of the next pass's rows accept only the drafts that are right."""
        self._is_exempt.write(is_exempt)
