"""In plain PyTorch: the definition, and what runs where we have no kernels."""

import torch
from torch import Tensor
from torch.nn import functional

LONGEST_MATCH = 16  # longer ones count as this long


def continuation(history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    """[rows, count]: what followed the latest of the longest earlier matches of each row's ending.

    A continuation that reaches the row's end goes on with itself. With no match at all, that
    repeats the last token.

    history: [all rows, tokens] in int32. lasts: [all rows], the position of each one's last token.
    """
    drafts = []
    for row, last in zip(rows.tolist(), lasts[rows].tolist(), strict=True):
        tokens = history[row, : last + 1]
        endings = functional.pad(tokens, (LONGEST_MATCH, 0), value=-1).unfold(0, LONGEST_MATCH, 1)
        agrees = (endings[:-1] == endings[-1]) & (endings[-1] >= 0)
        period = 1 + agrees.flip(1).cumprod(1).sum(1).flip(0).argmax()
        drafts.append(tokens[last + 1 - period + torch.arange(count, device=rows.device) % period])
    return torch.stack(drafts).long()
