"""Top-k and top-p, reduced to one number a row."""

import torch
from torch import Tensor

_ROWS_PER_SORT = 64  # bounds the sort's memory


def find_cutoffs(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lowest logit that each row keeps after temperature, top-k and top-p, in that order.

    Tokens that tie with it are kept too. `top_k` is at most the vocabulary's size.
    """
    parts = (tensor.split(_ROWS_PER_SORT) for tensor in (logits, temperatures, top_k, top_p))
    return torch.cat([_cutoffs(*part) for part in zip(*parts, strict=True)])


def _cutoffs(logits: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = logits.float().sort(descending=True).values
    kth = ranked.gather(1, top_k[:, None] - 1)
    scores = (ranked / temperatures[:, None]).masked_fill_(ranked < kth, -torch.inf)
    # The token that takes the sum to top_p is the last one kept.
    last = (scores.softmax(-1).cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
    nucleus = ranked.gather(1, last).masked_fill_(top_p[:, None] >= 1, -torch.inf)
    return torch.maximum(kth, nucleus)[:, 0]
