"""The inner loop of the FP4 GEMVs, dense and MoE: 16 rows of a weight times up to 8 tokens.

Chunks go from global memory through registers into the tensor cores, at about two instructions a
weight. Each quad of lanes has two rows, and a warp takes 128 inputs at a step. With fewer than 8
tokens, each has several of the 8 columns, and each column a part of the inputs: so no lane loads
or normalizes an input that another lane has.
"""

from typing import Any

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.gemm.warp_ops import load_words, mma, mul_pairs

STEP_INPUTS = 128
MAX_WARPS = 16
_MAX_STEPS = 24  # for a warp. The loop is unrolled, so more compile slowly
_CODE_BITS = tl.constexpr(0x81C081C0 - (1 << 32))
_ONES = tl.constexpr(0x3F803F80)


def fp4_args(weight: PackedFp4) -> dict[str, Any]:
    """The arguments that describe `weight`, which may be a stack of experts, to a kernel."""
    return {
        "codes_ptr": weight.codes,
        "scales_ptr": weight.scales,
        "row_scales_ptr": weight.row_scales,
        "K": weight.inputs,
        "BLOCK": weight.block,
    }


def split_for(inputs: int, warps: int, most: int = MAX_WARPS) -> int:
    """The warps that share a row: `warps`, unless it is too short for them, or too long."""
    steps = triton.cdiv(inputs, STEP_INPUTS)
    needed = triton.next_power_of_2(triton.cdiv(steps, _MAX_STEPS))
    return int(min(max(warps, needed), triton.next_power_of_2(steps), most))


