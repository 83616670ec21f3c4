"""Packs page table rows into flashinfer's flat list of page indices, on the device."""

import triton
import triton.language as tl
from torch import Tensor


def pack_pages(page_table: Tensor, rows: Tensor, starts: Tensor, out: Tensor) -> None:
    """Fill `out[starts[i]:starts[i + 1]]` with the leading pages of `rows[i]`."""
    _pack_pages[(len(rows),)](page_table, rows, starts, out, page_table.stride(0), 256)


@triton.jit(do_not_specialize=["rows_ptr", "table_stride"])
def _pack_pages(
    page_table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    source = page_table_ptr + tl.load(rows_ptr + sequence) * table_stride
    start = tl.load(starts_ptr + sequence)
    count = tl.load(starts_ptr + sequence + 1) - start
    for first in range(0, count, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        inside = indices < count
        tl.store(out_ptr + start + indices, tl.load(source + indices, inside), inside)
