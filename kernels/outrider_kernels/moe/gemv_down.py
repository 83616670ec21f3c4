"""The second kernel of `gemv`: the down projection, the weighted sum and the residual."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.moe.chunks import LANES, accumulate, load_chunks, load_inputs
from outrider_kernels.moe.epilogues import output_weight
from outrider_kernels.moe.routing import choose_experts, of_slot


@triton.jit
def down_gemv(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    ADDS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
    UNROLLED: tl.constexpr,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    CODES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An output's rows in all the token's experts are read as one long row."""
    SLOTS: tl.constexpr = ROUTING.slots
    STEP: tl.constexpr = LANES * CODES
    STEPS: tl.constexpr = (SLOTS * WIDTH + STEP - 1) // STEP
    LOOPED: tl.constexpr = (STEPS - 1) // AHEAD * AHEAD if STEPS > UNROLLED else 0
    token, first = tl.program_id(0), tl.program_id(1) * OUTPUTS
    ids, routed_weights = choose_experts(scores_ptr, choice_ptr, token, STRIDE, HELD, ROUTING)
    sources = (words_ptr, scales_ptr, zeros_ptr)
    loaded = ()  # type: tuple[tl.tensor, ...]
    sums = (tl.zeros([LANES], tl.float32),) * OUTPUTS
    outputs_ptr = out_ptr + token * N + first + tl.arange(0, OUTPUTS)
    y = tl.zeros([OUTPUTS], tl.float32)
    weights = ()  # type: tuple[tl.tensor, ...]
    for slot in tl.static_range(SLOTS):
        expert = tl.maximum(ids[slot], 0)
        weights += (output_weight(routed_weights[slot], expert, expert_scales_ptr, ROUTING),)

    x_ptr += token * SLOTS * K

    for step in tl.static_range(-AHEAD, STEPS - LOOPED):
        if step == 0:
            pdl_wait(PDL)
            if ADDS:
                y = tl.load(outputs_ptr).to(tl.float32)
            if LOOPED > 0:
                for done in range(0, LOOPED, AHEAD):
                    following = ()  # type: tuple[tl.tensor, ...]
                    for at in tl.static_range(AHEAD):
                        place = _place(
                            ids, weights, (done + at) * STEP, CODES, WIDTH, ROUTING, True
                        )
                        sums = _add_step(
                            sums, loaded[at], place, x_ptr, table_ptr, FORMAT, CODES, K
                        )
                        later = _place(
                            ids, weights, (done + at + AHEAD) * STEP, CODES, WIDTH, ROUTING, True
                        )
                        following += (load_chunks(
                            sources, later[2] * N + first, later[1], later[4],
                            OUTPUTS, CODES, WIDTH, GROUP, SCALE_ROWS,
                        ),)  # fmt: skip
                    loaded = following
        if step >= 0:
            place = _place(ids, weights, (LOOPED + step) * STEP, CODES, WIDTH, ROUTING, False)
            sums = _add_step(sums, loaded[step], place, x_ptr, table_ptr, FORMAT, CODES, K)
        if step + AHEAD < (STEPS if step < 0 else STEPS - LOOPED):
            ahead = _place(ids, weights, (step + AHEAD) * STEP, CODES, WIDTH, ROUTING, False)
            loaded += (load_chunks(
                sources, ahead[2] * N + first, ahead[1], ahead[4],
                OUTPUTS, CODES, WIDTH, GROUP, SCALE_ROWS,
            ),)  # fmt: skip

    for index in tl.static_range(OUTPUTS):
        y += tl.where(tl.arange(0, OUTPUTS) == index, tl.sum(sums[index]), 0.0)
    if bias_ptr is not None:
        for slot in tl.static_range(SLOTS):
            row = tl.maximum(ids[slot], 0) * N + first
            bias = tl.load(bias_ptr + row + tl.arange(0, OUTPUTS)).to(tl.float32)
            y += tl.where(ids[slot] >= 0, weights[slot], 0.0) * bias
    tl.store(outputs_ptr, y)


@triton.jit
def _place(
    ids: tl.tuple,
    weights: tl.tuple,
    start: tl.tensor,
    CODES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUTING: tl.constexpr,
    IN_LOOP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """In the long row's step from `start`: each lane's slot, column, expert, weight and mask."""
    starts = start + CODES * tl.arange(0, LANES)
    slots = starts // WIDTH
    if IN_LOOP:
        experts, shares = of_slot(ids, slots), of_slot(weights, slots)
    else:
        experts = _of_slots(ids, start, CODES, WIDTH)
        shares = _of_slots(weights, start, CODES, WIDTH)
    inside = slots < len(ids)
    if ROUTING.experts_elsewhere > 0:
        experts, inside = tl.maximum(experts, 0), inside & (experts >= 0)
    return slots, starts % WIDTH, experts, shares, inside


@triton.jit
def _add_step(
    sums: tl.tuple,
    chunks: tl.tuple,
    place: tl.tuple,
    x_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    CODES: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    slots, columns, experts, shares, inside = place
    x = load_inputs(x_ptr + slots * K, columns, inside, CODES, K)
    if table_ptr is not None:
        table_ptr += 16 * experts
    return accumulate(sums, chunks, x, shares, table_ptr, FORMAT, x_ptr.dtype.element_ty)


@triton.jit
def _of_slots(
    values: tl.tuple, START: tl.constexpr, CODES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """For each lane, the one of `values` that belongs to its slot."""
    chosen = tl.broadcast_to(values[START // WIDTH], [LANES])
    for slot in tl.static_range(START // WIDTH + 1, len(values)):
        if slot * WIDTH < START + LANES * CODES:
            is_past = START + CODES * tl.arange(0, LANES) >= slot * WIDTH
            chosen = tl.where(is_past, values[slot], chosen)
    return chosen
