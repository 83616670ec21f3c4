"""Real models from the Hub, and tiny seeded ones saved by transformers."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tiny_tokenizers
from outrider_shard.weights.download import fetch_model

HUB_IDS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-4.0-350m",
}
VOCAB_SIZE = 509  # prime, so that no number of shards divides it

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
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
_CONFIGS = {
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
}


def folder_of(name, root):
    if name in HUB_IDS:
        return fetch_model(HUB_IDS[name], None, with_weights=True).folder
    if not (root / name).exists():
        save_random(name, root / name)
    return root / name


def save_random(name, folder, **save_options):
    """transformers' own initial weights are so small that a wrong page would hardly show."""
    ids = {"bos_token_id": tiny_tokenizers.BOS, "eos_token_id": tiny_tokenizers.EOS}
    config = AutoConfig.for_model(**_CONFIGS[name], **ids, vocab_size=VOCAB_SIZE)
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        if weight.ndim == 2:
            mean, spread = 0.0, 1.3 * config.hidden_size**-0.5
        else:
            mean, spread = float(key.endswith("weight")), 0.2
        # Rounded, so that runs in float32 and in bfloat16 have the same weights.
        weight.data = (
            torch.normal(mean, spread, weight.shape, generator=generator).bfloat16().float()
        )
    model.save_pretrained(folder, **save_options)
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    return folder


def copy_with(source, folder, **changes):
    """A copy whose config has these changes. None removes a key."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, key) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder
