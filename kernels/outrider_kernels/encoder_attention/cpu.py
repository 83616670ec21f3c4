"""Bidirectional attention over packed sequences, in C++."""

import torch
from torch import Tensor

from outrider_kernels.attention.relative_bias import describe_bias
from outrider_kernels.cpu import Library, type_code


def encoder_attention(
    library: Library,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    scale: float,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    if keys.shape != values.shape or keys.shape[::2] != (tokens, head_dim) or heads % keys.shape[1]:
        raise ValueError("the keys and values do not fit the queries")
    if starts.dtype != torch.int64 or not starts.is_contiguous():
        raise ValueError("the sequences' starts must be contiguous, and in int64")
    out = queries.new_empty(tokens, heads * head_dim)
    library.call(
        "encoder_attention",
        type_code(queries[:1], keys[:1], values[:1]),
        *(queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0)),
        *(tokens, heads, keys.shape[1], head_dim, starts, len(starts) - 1),
        *(float(scale), -1 if window is None else window, *describe_bias(bias, heads), out),
    )
    return out
