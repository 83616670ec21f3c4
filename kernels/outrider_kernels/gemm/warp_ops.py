"""Single GPU instructions, for kernels that place every value in its thread themselves.

`tl.dot` stages its operands in shared memory; `mma` takes them as they were loaded. Each tensor has
one element for each thread of the program, and a word is a pair of bfloat16 in an int32. Triton's
interpreter cannot run PTX, so each function also says in plain Triton what its instruction does.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
_MMA = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_MUL = tl.constexpr("mul.rn.bf16x2 $0, $1, $2;")
_MUL_BY_FMA = tl.constexpr("{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}")


@triton.jit
def mma(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tuple[tl.tensor, ...]:
    """c + a @ b in each warp, for a of 16 x 16 and b of 16 x 8. Lane 4 * g + t holds:

    a: four words, of rows g, g + 8, g and g + 8. b: two words of column g.
    The first two of a meet the first of b from the lanes of the same t, and the others the second.
    c: four floats: columns 2 * t and 2 * t + 1 of row g, and then those of row g + 8.
    """
    if _HAS_PTX:
        floats: tl.constexpr = (tl.float32, tl.float32, tl.float32, tl.float32)
        operands = [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]]
        constraints: tl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
        d = tl.inline_asm_elementwise(_MMA, constraints, operands, floats, False, 1)
        sums = (d[0], d[1], d[2], d[3])  # type: tuple[tl.tensor, ...]
    else:
        WARPS: tl.constexpr = b[0].shape[0] // 32
        columns, sums = tl.reshape(_to_floats(tl.join(b[0], b[1])), [WARPS, 1, 8, 16]), ()
        for half in tl.static_range(2):
            rows = tl.reshape(_to_floats(tl.join(a[half], a[half + 2])), [WARPS, 8, 1, 16])
            even, odd = tl.split(tl.reshape(tl.sum(rows * columns, 3), [32 * WARPS, 2]))
            sums += (c[2 * half] + even, c[2 * half + 1] + odd)
    return sums


@triton.jit
def mul_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The products of two words' halves, rounded to nearest even. Subnormals count."""
    if _HAS_PTX:
        ptx: tl.constexpr = _MUL if cuda_capability_geq(9, 0) else _MUL_BY_FMA
        words = tl.inline_asm_elementwise(ptx, "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        bits = (_to_floats(a) * _to_floats(b)).to(tl.int32, bitcast=True)
        low, high = tl.split(bits + 0x7FFF + (bits >> 16 & 1) >> 16)
        words = low & 0xFFFF | high << 16
    return words


@triton.jit
def load_words(at: tl.tensor, IS_WEIGHT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The four words at each thread's address. Weights are read once, so they bypass L1."""
    if _HAS_PTX:
        hint: tl.constexpr = ".nc.L1::no_allocate" if IS_WEIGHT else ""
        ptx: tl.constexpr = "ld.global" + hint + ".v4.b32 {$0, $1, $2, $3}, [$4];"
        types: tl.constexpr = (tl.int32, tl.int32, tl.int32, tl.int32)
        words = tl.inline_asm_elementwise(ptx, "=r,=r,=r,=r,l", [at], types, False, 1)
    else:
        at = at.to(tl.pointer_type(tl.int32))
        words = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    return words[0], words[1], words[2], words[3]


@triton.jit
def _to_floats(words: tl.tensor) -> tl.tensor:
    return tl.join(words << 16, words & -0x10000).to(tl.float32, bitcast=True)
