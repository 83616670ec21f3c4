"""Draft tokens on later pipeline stages."""

import torch
from torch import Tensor

from outrider_shard.models.model import LoadedModel
from outrider_shard.speculation.drafter import Drafter


class RelayedDrafter(Drafter):
    """Gives the drafts that the first stage proposed and sent on."""

    def __init__(self, model: LoadedModel, max_rows: int) -> None:
        shape = (max_rows, model.draft_tokens)
        self._drafts = torch.zeros(shape, dtype=torch.int64, device=model.device)

    def receive(self, drafts: Tensor) -> None:
        self._drafts[: len(drafts), : drafts.shape[1]] = drafts

    def drafts(self, rows: Tensor, count: int) -> Tensor:
        return self._drafts[: len(rows), :count].clone()
