"""Tiny models of families that are not native, in sizes that quantization and a GPU can take."""

_EVEN = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_REAL_HEADS = _EVEN | {
    "hidden_size": 512,
    "intermediate_size": 512,
    "max_position_embeddings": 16384,
}
_OLMO3 = {"model_type": "olmo3", "layer_types": ["sliding_attention", "full_attention"]}
_OLMOE = {"model_type": "olmoe", "num_experts": 4}

FALLBACK_CONFIGS = {
    "even-olmo3": _EVEN | _OLMO3 | {"sliding_window": 21},
    "even-starcoder2": _EVEN | {"model_type": "starcoder2"},
    "even-olmoe": _EVEN | _OLMOE | {"num_experts_per_tok": 2},
    "gpu-olmo3": _REAL_HEADS | _OLMO3 | {"sliding_window": 200},
    # Every token takes every expert, each in an order of its own, so no near tie counts.
    "gpu-olmoe": _REAL_HEADS | _OLMOE | {"num_experts_per_tok": 4},
}
