"""The configs of the tiny GLM-4.5 and MiniMax M2 models, by name."""

_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "num_experts_per_tok": 3,
}
_GLM = {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True}
_GLM |= {"n_routed_experts": 9, "moe_intermediate_size": 40, "routed_scaling_factor": 2.5}
_MINIMAX = {"model_type": "minimax_m2", "num_local_experts": 7, "partial_rotary_factor": 0.5}
NATIVE = {
    "tiny-glm4-moe": _SMALL | _GLM | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2},
    "tiny-minimax-m2": _SMALL | _MINIMAX,
}
# A token takes every expert, so that no near tie decides the error.
_LONG = _SMALL | {"hidden_size": 512, "intermediate_size": 256, "max_position_embeddings": 16384}
_LONG |= {"num_key_value_heads": 1, "head_dim": 128, "num_experts_per_tok": 4}
REAL_HEADS = {
    "gpu-glm4-moe": _LONG
    | _GLM
    | {"num_attention_heads": 12, "n_routed_experts": 4, "moe_intermediate_size": 128},
    "gpu-minimax-m2": _LONG | _MINIMAX | {"num_local_experts": 4},
}
# Every packer can quantize these.
_EVEN = _SMALL | {"hidden_size": 256, "intermediate_size": 128}
_EVEN |= {"num_attention_heads": 8, "num_key_value_heads": 4}
PACKABLE = {
    "even-glm4-moe": _EVEN | _GLM | {"moe_intermediate_size": 128, "use_qk_norm": False},
    "even-minimax-m2": _EVEN | _MINIMAX,
}
