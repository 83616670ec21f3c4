"""Attention's bias by relative position, as T5 and MPNet have."""

import torch
from torch import Tensor


def relative_bias(bias: Tensor, offsets: Tensor) -> Tensor:
    """Each head's bias at `offsets`, which are keys' positions less their queries'.

    bias: [heads, 2 * reach + 1] in float32, for the offsets from -reach to reach. Those further
        out have the bias of the nearer end.
    """
    reach = bias.shape[1] // 2
    return bias[:, offsets.clamp(-reach, reach) + reach]


def describe_bias(bias: Tensor | None, heads: int) -> tuple[Tensor | None, int]:
    """The table and its reach, as the kernels take them."""
    if bias is None:
        return None, 0
    if (bias.dtype, len(bias), bias.shape[1] % 2) != (torch.float32, heads, 1):
        raise ValueError("a relative bias must be float32, [heads, 2 * reach + 1]")
    return bias.contiguous(), bias.shape[1] // 2
