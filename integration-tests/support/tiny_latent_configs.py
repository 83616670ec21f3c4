"""The configs of the tiny models with latent attention, by name."""

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
# With three heads, two shards get unequal parts.
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 131,
    "max_position_embeddings": 2048,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 56,
    "kv_lora_rank": 72,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.7,
}
_DEEPSEEK = {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "rope_parameters": YARN}
_V3 = _SMALL | _DEEPSEEK | {"model_type": "deepseek_v3"}
NATIVE = {
    "tiny-deepseek-v2": _SMALL
    | _DEEPSEEK
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "tiny-deepseek-v3": _V3,
    "tiny-glm4-moe-lite": _SMALL
    | {"model_type": "glm4_moe_lite", "attention_bias": True, "rope_interleave": False},
}
# A token takes every expert, so that no near tie decides the error.
_LONG = {
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "max_position_embeddings": 16384,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}
REAL_HEADS = {
    "gpu-glm4-moe-lite": _LONG | {"model_type": "glm4_moe_lite"},
    # As V2-Lite.
    "gpu-deepseek-v2": _LONG
    | {"model_type": "deepseek_v2", "num_attention_heads": 16, "q_lora_rank": None}
    | {"first_k_dense_replace": 1}
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 512, "mscale": 0.7}},
}
# Every packer can quantize it. As published, kv_a_proj_with_mqa ends within a block of FP8.
_EVEN = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
_EVEN |= {"num_attention_heads": 4, "num_key_value_heads": 4, "n_routed_experts": 8}
_EVEN |= {"q_lora_rank": 128, "kv_lora_rank": 128}
_EVEN |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
OTHERS = {
    "even-deepseek-v3": _V3 | _EVEN,
    "seeing-kimi-k2.5": {
        "model_type": "kimi_k25",
        "text_config": _V3 | {"n_group": 1, "topk_group": 1},
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
        | {"num_attention_heads": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
}
