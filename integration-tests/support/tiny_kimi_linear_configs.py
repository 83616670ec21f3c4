"""The configs of the tiny Kimi Linear models, by name, with the published settings' names."""

_SMALL = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 131,
    "model_max_length": 2048,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "num_experts": 12,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 40,
}
_LAYERS = {"kda_layers": [1, 3], "full_attn_layers": [2]}
NATIVE = {
    "tiny-kimi-linear": _SMALL | {"linear_attn_config": _LAYERS | {"num_heads": 3, "head_dim": 24}}
}
# A token takes every expert, so that no near tie decides the error.
REAL_HEADS = {
    "gpu-kimi-linear": _SMALL
    | {"hidden_size": 512, "intermediate_size": 1024, "model_max_length": 16384}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_experts": 4, "num_experts_per_token": 4, "moe_intermediate_size": 128}
    | {"linear_attn_config": _LAYERS | {"num_heads": 4, "head_dim": 128}},
}