@triton.jit
def thread_ids(WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each thread's warp, and its quad within that."""
    threads = tl.arange(0, 32 * WARPS)
    return threads // 32, threads // 4 % 8


@triton.jit
def token_of(quads: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Whose inputs a quad loads."""
    return quads // (8 // TOKENS)


@triton.jit
def dot_rows(
    sources: tl.tuple,
    rows: tl.tuple,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLIT: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For `sum_threads`: each quad's two `rows` times the tokens, and the tokens' squares.

    `sources` are the codes and the block scales, and `x_ptr` is each thread's `token_of`. `SPLIT`
    consecutive warps share the inputs. It loads `AHEAD` steps of weights, and then calls
    `pdl_wait`. The row scales and the norm's scale are left to the caller.
    """
    PARTS: tl.constexpr = 8 // TOKENS
    STEPS: tl.constexpr = (K + 128 * SPLIT - 1) // (128 * SPLIT)
    threads = tl.arange(0, rows[0].shape[0])
    chunks = threads // 32 % SPLIT * 4 + threads % 4  # at the first step
    columns = 32 * chunks + threads // 4 % PARTS * (32 // PARTS)
    zeros = (tl.zeros(threads.shape, tl.float32),) * 4
    sums, squares = (zeros,) * PARTS, zeros
    weights, inputs = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    INPUTS_AHEAD: tl.constexpr = min(AHEAD, PARTS)
    for step in tl.static_range(min(AHEAD, STEPS)):
        weights += (_load_weights(sources, rows, chunks, step, SPLIT, K, BLOCK),)
    pdl_wait(PDL)
    for step in tl.static_range(-INPUTS_AHEAD, STEPS):
        if step >= 0:
            x = inputs[step][0]
            if norm_ptr is not None:
                x, squares = _weigh(x, inputs[step][1], squares)
            sums = _multiply(sums, weights[step], x, BLOCK)
            if step + AHEAD < STEPS:
                weights += (_load_weights(sources, rows, chunks, step + AHEAD, SPLIT, K, BLOCK),)
        if step + INPUTS_AHEAD < STEPS:
            inputs += (
                _load_inputs(x_ptr, norm_ptr, columns, step + INPUTS_AHEAD, SPLIT, K, PARTS),
            )

    # Of each part's sums, only that part's columns mean anything.
    own = sums[0]
    for part in tl.static_range(1, PARTS):
        chosen = ()  # type: tuple[tl.tensor, ...]
        for index in tl.static_range(4):
            is_part = (threads % 4 * 2 + index % 2) % PARTS == part
            chosen += (tl.where(is_part, sums[part][index], own[index]),)
        own = chosen
    return tl.join(own[0], own[1]), tl.join(own[2], own[3]), tl.join(squares[0], squares[1])


@triton.jit
def sum_threads(
    sums: tl.tuple, row_scales: tl.tuple, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The results of `dot_rows`, each as [8 quads, TOKENS]. Together they cross the warps once."""
    top, bottom = sums[0] * row_scales[0][:, None], sums[1] * row_scales[1][:, None]
    joined = tl.join(tl.join(top, bottom), tl.join(sums[2], sums[2]))
    by_warp = tl.reshape(joined, [top.shape[0] // 32, 8, TOKENS, 8 // TOKENS, 2, 2])
    products, squares = tl.split(tl.sum(tl.sum(by_warp, 3), 0))
    top, bottom = tl.split(products)
    return top, bottom, tl.split(squares)[0]


@triton.jit
def _load_weights(
    sources: tl.tuple,
    rows: tl.tuple,
    chunks: tl.tensor,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """For both rows, a chunk and its scales. Past the end, the last chunk again."""
    CHUNKS: tl.constexpr = (K + 63) // 64 * 2
    SCALES: tl.constexpr = tl.uint8 if BLOCK == 32 else tl.uint16  # of a chunk
    START: tl.constexpr = STEP * SPLIT * 4
    if START + SPLIT * 4 > CHUNKS:
        chunks = tl.minimum(chunks, CHUNKS - 1 - START)
    loaded = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for half in tl.static_range(2):
        tile, row = (rows[half] // 8).to(tl.int64) * (8 * CHUNKS), rows[half] % 8
        words = load_words(sources[0] + 4 * (tile + (8 * chunks + row)) + 32 * START, True)
        scales_ptr = sources[1].to(tl.pointer_type(SCALES)) + tile
        scales = tl.load(scales_ptr + (chunks // 2 * 16 + 2 * row + chunks % 2) + 8 * START)
        loaded += ((words, scales.to(tl.int32)),)
    return loaded


@triton.jit
def _load_inputs(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    SPLIT: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """The words of each lane's part of its chunk's inputs, zero past the end, and of the norm."""
    START: tl.constexpr = STEP * SPLIT * 128
    IS_LAST: tl.constexpr = START + SPLIT * 128 > K
    x, gains = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for start in tl.static_range(START, START + 32 // PARTS, 8):
        offs = tl.minimum(columns, K - 8 - start) if IS_LAST else columns
        words = load_words(x_ptr + offs + start, False)
        for index in tl.static_range(4):
            x += (tl.where(columns + start < K, words[index], 0) if IS_LAST else words[index],)
        if norm_ptr is not None:
            gains += load_words(norm_ptr + offs + start, False)
    return x, gains if norm_ptr is not None else x


@triton.jit
def _weigh(
    x: tl.tuple, gains: tl.tuple, squares: tl.tuple
) -> tuple[tuple[tl.tensor, ...], tuple[tl.tensor, ...]]:
    """RMSNorm, but for its scale, which can wait until the sums are done."""
    ones = (tl.full(x[0].shape, _ONES, tl.int32),) * 4
    weighed = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(0, len(x), 2):
        squares = mma(ones, (mul_pairs(x[at], x[at]), mul_pairs(x[at + 1], x[at + 1])), squares)
        weighed += (mul_pairs(x[at], gains[at]), mul_pairs(x[at + 1], gains[at + 1]))
    return weighed, squares


@triton.jit
def _multiply(
    sums: tl.tuple, weights: tl.tuple, x: tl.tuple, BLOCK: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], ...]:
    """Add a step to each part's sums. A chunk has 16 pairs, and a part as many as `x` has words."""
    top, bottom = _decode(weights[0], BLOCK), _decode(weights[1], BLOCK)
    added = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for part in tl.static_range(len(sums)):
        total = sums[part]
        for at in tl.static_range(part * len(x), (part + 1) * len(x), 2):
            pairs = (top[at], bottom[at], top[at + 1], bottom[at + 1])
            total = mma(pairs, (x[at % len(x)], x[at % len(x) + 1]), total)
        added += (total,)
    return added


@triton.jit
def _decode(chunk: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its 16 pairs of weights in the inputs' order, but for the row's scale."""
    words, scales = chunk
    if BLOCK == 32:
        first = scales * 0x00800080
        second = first
    else:
        first = (scales & 255) * 0x00100010 + 0x70007000
        second = (scales >> 8) * 0x00100010 + 0x70007000
    pairs = ()  # type: tuple[tl.tensor, ...]
    for pair in tl.static_range(4):
        for word in tl.static_range(4):
            pairs += (mul_pairs(_codes(words[word], pair), first if pair < 2 else second),)
    return pairs


@triton.jit
def _codes(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    if PAIR == 0:
        bits = word << 6 & _CODE_BITS
    elif PAIR == 1:
        bits = word << 2 & _CODE_BITS
    elif PAIR == 2:
        bits = (word.to(tl.uint32) >> 4 | word.to(tl.uint32) << 28).to(tl.int32) & _CODE_BITS
    else:
        bits = word & (_CODE_BITS ^ 0x00400040) | word >> 8 & 0x00400040
    return bits
