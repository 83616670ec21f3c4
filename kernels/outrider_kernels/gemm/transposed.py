"""Parts of the GEMMs that compute weights @ inputs.T, whose tiles are [weight rows, tokens].

A tile may then have as few as 16 tokens on Hopper, and weights may come from registers.
"""

import triton
import triton.language as tl


@triton.jit
def tile_rows(
    block: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """This program's rows of the weight, clamped to the last.

    Eight gates and their eight values take turns, which gives a thread both of an output.
    """
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        rows = tl.minimum(rows // 16 * 8 + rows % 8, N - 1) + rows // 8 % 2 * N
    else:
        rows = tl.minimum(rows, N - 1)
    return rows


@triton.jit
def split_gated(y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gates and the values of a tile that is in the order of `tile_rows`."""
    runs = tl.permute(tl.reshape(y, [y.shape[0] // 16, 2, 8, y.shape[1]]), 0, 2, 3, 1)
    gates, values = tl.split(tl.reshape(runs, [y.shape[0] // 2, y.shape[1], 2]))
    return gates, values


@triton.jit
def load_tokens(
    tokens: tl.tuple, start: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """[BLOCK_K, tokens], from column `start`. Unless the step is `WHOLE`, it may reach past `K`.

    `tokens` is a TMA descriptor and the first row, or each row's pointer and mask, as columns.
    """
    source, rows = tokens
    if isinstance(source, tl.tensor):
        columns = tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(source + columns + start, rows if WHOLE else rows & (columns < K - start), 0.0)
    else:
        x = source.load([rows, start])
    return tl.trans(x)
