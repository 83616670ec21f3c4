"""DeepSeek V4's published tensor names, which differ throughout from transformers' modules."""

from collections.abc import Collection

# In this order. A name has a dot put before it and after it.
_RENAMED = {
    ".scale.": ".weight_scale_inv.",
    ".embed.": ".embed_tokens.",
    ".hc_head_": ".hc_head.hc_",
    ".hc_attn_": ".attn_hc.",
    ".hc_ffn_": ".ffn_hc.",
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".indexer.compressor.": ".indexer.",
    ".indexer.norm.": ".indexer.kv_norm.",
    ".indexer.weights_proj.": ".indexer.scorer.weights_proj.",
    ".indexer.": ".compressor.indexer.",
    ".compressor.norm.": ".compressor.kv_norm.",
    ".attn.norm.": ".attn.kv_norm.",  # as transformers saves it
    ".attn.": ".self_attn.",
    ".attn_sink.": ".sinks.",
    ".ape.": ".position_bias.",
    ".q_norm.": ".q_a_norm.",
    ".wq_a.": ".q_a_proj.",
    ".wq_b.": ".q_b_proj.",
    ".wkv.": ".kv_proj.",
    ".wgate.": ".gate_proj.",
    ".wo_a.": ".o_a_proj.",
    ".wo_b.": ".o_b_proj.",
    ".ffn.": ".mlp.",
    ".gate.bias.": ".gate.e_score_correction_bias.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}


def keys_by_module_name(keys: Collection[str]) -> dict[str, str]:
    """The stored keys, by the names that transformers loads them to. Empty for any other model."""
    if not any(key.endswith(".attn.attn_sink") for key in keys):
        return {}
    return {_module_name(key): key for key in keys}


def _module_name(key: str) -> str:
    if key.startswith("head."):
        return f"lm_{key}"
    name = f".{key.removeprefix('model.')}."
    for published, inside in _RENAMED.items():
        name = name.replace(published, inside)
    return f"model{name[:-1]}"
