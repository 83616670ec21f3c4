"""A tiny seeded checkpoint of any causal language model in transformers, from its defaults."""

import dataclasses
import inspect
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from small_settings import BY_MODEL, IF_UNSET, LAYER_COUNTS, LAYERS, REQUIRED, SMALL, VOCAB_SIZE

_MOST_WEIGHTS = 30e6
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def recipe(model_type):
    """All that a checkpoint depends on, beside transformers."""
    return _settings(model_type), inspect.getsource(_randomize)


def _settings(model_type):
    default = CONFIG_MAPPING[model_type](**deepcopy(REQUIRED.get(model_type, {})))
    return _merged(_small_settings(default), deepcopy(BY_MODEL.get(model_type, {})))


def save_tiny(model_type, folder):
    config = CONFIG_MAPPING[model_type](**_settings(model_type))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(deepcopy(config)).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)


def _small_settings(default):
    """The settings that make this config small, and the configs inside it."""
    declared = [field.name for field in dataclasses.fields(default)]
    values = {name: vars(default).get(name) for name in declared}
    settings = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _small_settings(value)
        elif name in SMALL and (value or name in IF_UNSET) and not isinstance(value, list | tuple):
            settings[name] = SMALL[name]
        elif name in _TOKEN_IDS and value is not None:
            settings[name] = value if name == "pad_token_id" and value < 4 else _TOKEN_IDS[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            settings[name] = min(value, VOCAB_SIZE - 1)
    if "kv_lora_rank" in settings:  # latent attention has no grouped heads, and derives their size
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if rope := values.get("rope_parameters"):
        settings["rope_parameters"] = _fast_rope(rope)
    depth = next((values[name] for name in LAYER_COUNTS if values.get(name)), None)
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    return settings | _of_few_layers(lists)


def _fast_rope(rope):
    """With a small base, every pair of a head turns within a short prompt."""
    if not isinstance(rope, dict):
        return rope
    return {k: v**0.5 if k == "rope_theta" else _fast_rope(v) for k, v in rope.items()}


def _of_few_layers(lists):
    """Cuts lists with an entry for each layer, so that every kind of layer remains."""
    by_kind = {k: v for k, v in lists.items() if len(set(map(str, v))) <= LAYERS}
    kinds = list(zip(*by_kind.values(), strict=True))
    firsts = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index]
    kept = sorted(list(dict.fromkeys([*firsts, *range(len(kinds))[::-1]]))[:LAYERS])
    return {
        name: [entries[i] for i in kept] if name in by_kind else list(entries[:LAYERS])
        for name, entries in lists.items()
    }


def _merged(settings, changes):
    both = {k: _merged(settings[k], v) for k, v in changes.items() if k in settings and _is_part(k)}
    return settings | changes | both


def _is_part(name):
    return name.endswith(("_config", "decoder", "encoder"))


def _randomize(model):
    """transformers' own initial weights are so small that a wrong page would hardly show."""
    width = model.get_input_embeddings().weight.shape[-1]
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if name.endswith("A_log"):  # so that some heads remember a whole prompt
            weight.data.normal_(-3.0, 1.5)
        elif "sink" in name:  # so that they weigh as much as many keys
            weight.data.normal_(2.0, 1.5)
        elif "conv" in name and weight.ndim == 3 and weight.shape[1] == 1:
            weight.data.normal_(0.0, 0.5)
        elif weight.ndim > 1 and weight.std() > 0:
            weight.data.normal_(0.0, 1.3 * width**-0.5)
        else:  # norms, biases and gates, around the value that leaves their input as it is
            size = weight.abs().mean().item() or 1.0
            weight.data.add_(torch.randn_like(weight), alpha=0.2 * min(size, 1.0))
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias", "logits_bias")):
            buffer.normal_(0.0, 0.2)
