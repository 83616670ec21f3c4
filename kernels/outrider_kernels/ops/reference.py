"""`Ops` in plain PyTorch: this module gathers the reference of each kernel family."""

from outrider_kernels.encoder_attention.reference import encoder_attention
from outrider_kernels.gemm.reference import (
    capped_logits,
    embed,
    linear,
    linear_activated,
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
    layer_norm,
    rms_norm,
    rms_norm_add,
    rope,
    rope_and_cache,
)

__all__ = [
    "act_and_mul", "cache_shape", "capped_logits", "embed", "encoder_attention", "fused_moe",
    "gelu", "layer_norm", "linear", "linear_activated", "linear_add", "linear_geglu", "logits",
    "pack", "pack_experts", "rms_norm", "rms_norm_add", "rope", "rope_and_cache", "sigmoid_gate",
]  # fmt: skip
