"""`Ops` in plain PyTorch: this module gathers the reference of each kernel family."""

from outrider_kernels.gemm.reference import (
    capped_logits,
    embed,
    linear,
    linear_add,
    linear_geglu,
    logits,
    pack,
)
from outrider_kernels.moe.reference import fused_moe, pack_experts, sigmoid_gate
from outrider_kernels.norm_rope.reference import (
    act_and_mul,
    cache_shape,
    gelu,
    rms_norm,
    rms_norm_add,
    rope_and_cache,
)

__all__ = [
    "act_and_mul", "cache_shape", "capped_logits", "embed", "fused_moe", "gelu", "linear",
    "linear_add", "linear_geglu", "logits", "pack", "pack_experts", "rms_norm", "rms_norm_add",
    "rope_and_cache", "sigmoid_gate",
]  # fmt: skip
