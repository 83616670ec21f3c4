"""The config.json of an EAGLE-3 or DFlash head, and whether a head fits its target.

transformers has no class for these configs. speculators' layout nests the layers' settings.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from outrider_runtime.errors import StartupError
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.weights.readers import Checkpoint, Weights

RawConfig = Mapping[str, Any]

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_DEFAULTS: dict[str, Any] = {  # Llama's, which are Qwen3's too
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "mlp_bias": False,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "sliding_window": None,
}
_ROPE_THETA = 10_000.0


def is_speculators(raw: RawConfig) -> bool:
    return "speculators_model_type" in raw


def without_nulls(*parts: RawConfig | None) -> dict[str, Any]:
    """Their settings, of which a later one wins. A null stands for the default."""
    merged = (pair for part in parts for pair in (part or {}).items())
    return {name: value for name, value in merged if value is not None}


def layer_config(raw: RawConfig) -> Any:
    """The settings of the head's layers, as Llama's config has them, with `draft_vocab_size`."""
    given = raw["transformer_layer_config"] if is_speculators(raw) else raw
    if missing := [name for name in _SIZES if not given.get(name)]:
        raise ValueError(f"it has no {missing[0]}")
    values = _DEFAULTS | without_nulls(given)
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("layer_types", ["full_attention"] * values["num_hidden_layers"])
    values["draft_vocab_size"] = raw.get("draft_vocab_size") or values["vocab_size"]
    rope = values.pop("rope_scaling", None) or values.get("rope_parameters") or {}
    rope = dict(rope.get("sliding_attention") or rope)  # all layers take the same
    rope.setdefault("rope_theta", values.get("rope_theta", _ROPE_THETA))
    # A head sees images only in the target's states, and in text the sections' positions agree.
    if rope.setdefault("rope_type", rope.get("type", "default")) == "mrope":
        rope["rope_type"] = "default"
    vars(config := PreTrainedConfig()).update(values, rope_parameters=rope)
    config.standardize_rope_params()
    return config


def target_sizes(target: CausalLM) -> tuple[int, int]:
    """Its vocabulary's size and its hidden size."""
    if target.has_several_streams:
        raise StartupError("it reads one residual stream, and the model has several")
    assert target.embed_tokens
    vocab_size, hidden_size = target.embed_tokens.weight.shape
    return vocab_size, hidden_size


def check_sizes(target: CausalLM, vocab_size: int, hidden_size: int) -> None:
    """They are those of the model that the head was trained on."""
    target_vocab_size, target_hidden_size = target_sizes(target)
    if hidden_size != target_hidden_size:
        raise made_for_another(f"a hidden size of {hidden_size:,}", f"{target_hidden_size:,}")
    if vocab_size != target_vocab_size:
        raise made_for_another(f"a vocabulary of {vocab_size:,} tokens", f"{target_vocab_size:,}")


def check_depths(target: CausalLM, depths: Sequence[int]) -> None:
    """Each is a number of the target's layers, after which the head reads the hidden state."""
    if not (depths and all(type(depth) is int and depth >= 0 for depth in depths)):
        raise ValueError("its ids of the model's layers are not a list of layer numbers")
    if max(depths) > (count := len(target.layer_names)):
        raise made_for_another(f"at least {max(depths)} layers", count)


def check_family(raw: RawConfig, target: RawConfig) -> None:
    """As far as the head's config names the model that it was trained on."""
    types = [one.get("model_type") for one in (target, target.get("text_config") or target)]
    if (named := raw.get("target_model_type")) and named not in types:
        raise made_for_another(f"the model_type {named}", types[0])
    verifier = (raw.get("speculators_config") or {}).get("verifier") or {}
    theirs, ours = verifier.get("architectures") or [], target.get("architectures") or []
    # speculators' converter writes Llama's name where it knows none.
    is_known = theirs and ours and theirs != ["LlamaForCausalLM"]
    if is_known and theirs[0].partition("For")[0] != ours[0].partition("For")[0]:
        raise made_for_another(f"the architecture {theirs[0]}", ours[0])


def check_all_read(weights: Weights, prefixes: tuple[str, ...] = ("",)) -> None:
    """Without a part that it was trained with, a head would only draft badly."""
    names = weights.unread_names() if isinstance(weights, Checkpoint) else ()
    unread = (name for name in names if name.startswith(prefixes))
    # speculators may store parts of the target, which only training reads.
    if unknown := [n for n in unread if n.endswith(".weight") and not n.startswith("verifier")]:
        raise StartupError(
            f"it has the weight {min(unknown)}, which is no part of the head that its config.json "
            "describes"
        )


def made_for_another(theirs: str, ours: object) -> StartupError:
    return StartupError(f"it was made for a model with {theirs}, and this model has {ours}")
