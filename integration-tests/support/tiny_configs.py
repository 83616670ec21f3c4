"""The configs of the tiny models, by name."""

import tiny_deepseek_v4_configs
import tiny_kimi_linear_configs
import tiny_latent_configs
import tiny_moe_configs
import tiny_sparse_latent_configs
from fallback_configs import FALLBACK_CONFIGS
from tiny_encoder_decoders import ENCODER_DECODERS
from tiny_state_space_configs import STATE_SPACE, STATE_SPACE_REAL_HEADS, STATE_SPACE_VARIANTS

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "truncate": False,
}
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 131,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
}
_FOR_GPU = _SMALL | {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024}
_WINDOW = {"sliding_window": 21}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA = _SMALL | _ALTERNATING | {"query_pre_attn_scalar": 40}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "head_dim": 256,
    "query_pre_attn_scalar": 900,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _SMALL | _ALTERNATING | {"head_dim": 16, "global_head_dim": 32}
_GEMMA4 |= {
    "final_logit_softcapping": 6.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
_GEMMA4_MOE = {
    "model_type": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
# As the small sizes: per-layer embeddings, shared KV, and a double-wide MLP beside that.
_GEMMA4_SMALL = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 512,
}
_MUSE = _SMALL | _ALTERNATING | {"model_type": "muse_glimmer_text", "head_dim": 32}
_MUSE |= {"final_logit_softcapping": 6.0, "output_multiplier": 0.8, "post_norm_eps": 1e-2}
_MUSE_TOWER = {
    "model_type": "muse_glimmer",
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "out_hidden_size": 64,
    "projector_hidden_size": 16,
}
_QWEN3_5 = _SMALL | _LINEAR | {"model_type": "qwen3_5_text", "head_dim": 64}
_SHARED_EXPERT = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}
_QWEN3_5_MOE = _QWEN3_5 | _SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"}
# With few indexer heads, many blocks would score 0, and transformers breaks ties arbitrarily.
_QWEN4 = _QWEN3_5 | {
    "model_type": "qwen4_text",
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 14,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 20,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
_QWEN4_MOE = {key: value for key, value in _QWEN4.items() if key != "intermediate_size"} | {
    "model_type": "qwen4_moe_text",
    "output_gate_type": "sigmoid",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 40,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 72,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_SEEING = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
# GPTQ's and AWQ's packers need multiples of 32.
_EVEN = _SMALL | {"hidden_size": 192, "intermediate_size": 320}
# transformers' experts need widths that are multiples of 8.
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4, "intermediate_size": 136}

_NATIVE = {
    "tiny-llama": _SMALL
    | {
        "model_type": "llama",
        "rope_parameters": LLAMA3_ROPE,
        "attention_bias": True,
        "mlp_bias": True,
    },
    # With one KV head, two shards must each keep a copy of it.
    "tiny-qwen2": _SMALL
    | {"model_type": "qwen2", "num_attention_heads": 3, "num_key_value_heads": 1},
    "tiny-qwen3": _SMALL | {"model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    "tiny-granite": _SMALL
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 75,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.7,
        "mamba_n_heads": 4,
    },
    "tiny-gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 192, "n_head": 3},
    "gpu-llama": _FOR_GPU
    | {
        "model_type": "llama",
        "rope_parameters": LLAMA3_ROPE,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
    "gpu-qwen2": _FOR_GPU
    | {
        "model_type": "qwen2",
        "hidden_size": 448,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
    "even-llama": _EVEN | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "even-mixtral": _EXPERTS | _EVEN | {"model_type": "mixtral"},
    # Layers as wide as an 8B model's, which take tiles of their own.
    "gpu-wide": _SMALL
    | {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "gpu-qwen3": _FOR_GPU | {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "tiny-mistral": _SMALL | _WINDOW | {"model_type": "mistral", "head_dim": 80},
    "tiny-ministral": _SMALL
    | _ALTERNATING
    | {
        "model_type": "ministral",
        "head_dim": 16,
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "dynamic", "factor": 16.0, "rope_theta": 1000.0},
    },
    "tiny-phi3": _SMALL
    | {
        "model_type": "phi3",
        "hidden_size": 192,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "sliding_window": 70,
        "original_max_position_embeddings": 56,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + i / 40 for i in range(36)],
            "long_factor": [1.0 + i for i in range(36)],
        },
    },
    "tiny-granite3": _SMALL
    | {
        "model_type": "granite",
        "mlp_bias": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.7,
    },
    "tiny-gemma2": _GEMMA
    | {
        "model_type": "gemma2",
        "head_dim": 32,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 6.0,
    },
    "tiny-gemma3": _GEMMA3,
    "tiny-gemma4": _GEMMA4 | {"model_type": "gemma4_unified_text", "attention_bias": True},
    "tiny-gemma4-moe": _GEMMA4 | _GEMMA4_MOE,
    "tiny-gemma4-small": _GEMMA4 | _GEMMA4_SMALL,
    "tiny-smollm3": _SMALL
    | {
        "model_type": "smollm3",
        "no_rope_layers": [1, 0],
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 64,
        },
    },
    "tiny-mixtral": _SMALL | _EXPERTS | {"model_type": "mixtral"},
    "tiny-qwen3-moe": _SMALL
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
    },
    "tiny-gpt-oss": _SMALL
    | _WINDOW
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 6,  # of which a token takes 4, as published
        "head_dim": 16,
        "intermediate_size": 160,
        "swiglu_limit": 1.5,  # which many activations pass
        "rope_parameters": GPT_OSS_ROPE,
    },
    "tiny-llama4": _SMALL
    | _EXPERTS
    | {
        "model_type": "llama4_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "num_experts_per_tok": 1,
        "moe_layers": [0, 2],
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0, 1],
        "attention_chunk_size": 24,
        "floor_scale": 10,
        "attn_scale": 0.3,
        "rope_parameters": LLAMA3_ROPE,
    },
    "tiny-olmo2": _SMALL | {"model_type": "olmo2", "attention_bias": True},
    "tiny-cohere2": _SMALL | _ALTERNATING | {"model_type": "cohere2", "logit_scale": 0.4},
    "tiny-ministral3": _SMALL
    | {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 64.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "tiny-qwen3.5": _QWEN3_5,
    "tiny-qwen3.5-moe": _QWEN3_5_MOE | {"shared_expert_intermediate_size": 40},
    "tiny-qwen3-next": _QWEN3_5_MOE | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "tiny-qwen2-moe": _SMALL
    | _SHARED_EXPERT
    | {"model_type": "qwen2_moe", "decoder_sparse_step": 2},
    "tiny-qwen4": _QWEN4,
    "tiny-qwen4-moe": _QWEN4_MOE,
    "tiny-qwen4-exp": _QWEN4_MOE
    | {
        "model_type": "qwen4_exp_text",
        "ple_layer_ids": [3],
        "ngram_size": 4,
        "ple_conv_kernel_size": 3,
        "indexer_compress_ratio": 2,
    },
}
_LONG = _FOR_GPU | {"num_hidden_layers": 2, "max_position_embeddings": 16384}
_LONG_HYBRID = _LONG | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LONG_GEMMA4 = _GEMMA4 | _LONG
_LONG_GEMMA4 |= {
    "hidden_size": 704,  # as the published 2,816, a multiple of 11
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 1024,
}
_MANY_EXPERTS = {
    "num_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
# With the published models' head sizes, and a context for long prompts.
_REAL_HEADS = {
    "gpu-qwen3.5": _LONG_HYBRID | {"model_type": "qwen3_5_text"},
    "gpu-qwen3.5-moe": _LONG_HYBRID | _MANY_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "gpu-qwen3-next": _LONG_HYBRID | _MANY_EXPERTS | {"model_type": "qwen3_next"},
    "gpu-qwen4-moe": _LONG_HYBRID
    | _MANY_EXPERTS
    | {
        "model_type": "qwen4_moe_text",
        "output_gate_type": "sigmoid",
        "hc_lowrank": 64,
        "indexer_head_dim": 128,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 1000,
        "split_ngram_parts": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "gpu-gpt-oss": _LONG
    | {
        "model_type": "gpt_oss",
        "hidden_size": 576,  # as the published 2,880, no multiple of 128
        "intermediate_size": 320,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_local_experts": 32,
        "swiglu_limit": 1.5,
        "rope_parameters": GPT_OSS_ROPE | {"rope_theta": 15e4, "factor": 64.0},
    },
    "gpu-llama4": _LONG
    | {
        "model_type": "llama4_text",
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "intermediate_size": 256,
        "intermediate_size_mlp": 512,
        "moe_layers": [1],
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 1152,  # the long prompt's answer passes the end of a chunk
        "floor_scale": 1024,
    },
    "gpu-gemma4-moe": _LONG_GEMMA4
    | _GEMMA4_MOE
    | {"num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 192},
    "gpu-gemma4-small": _LONG_GEMMA4
    | _GEMMA4_SMALL
    | {"num_key_value_heads": 1, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gpu-muse": _MUSE_TOWER
    | {
        "text_config": _MUSE
        | _LONG
        | {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 128}
        | {"sliding_window": 2048}
    },
    "gpu-qwen2-moe": _LONG
    | _MANY_EXPERTS
    | {
        "model_type": "qwen2_moe",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "shared_expert_intermediate_size": 512,
    },
}
_EVEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_EVEN_SMALL = _SMALL | {"hidden_size": 128, "intermediate_size": 128}
_EVEN_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Two shards get unequal parts of 4-bit experts, whose shape does not show if they are transposed.
_FIVE_BLOCKS = _SMALL | _EXPERTS | {"hidden_size": 160, "intermediate_size": 160, "head_dim": 16}
_FIVE_BLOCKS |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# With one key head, two shards must each keep a copy of it.
_EVEN_HYBRID = _EVEN_SMALL | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# Every packer can quantize these.
_PACKABLE = {
    "even-qwen3.5": _EVEN_HYBRID | {"model_type": "qwen3_5_text"},
    "even-qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _EVEN_HYBRID | _EVEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
    },
    "even-gemma4": _GEMMA4
    | _GEMMA4_SMALL
    | _GEMMA4_MOE
    | {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "global_head_dim": 64}
    | {"hidden_size_per_layer_input": 128, "attention_k_eq_v": True},
    "even-qwen3-next": _EVEN_HYBRID | _EVEN_EXPERTS | {"model_type": "qwen3_next"},
    "even-qwen2-moe": _EVEN_SMALL
    | _EVEN_EXPERTS
    | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 192},
    "even-gpt-oss": _FIVE_BLOCKS | _ALTERNATING | {"model_type": "gpt_oss"},
    "even-llama4": _FIVE_BLOCKS
    | {"model_type": "llama4_text", "moe_layers": [1], "intermediate_size_mlp": 64},
    "even-gemma4-moe": _FIVE_BLOCKS
    | _ALTERNATING
    | {"model_type": "gemma4_text", "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
}
_LLAMA4_PROJECTOR = ("vision_output_dim", "projector_input_dim", "projector_output_dim")
_WITH_VISION = {
    "seeing-gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": _SEEING | {"patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "seeing-gemma4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4 | _GEMMA4_SMALL,
        "vision_config": _TOWER | {"num_hidden_layers": 1, "position_embedding_size": 16},
    },
    "seeing-muse": _MUSE_TOWER | {"text_config": _MUSE},
    "seeing-llama4": {
        "model_type": "llama4",
        "text_config": _NATIVE["tiny-llama4"] | {"use_qk_norm": False, "num_experts_per_tok": 2},
        "vision_config": _SEEING | dict.fromkeys(_LLAMA4_PROJECTOR, 16),
    },
    "seeing-mistral3": {
        "model_type": "mistral3",
        "text_config": _NATIVE["tiny-mistral"],
        "vision_config": _SEEING | {"patch_size": 14, "model_type": "pixtral"},
        "tie_word_embeddings": False,
        "image_token_index": 0,
    },
    "seeing-ministral3": {
        "model_type": "mistral3",
        "text_config": _NATIVE["tiny-ministral3"],
        "vision_config": _SEEING | {"patch_size": 14, "model_type": "pixtral"},
        "image_token_index": 0,
    },
    "seeing-qwen3.5": {
        "model_type": "qwen3_5",
        "text_config": _QWEN3_5,
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96},
    },
    "seeing-qwen4-moe": {
        "model_type": "qwen4_moe",
        "text_config": _QWEN4_MOE,
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96},
    },
}
_PAGED = {
    "tiny-olmo3": _SMALL | _ALTERNATING | {"model_type": "olmo3"},
    "tiny-gemma": _SMALL | {"model_type": "gemma", "head_dim": 32},
    "tiny-cohere": _SMALL | {"model_type": "cohere", "logit_scale": 0.4},
    "tiny-starcoder2": _SMALL | _WINDOW | {"model_type": "starcoder2"},
    "tiny-gpt-neox": _SMALL | {"model_type": "gpt_neox"},
    "tiny-phi": _SMALL | {"model_type": "phi"},
    "tiny-olmoe": _SMALL | _EXPERTS | {"model_type": "olmoe"},
    "tiny-deepseek": _SMALL
    | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 6,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 40,
        "q_lora_rank": 96,
        "kv_lora_rank": 96,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}
_PLAIN = {
    "tiny-bloom": {"model_type": "bloom", "n_layer": 2, "hidden_size": 96, "n_head": 6},
    "tiny-roberta": _SMALL | {"model_type": "roberta", "is_decoder": True},
}
_NATIVE |= tiny_latent_configs.NATIVE | tiny_sparse_latent_configs.NATIVE
_REAL_HEADS |= tiny_latent_configs.REAL_HEADS | tiny_sparse_latent_configs.REAL_HEADS
_PACKABLE |= tiny_latent_configs.OTHERS | tiny_sparse_latent_configs.OTHERS
_REAL_HEADS |= STATE_SPACE_REAL_HEADS
_NATIVE |= tiny_moe_configs.NATIVE
_REAL_HEADS |= tiny_moe_configs.REAL_HEADS
_PACKABLE |= tiny_moe_configs.PACKABLE
_NATIVE |= tiny_kimi_linear_configs.NATIVE
_REAL_HEADS |= tiny_kimi_linear_configs.REAL_HEADS
_NATIVE |= tiny_deepseek_v4_configs.NATIVE
_REAL_HEADS |= tiny_deepseek_v4_configs.REAL_HEADS
_PACKABLE |= tiny_deepseek_v4_configs.PACKABLE
CONFIGS = _NATIVE | _REAL_HEADS | _PACKABLE | _WITH_VISION | _PAGED | _PLAIN
CONFIGS |= STATE_SPACE | STATE_SPACE_VARIANTS
CONFIGS |= FALLBACK_CONFIGS | ENCODER_DECODERS
NATIVE = [name for name in _NATIVE if name.startswith("tiny")]
REAL_HEADS = list(_REAL_HEADS)
WITH_VISION, PAGED, PLAIN = list(_WITH_VISION), list(_PAGED), list(_PLAIN)
