"""Each supported family, as a function from its transformers config to a `DecoderSpec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outrider_shard.errors import StartupError
from outrider_shard.models.spec import Activation, DecoderSpec, Names

Family = Callable[[Any], DecoderSpec]


def family_of(raw_config: dict[str, Any]) -> Family:
    """Needs only the content of config.json, so a model can be refused before its download."""
    model_type = str(raw_config.get("model_type"))
    expected, family = _FAMILIES.get(model_type, (model_type, None))
    architectures = raw_config.get("architectures") or [expected]
    if not isinstance(architectures, list):
        architectures = [architectures]
    if family is None or expected not in architectures:
        supported = ", ".join(architecture for architecture, _ in _FAMILIES.values())
        raise StartupError(
            f"unsupported architecture {architectures[0]} (model_type {model_type!r}); "
            f"supported: {supported}"
        )
    if raw_config.get("quantization_config"):
        raise StartupError("config.json has a quantization_config; only plain weights load")
    return family


def _llama_like(config: Any) -> DecoderSpec:
    _require(config, "hidden_act", "silu", "swish")
    if others := set(getattr(config, "layer_types", None) or ()) - {"attention", "full_attention"}:
        raise StartupError(f"config.json has layers of type {min(others)}, which is not supported")
    heads = config.num_attention_heads
    return DecoderSpec(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layer_count=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
    )


def _llama(config: Any) -> DecoderSpec:
    return replace(
        _llama_like(config),
        qkv_bias=config.attention_bias,
        attention_output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _qwen2(config: Any) -> DecoderSpec:
    return replace(_llama_like(config), qkv_bias=True)


def _qwen3(config: Any) -> DecoderSpec:
    return replace(
        _llama_like(config),
        qkv_bias=config.attention_bias,
        attention_output_bias=config.attention_bias,
        names=Names(head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    )


def _granite4(config: Any) -> DecoderSpec:
    """Only the models of this family that have neither Mamba layers nor experts."""
    _require(config, "num_local_experts", 0)
    _require(config, "position_embedding_type", "rope")
    return replace(
        _llama_like(config),
        intermediate_size=config.shared_intermediate_size,
        qkv_bias=config.attention_bias,
        attention_output_bias=config.attention_bias,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        branch_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        names=Names(mlp_input=("shared_mlp.input_linear",), mlp_output="shared_mlp.output_linear"),
    )


def _gpt2(config: Any) -> DecoderSpec:
    activations: dict[str, Activation] = {
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
    }
    _require(config, "activation_function", *activations)
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        layer_count=config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        query_heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        norm="layer",
        activation=activations[config.activation_function],
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        names=Names(
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            final_norm="transformer.ln_f",
            layers="transformer.h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_output="attn.c_proj",
            mlp_norm="ln_2",
            mlp_input=("mlp.c_fc",),
            mlp_output="mlp.c_proj",
            transposed=True,
        ),
    )


def _require(config: Any, setting: str, *supported: object) -> None:
    if (value := getattr(config, setting)) not in supported:
        raise StartupError(f"config.json sets {setting} to {value!r}, which is not supported")


_FAMILIES: dict[str, tuple[str, Family]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _granite4),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
}
