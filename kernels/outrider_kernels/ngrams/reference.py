"""N-gram lookup in plain PyTorch: the reference, and the fallback."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_NGRAM = 16  # longer ones count as this long


def ngram_lookup(history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    """[rows, count]: the tokens after the longest earlier match of each row's suffix.

    The latest match wins a tie. A draft that reaches the row's end wraps around, so with no match
    at all it repeats the last token.

    history: [all rows, tokens] in int32. lasts: [all rows], the position of each one's last token.
    """
    drafts = []
    for row, last in zip(rows.tolist(), lasts[rows].tolist(), strict=True):
        tokens = history[row, : last + 1]
        ngrams = functional.pad(tokens, (MAX_NGRAM, 0), value=-1).unfold(0, MAX_NGRAM, 1)
        matches = (ngrams[:-1] == ngrams[-1]) & (ngrams[-1] >= 0)
        period = 1 + matches.flip(1).cumprod(1).sum(1).flip(0).argmax()
        drafts.append(tokens[last + 1 - period + torch.arange(count, device=rows.device) % period])
    return torch.stack(drafts).long()
