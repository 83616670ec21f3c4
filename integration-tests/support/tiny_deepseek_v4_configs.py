"""The configs of the tiny DeepSeek V4 models, by name."""

CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
# With three output groups, two shards get unequal parts, and of four shards two share a group.
# With few indexer heads many scores would be 0, and transformers breaks ties in no set order.
_TINY = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", HCA, CSA],
    "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
    "compress_rates": {CSA: 4, HCA: 32},
    "hidden_size": 96,
    "max_position_embeddings": 2048,
    "num_attention_heads": 6,
    "head_dim": 40,
    "partial_rotary_factor": 0.2,
    "rope_theta": 100.0,
    "compress_rope_theta": 1000.0,
    "rope_parameters": _YARN,
    "sliding_window": 21,
    "q_lora_rank": 56,
    "o_groups": 3,
    "o_lora_rank": 44,
    "index_n_heads": 20,
    "index_head_dim": 24,
    "index_topk": 7,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "swiglu_limit": 1.5,
}
NATIVE = {"tiny-deepseek-v4": _TINY}
# One rank's heads of four. A token takes every expert, and attention is spread over 640 keys, so
# that no near tie in a router or in the indexer decides the error.
REAL_HEADS = {
    "gpu-deepseek-v4": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", CSA, HCA],
        "num_hash_layers": 1,
        "hidden_size": 512,
        "max_position_embeddings": 16384,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 1024},
        "num_attention_heads": 16,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
    }
}
# Its matrices are whole blocks of FP8.
_EVEN = {"hidden_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 128, "o_lora_rank": 128}
_EVEN |= {"num_attention_heads": 4, "o_groups": 2, "head_dim": 128, "partial_rotary_factor": 0.125}
PACKABLE = {"even-deepseek-v4": _TINY | _EVEN | {"index_n_heads": 16, "index_head_dim": 32}}
