"""`reference.sample` in Triton: one pass over the logits in blocks, then a pick among blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.sampling.reference import BELOW_ONE, SamplingInputs

_BLOCK = 2048
_BELOW_ONE = tl.constexpr(BELOW_ONE)


def sample(logits: Tensor, inputs: SamplingInputs) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, _BLOCK)
    winners = logits.new_empty((rows, blocks), dtype=torch.int32)
    stats = logits.new_empty((rows, blocks, 4), dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    _scan[(blocks, rows)](logits, *inputs, winners, stats, logits.stride(0), vocab_size, _BLOCK)
    _pick[(rows,)](winners, stats, tokens, logprobs, blocks, triton.next_power_of_2(blocks))
    return tokens, logprobs


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def gumbel_from_bits(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    # -log1p(-u), by its series where 1 - u would lose u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _scan(
    logits_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(
        logits_ptr + row * row_stride + token_ids, token_ids < VOCAB_SIZE, float("-inf")
    ).to(tl.float32)

    noisy = scores
    temperature = tl.load(temperatures_ptr + row)
    if temperature > 0:
        key = tl.load(keys_ptr + row)
        first = _mix(key.to(tl.uint32) ^ _mix(tl.load(positions_ptr + row).to(tl.uint32)))
        second = _mix((key >> 32).to(tl.uint32) ^ first)
        scores = scores / temperature
        noisy = scores + gumbel_from_bits(_mix(_mix(token_ids.to(tl.uint32) ^ first) ^ second))

    noisy = tl.where(noisy == noisy, noisy, float("-inf"))  # an argmax among NaN can land anywhere
    best, winner = tl.max(noisy, 0, return_indices=True)
    max_score = tl.maximum(tl.max(scores), -3e38)  # finite even where the whole block is excluded
    at = row * tl.num_programs(0) + block
    tl.store(winners_ptr + at, block * BLOCK + winner)
    tl.store(stats_ptr + 4 * at, best)
    tl.store(stats_ptr + 4 * at + 1, tl.sum(tl.where(tl.arange(0, BLOCK) == winner, scores, 0.0)))
    tl.store(stats_ptr + 4 * at + 2, max_score)
    tl.store(stats_ptr + 4 * at + 3, tl.sum(tl.exp(scores - max_score)))


@triton.jit
def _pick(
    winners_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    inside = tl.arange(0, PADDED_BLOCKS) < BLOCKS
    stats = stats_ptr + 4 * (row * BLOCKS + tl.arange(0, PADDED_BLOCKS))
    maxima = tl.load(stats + 2, inside, float("-inf"))
    max_score = tl.max(maxima)
    total = tl.sum(tl.load(stats + 3, inside, 0.0) * tl.exp(maxima - max_score))
    at = row * BLOCKS + tl.argmax(tl.load(stats, inside, float("-inf")), 0)
    tl.store(tokens_ptr + row, tl.load(winners_ptr + at))
    tl.store(logprobs_ptr + row, tl.load(stats_ptr + 4 * at + 1) - max_score - tl.log(total))
