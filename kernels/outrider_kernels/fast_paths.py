"""The optional fast paths of each device. The launcher lists them, so this imports no torch."""

from collections.abc import Collection
from enum import StrEnum


class FastPath(StrEnum):
    """An optimization that `--disable-fast-paths` can turn off."""

    FEW_ROWS = "few-rows"
    SMALL_BATCHES = "small-batches"
    ROUNDED_INPUTS = "rounded-inputs"
    DEPENDENT_LAUNCH = "dependent-launch"
    TRITON_DECODE = "triton-decode"
    SHARED_PREFIX = "shared-prefix"
    PROMPT_GRAPHS = "prompt-graphs"
    FA3 = "fa3"
    DRAFT_LM_HEAD = "draft-lm-head"
    AVX2 = "avx2"
    AVX512 = "avx512"
    AVX512_BF16 = "avx512-bf16"
    AMX = "amx"


FastPaths = frozenset[FastPath]
# Oldest first.
INSTRUCTION_SETS = (FastPath.AVX2, FastPath.AVX512, FastPath.AVX512_BF16, FastPath.AMX)
CPU_FAST_PATHS = frozenset(INSTRUCTION_SETS)
GPU_FAST_PATHS = frozenset(FastPath) - CPU_FAST_PATHS
ATTENTION_FAST_PATHS = frozenset(
    {FastPath.TRITON_DECODE, FastPath.SHARED_PREFIX, FastPath.PROMPT_GRAPHS, FastPath.FA3}
)


def choose_fast_paths(
    capability: tuple[int, int], shards: int, disabled: Collection[FastPath] = ()
) -> FastPaths:
    """The fast paths to use on a CUDA device of this compute capability."""
    major = capability[0]
    # On older cards Triton does not use the tensor cores.
    triton_decode = major >= 8 and FastPath.TRITON_DECODE not in disabled
    usable = {
        FastPath.FEW_ROWS: major >= 8,
        FastPath.SMALL_BATCHES: major == 9,  # its tiles need that much shared memory, and wgmma
        FastPath.ROUNDED_INPUTS: major == 9,  # the same, and TMA
        # With tensor parallelism, an all-reduce breaks the chain of kernels twice a layer.
        FastPath.DEPENDENT_LAUNCH: major >= 9 and shards == 1,
        FastPath.TRITON_DECODE: triton_decode,
        FastPath.SHARED_PREFIX: triton_decode,
        FastPath.PROMPT_GRAPHS: triton_decode,
        FastPath.FA3: major == 9,  # Hopper only
        FastPath.DRAFT_LM_HEAD: major >= 8,
    }
    return frozenset(path for path in GPU_FAST_PATHS if usable[path] and path not in disabled)
