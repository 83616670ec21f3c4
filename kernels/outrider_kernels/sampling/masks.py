"""`reference.apply_masks` in Triton. It reads no logit, and writes only those that it forbids."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def apply_masks(logits: Tensor, slots: Tensor, masks: Tensor) -> None:
    count, vocab_size = logits.shape
    _apply_masks[(triton.cdiv(vocab_size, _BLOCK), count)](
        logits, slots, masks, vocab_size, masks.shape[1], _BLOCK
    )


@triton.jit(do_not_specialize=["logits_ptr"])
def _apply_masks(
    logits_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots_ptr + line)
    if slot >= 0:
        ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(masks_ptr + slot * WORDS + (ids >> 5), ids < VOCAB_SIZE, -1)
        is_clear = (words >> (ids & 31) & 1) == 0
        tl.store(logits_ptr + line * VOCAB_SIZE + ids, float("-inf"), is_clear)
