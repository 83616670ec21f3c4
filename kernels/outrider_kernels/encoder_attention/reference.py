"""Bidirectional attention over packed sequences in PyTorch: the reference, and the fallback."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from outrider_kernels.attention.relative_bias import relative_bias


def encoder_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Each token attends to the tokens of its own sequence. Returns [tokens, heads * head_dim].

    queries: [tokens, heads, head_dim]. Its tokens may be strided, as may those of the next two.
    keys, values: [tokens, kv_heads, head_dim].
    starts: [sequences + 1] in int64, from 0 on. A sequence may be empty. Tokens from the last
        entry on are padding: they may hold NaN, and their result is zero.
    window: a query sees only the keys that are at most this far from it, on either side.
    bias: as in `relative_bias`. It is added to the scaled scores.
    """
    out = queries.new_zeros(queries.shape)
    for start, end in pairwise(starts.tolist()):
        if start == end:
            continue
        positions = torch.arange(end - start, device=queries.device)
        offsets = positions - positions[:, None]
        mask = None if bias is None else relative_bias(bias, offsets).to(queries.dtype)
        if window is not None:
            visible = offsets.abs() <= window
            mask = visible if mask is None else mask.masked_fill(~visible, -torch.inf)
        q, k, v = (x[None, start:end].transpose(1, 2) for x in (queries, keys, values))
        attended = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out[start:end] = attended[0].transpose(0, 1)
    return out.flatten(1)
