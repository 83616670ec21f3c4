"""The input of a later pipeline stage, in place of the embedding."""

import torch
from torch import Tensor

from outrider_shard.layers.model_input import InputTokens


class StageInput:
    """Holds the previous stage's hidden states, at a fixed address for graphs.

    Padding and dummy runs read whatever was there before.
    """

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.width = width
        self._fixed = torch.linspace(-1, 1, width, device=device).to(dtype)[None]
        self._large: Tensor | None = None

    def reserve(self, tokens: int) -> None:
        """Call it before graphs of so many tokens are captured."""
        if tokens > len(self._fixed):
            self._fixed = self._fixed[:1].repeat(tokens, 1)

    def put(self, hidden: Tensor) -> None:
        """Sets the next pass's hidden states."""
        if len(hidden) <= len(self._fixed):
            self._fixed[: len(hidden)] = hidden
        else:
            self._large = hidden

    def __call__(self, tokens: InputTokens) -> Tensor:
        if (count := len(tokens.ids)) <= len(self._fixed):
            return self._fixed[:count].clone()
        large, self._large = self._large, None
        return self._fixed[:1].repeat(count, 1) if large is None else large
