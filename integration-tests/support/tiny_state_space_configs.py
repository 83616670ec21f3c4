"""The configs of the tiny state-space models and hybrids, which `tiny_configs.py` merges."""

_MAMBA, _ATTENTION = "linear_attention", "full_attention"
_SIZES = {"num_hidden_layers": 2, "hidden_size": 96}
_HYBRID = _SIZES | {
    "intermediate_size": 136,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
}
_BAMBA_MIXER = {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 32}
_NEMOTRON = {key: value for key, value in _HYBRID.items() if key != "num_hidden_layers"} | {
    "model_type": "nemotron_h",
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 24,
    "n_groups": 3,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "time_step_min": 1e-9,  # older versions of transformers take it for a limit
    "n_routed_experts": 8,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 1.5,
}
_GRANITE = _HYBRID | {
    "num_local_experts": 4,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
_GRANITE_HYBRID = _GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
}
_JAMBA = {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 0, "num_experts": 4}
_LFM2 = _HYBRID | {"layer_types": ["conv", _ATTENTION, "conv"], "num_hidden_layers": 3}

STATE_SPACE = {
    "tiny-nemotron-h": _NEMOTRON | {"hybrid_override_pattern": "ME*M-E", "n_group": 2},
    # With one group, its gated norm spans the shards.
    "tiny-granite-hybrid": _GRANITE_HYBRID | _BAMBA_MIXER | {"shared_intermediate_size": 75},
    "tiny-granite-moe": _GRANITE | {"model_type": "granitemoe"},
    "tiny-granite-shared": _GRANITE
    | {"model_type": "granitemoeshared", "shared_intermediate_size": 136},
    "tiny-mamba": _SIZES | {"model_type": "mamba", "use_bias": True},
    "tiny-falcon-mamba": _SIZES | {"model_type": "falcon_mamba", "mixer_rms_eps": 0.01},
    "tiny-mamba2": _SIZES
    | {
        "model_type": "mamba2",
        "num_heads": 12,
        "head_dim": 16,
        "n_groups": 2,
        "state_size": 24,
        "conv_kernel": 3,
        "use_conv_bias": False,
        "time_step_limit": [0.2, 1.5],
        "chunk_size": 32,
    },
    "tiny-jamba": _HYBRID | _JAMBA,
    "tiny-bamba": _HYBRID
    | _BAMBA_MIXER
    | {"model_type": "bamba", "attn_layer_indices": [0], "mamba_proj_bias": True},
    "tiny-falcon-h1": _HYBRID
    | _BAMBA_MIXER
    | {
        "model_type": "falcon_h1",
        "mamba_d_ssm": 144,
        "mamba_proj_bias": True,
        "attention_bias": True,
        "embedding_multiplier": 5.0,
        "lm_head_multiplier": 1.3,
        "key_multiplier": 0.7,
        "attention_in_multiplier": 1.2,
        "attention_out_multiplier": 0.9,
        "ssm_in_multiplier": 1.25,
        "ssm_multipliers": [0.9, 0.8, 0.5, 0.6, 1.1],
        "ssm_out_multiplier": 0.4,
        "mlp_multipliers": [0.8, 0.6],
    },
    "tiny-lfm2": _LFM2 | {"model_type": "lfm2", "block_multiple_of": 16, "conv_bias": True},
    "tiny-lfm2-moe": _LFM2
    | {
        "model_type": "lfm2_moe",
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "routed_scaling_factor": 1.5,
    },
}
# Other settings of those families.
STATE_SPACE_VARIANTS = {
    "latent-nemotron": _NEMOTRON | {"hybrid_override_pattern": "M*E", "moe_latent_size": 40},
    "normed-falcon-h1": STATE_SPACE["tiny-falcon-h1"]
    | {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2},
    "dense-granite-hybrid": STATE_SPACE["tiny-granite-hybrid"] | {"num_local_experts": 0},
    # Its widths are multiples of the quantization formats' groups.
    "even-nemotron": _NEMOTRON
    | {
        "hybrid_override_pattern": "ME*-",
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
    },
}

_LONG = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16384,
}
STATE_SPACE_REAL_HEADS = {
    "gpu-nemotron-h": _NEMOTRON
    | _LONG
    | {
        "hybrid_override_pattern": "ME*M-",
        "hidden_size": 384,  # as the published 2,688, an odd multiple of 128
        "num_attention_heads": 16,
        "head_dim": 128,
        "mamba_num_heads": 16,
        "mamba_head_dim": 64,
        "n_groups": 2,
        "ssm_state_size": 128,
        "n_routed_experts": 32,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 192,  # as the published 1,856, an odd multiple of 64
        "moe_shared_expert_intermediate_size": 384,
    },
    "gpu-jamba": _SIZES | _LONG | _JAMBA | {"num_experts": 1, "num_experts_per_tok": 1},
    "gpu-lfm2": _LFM2 | _LONG | {"model_type": "lfm2", "num_attention_heads": 8},
}
