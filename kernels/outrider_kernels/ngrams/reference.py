"""N-gram lookup in plain PyTorch: the reference, and the fallback."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

MAX_NGRAM = 16  # longer ones count as this long
LONG_MATCH = 8  # tokens

NgramLookup = Callable[[Tensor, Tensor, Tensor, int], Tensor]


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


def replace_long_matches(
    history: Tensor,
    lasts: Tensor,
    last_tokens: Tensor,
    rows: Tensor,
    drafts: Tensor,
    out: Tensor,
    lookup: NgramLookup = ngram_lookup,
) -> None:
    """Writes the rows' `last_tokens`, [all rows], to `history`, and their `drafts` to `out`.

    But a row whose last `LONG_MATCH` tokens a lookup would have predicted is copying earlier text,
    and gets the rest of that prediction.
    """
    positions = lasts[rows]
    history[rows, positions] = last_tokens[rows].int()
    earlier = (lasts - LONG_MATCH).clamp_(min=0)
    predicted = lookup(history, earlier, rows, LONG_MATCH + drafts.shape[1])
    recent = earlier[rows][:, None] + torch.arange(1, 1 + LONG_MATCH, device=rows.device)
    actual = history[rows[:, None], recent.clamp_(max=history.shape[1] - 1)]
    copies = (predicted[:, :LONG_MATCH] == actual).all(1) & (positions >= LONG_MATCH)
    out.copy_(torch.where(copies[:, None], predicted[:, LONG_MATCH:], drafts))
