"""`reference.penalize` in Triton. It touches only the logits of the tokens in a row's text.

Nothing is kept between calls, so a rejected draft leaves nothing to undo. Tokens are counted with
atomics. Then whichever occurrence of a token takes its count away applies the penalty.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SPLITS = 16
_BLOCK = tl.constexpr(512)
_CLEAR, _COUNT_TEXT, _APPLY_TEXT, _COUNT_OUTPUT, _APPLY_OUTPUT = map(tl.constexpr, range(5))


def penalize(
    logits: Tensor, rows: Tensor, lengths: Tensor, history: Tensor, settings: Tensor
) -> None:
    count, vocab_size = logits.shape
    rows, lengths = rows.contiguous(), lengths.contiguous()
    counts = torch.empty_like(logits, dtype=torch.int32)
    for stage in range(_APPLY_OUTPUT.value + 1):
        _penalize[(_SPLITS, count)](
            logits, counts, rows, lengths, history, history.stride(0), settings, stage, vocab_size
        )


@triton.jit(do_not_specialize=["rows_ptr", "lengths_ptr", "history_stride", "stage"])
def _penalize(
    logits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    history_ptr: tl.tensor,
    history_stride: tl.tensor,
    settings_ptr: tl.tensor,
    stage: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(1).to(tl.int64)
    row = tl.load(rows_ptr + index)
    settings, length = settings_ptr + 6 * row, tl.load(lengths_ptr + index).to(tl.int32)
    repetition, share = tl.load(settings), tl.load(settings + 1)
    frequency, presence = tl.load(settings + 2), tl.load(settings + 3)
    uses_text = (repetition > 0) & ((repetition != 1) | (share != 0))
    text_start = tl.where(uses_text, tl.load(settings + 4).to(tl.int32), length)
    uses_output = (frequency != 0) | (presence != 0)
    output_start = tl.where(uses_output, tl.load(settings + 5).to(tl.int32), length)
    first = tl.where(stage < _COUNT_OUTPUT, text_start, output_start)
    first = tl.where(stage == _CLEAR, tl.minimum(text_start, output_start), first)

    for start in range(first + tl.program_id(0) * _BLOCK, length, tl.num_programs(0) * _BLOCK):
        positions = start + tl.arange(0, _BLOCK)
        tokens = tl.load(history_ptr + row * history_stride + positions, positions < length, -1)
        real, at = (tokens >= 0) & (tokens < VOCAB_SIZE), index * VOCAB_SIZE + tokens
        zeros = tl.zeros([_BLOCK], tl.int32)
        if stage == _CLEAR:
            tl.store(counts_ptr + at, zeros, real)
        elif (stage == _COUNT_TEXT) | (stage == _COUNT_OUTPUT):
            tl.atomic_add(counts_ptr + at, zeros + 1, real, sem="relaxed")
        else:
            counts = tl.atomic_xchg(counts_ptr + at, zeros, real, sem="relaxed").to(tl.float32)
            has_count = real & (counts > 0)
            scores = tl.load(logits_ptr + at, has_count, 0.0)
            if stage == _APPLY_TEXT:
                scores = tl.where(scores < 0, scores * repetition, scores / repetition)
                scores -= counts * (share / length)
            else:
                scores = scores - counts * frequency - presence
            tl.store(logits_ptr + at, scores, has_count)
