"""The configs of the tiny models with sparse attention over a latent cache, by name."""

import tiny_latent_configs as latent

# With few heads, many scores would be exactly 0, and transformers breaks ties in no set order.
_INDEXER = {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 21}
_V3_2 = {"model_type": "deepseek_v32"}
_GLM5 = {"model_type": "glm_moe_dsa", "first_k_dense_replace": 1}
NATIVE = {
    "tiny-deepseek-v3.2": latent.NATIVE["tiny-deepseek-v3"] | _INDEXER | _V3_2,
    "tiny-glm5": latent.NATIVE["tiny-deepseek-v3"]
    | _INDEXER
    | _GLM5
    | {"num_hidden_layers": 4, "first_k_dense_replace": 3, "n_group": 1, "topk_group": 1}
    | {"indexer_types": ["full", "shared", "shared", "full"]}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
}
# One rank's heads of eight. The low rank of the queries spreads attention over many of the 2,048
# tokens, so that no near tie in the indexer decides the error.
_LONG = latent.REAL_HEADS["gpu-glm4-moe-lite"] | {"q_lora_rank": 128, "n_group": 1, "topk_group": 1}
_LONG |= {"index_n_heads": 8}  # with 64, transformers would take 50 GB for a long prompt
REAL_HEADS = {
    "gpu-deepseek-v3.2": _LONG
    | _V3_2
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 2},
    "gpu-glm5": _LONG
    | _GLM5
    | {"num_attention_heads": 8, "num_key_value_heads": 8, "indexer_types": ["full", "shared"]},
}
OTHERS = {
    "even-glm5": latent.OTHERS["even-deepseek-v3"] | _INDEXER | _GLM5 | {"index_head_dim": 128},
}
