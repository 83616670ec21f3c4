"""Each native family, as a function from its transformers config to a `DecoderSpec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outrider_shard.errors import UnsupportedError
from outrider_shard.models.spec import (
    Activation,
    DecoderSpec,
    ExpertsSpec,
    LayerKind,
    LayerSpec,
    LinearSpec,
    Names,
)

Family = Callable[[Any], DecoderSpec]

_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_FULL: dict[str, LayerKind] = {"attention": "full", "full_attention": "full"}


def family_of(raw_config: dict[str, Any]) -> Family:
    """By the content of config.json. The function takes the config of the text model."""
    model_type, architectures = str(raw_config.get("model_type")), raw_config.get("architectures")
    if model_type in _WRAPPERS:
        name, *inner_types = _WRAPPERS[model_type]
        inner = {"model_type": inner_types[0]} | (raw_config.get("text_config") or {})
        if inner["model_type"] == model_type:  # as some versions of transformers wrote it
            inner["model_type"] = inner_types[0]
        if architectures in (None, [name]) and inner["model_type"] in inner_types:
            return _INNER_ONLY.get(inner["model_type"]) or family_of(
                inner | {"architectures": None}
            )
    expected, family = FAMILIES.get(model_type, (model_type, None))
    if family is None or expected not in (architectures or [expected]):
        raise UnsupportedError(f"{(architectures or [model_type])[0]} is not a native family")
    # transformers takes such a config for Ministral's.
    return _ministral if model_type == "mistral" and "layer_types" in raw_config else family


def _llama_like(config: Any, activation_setting: str = "hidden_act") -> DecoderSpec:
    activations: dict[str, Activation] = {
        "silu": "swiglu",
        "swish": "swiglu",
        "gelu_new": "geglu",
        "gelu_pytorch_tanh": "geglu",
    }
    require(config, activation_setting, *activations)
    heads = config.num_attention_heads
    return DecoderSpec(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layers=(LayerSpec(),) * config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        norm_eps=config.rms_norm_eps,
        activation=activations[getattr(config, activation_setting)],
    )


def _with_biases(spec: DecoderSpec, config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return replace(spec, qkv_bias=bias, attention_output_bias=bias)


def _with_kinds(spec: DecoderSpec, config: Any, **others: LayerKind) -> DecoderSpec:
    kinds = _FULL | others
    if unknown := set(config.layer_types) - kinds.keys():
        raise UnsupportedError(f"config.json has layers of type {min(unknown)}")
    pairs = zip(spec.layers, config.layer_types, strict=True)
    return replace(spec, layers=tuple(layer._replace(kind=kinds[name]) for layer, name in pairs))


def _with_some_windows(spec: DecoderSpec, config: Any) -> DecoderSpec:
    spec = _with_kinds(spec, config, sliding_attention="window")
    if "sliding_attention" not in config.layer_types:
        return spec
    if config.sliding_window is None:
        raise ValueError("it has sliding layers and no sliding_window")
    return replace(spec, window=config.sliding_window)


def _with_experts(
    spec: DecoderSpec, config: Any, experts: ExpertsSpec, is_sparse: Callable[[int], bool]
) -> DecoderSpec:
    require(config, "hidden_act", "silu", "swish")
    layers = (layer._replace(has_experts=is_sparse(i)) for i, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers), experts=experts)


def _llama(config: Any) -> DecoderSpec:
    return replace(_with_biases(_llama_like(config), config), mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> DecoderSpec:
    spec = _llama_like(config)
    if config.sliding_window is None:
        return spec
    layers = (LayerSpec("window"),) * len(spec.layers)
    return replace(spec, layers=layers, window=config.sliding_window)


def _ministral(config: Any) -> DecoderSpec:
    return _with_some_windows(_llama_like(config), config)


def _mixtral(config: Any) -> DecoderSpec:
    sizes = (config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    names = Names(experts="block_sparse_moe", expert_parts=("w1", "w3", "w2"))
    spec = replace(_mistral(config), names=names)
    return _with_experts(spec, config, ExpertsSpec(*sizes, renormalizes=True), lambda _: True)


def _phi3(config: Any) -> DecoderSpec:
    return replace(
        _mistral(config),
        rotary_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        names=Names(qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",)),
    )


def _qwen2(config: Any) -> DecoderSpec:
    return replace(_ministral(config), qkv_bias=True)


def _qwen2_vl(config: Any) -> DecoderSpec:
    sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
    return replace(_qwen2(config), rope_sections=tuple(sections))


def _qwen3(config: Any) -> DecoderSpec:
    return replace(_with_biases(_ministral(config), config), names=Names(head_norms=_HEAD_NORMS))


def _qwen3_moe(config: Any) -> DecoderSpec:
    def is_sparse(index: int) -> bool:
        return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0

    spec = replace(_with_biases(_mistral(config), config), names=Names(head_norms=_HEAD_NORMS))
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return _with_experts(spec, config, ExpertsSpec(*sizes, config.norm_topk_prob), is_sparse)


def _qwen3_5(config: Any) -> DecoderSpec:
    require(config, "hidden_act", "silu", "swish")
    require(config, "linear_conv_kernel_dim", 4)
    if "full_attention" not in config.layer_types:
        raise UnsupportedError("config.json has no layer of type full_attention")
    return replace(
        _with_kinds(_with_biases(_llama_like(config), config), config, linear_attention="linear"),
        norm="rms_plus_one",
        rotary_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        attention_gate=True,
        linear=LinearSpec(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        ),
        names=Names(head_norms=_HEAD_NORMS),
    )


def _smollm3(config: Any) -> DecoderSpec:
    if "sliding_attention" in config.layer_types:
        require(config, "use_sliding_window", True)
    spec = _with_some_windows(_llama(config), config)
    pairs = zip(spec.layers, config.no_rope_layers, strict=False)  # despite its name, 0 means none
    return replace(spec, layers=tuple(one._replace(rope="" if on else None) for one, on in pairs))


def _gemma2(config: Any) -> DecoderSpec:
    require(config, "use_bidirectional_attention", None, False)
    spec = _with_biases(_llama_like(config, "hidden_activation"), config)
    return replace(
        _with_some_windows(spec, config),
        norm="rms_plus_one",
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_softcap=config.attn_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        names=Names(
            attention_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        ),
    )


def _gemma3(config: Any) -> DecoderSpec:
    """transformers' classes for it disagree on whether the soft caps apply. No model has them."""
    require(config, "attn_logit_softcapping", None)
    require(config, "final_logit_softcapping", None)
    spec = _gemma2(config)
    pairs = zip(spec.layers, config.layer_types, strict=True)
    layers = tuple(layer._replace(rope=name) for layer, name in pairs)
    return replace(spec, layers=layers, names=replace(spec.names, head_norms=_HEAD_NORMS))


def _with_multipliers(spec: DecoderSpec, config: Any) -> DecoderSpec:
    return replace(
        spec,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        branch_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _granite(config: Any) -> DecoderSpec:
    return _with_multipliers(_llama(config), config)


def _granite4(config: Any) -> DecoderSpec:
    """Only the models of this family that have neither Mamba layers nor experts."""
    require(config, "num_local_experts", 0)
    require(config, "position_embedding_type", "rope")
    spec = _with_kinds(_with_biases(_llama_like(config), config), config)
    return replace(
        _with_multipliers(spec, config),
        intermediate_size=config.shared_intermediate_size,
        names=Names(mlp_input=("shared_mlp.input_linear",), mlp_output="shared_mlp.output_linear"),
    )


def _gpt2(config: Any) -> DecoderSpec:
    activations: dict[str, Activation] = {
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
    }
    require(config, "activation_function", *activations)
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    require(config, "add_cross_attention", False)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        layers=(LayerSpec(rope=None),) * config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        query_heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        norm_eps=config.layer_norm_epsilon,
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


def require(config: Any, setting: str, *supported: object) -> None:
    if (value := getattr(config, setting)) not in supported:
        raise UnsupportedError(f"config.json sets {setting} to {value!r}")


# By model_type.
FAMILIES: dict[str, tuple[str, Family]] = {
    "gemma2": ("Gemma2ForCausalLM", _gemma2),
    "gemma3_text": ("Gemma3ForCausalLM", _gemma3),
    "gpt2": ("GPT2LMHeadModel", _gpt2),
    "granite": ("GraniteForCausalLM", _granite),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _granite4),
    "llama": ("LlamaForCausalLM", _llama),
    "ministral": ("MinistralForCausalLM", _ministral),
    "mistral": ("MistralForCausalLM", _mistral),
    "mixtral": ("MixtralForCausalLM", _mixtral),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _qwen3_5),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "smollm3": ("SmolLM3ForCausalLM", _smollm3),
}
_INNER_ONLY: dict[str, Family] = {"qwen2_5_vl_text": _qwen2_vl, "qwen2_vl_text": _qwen2_vl}
# Not those that scale embeddings or logits: the models around them differ in whether they do.
_PLAIN = ("llama", "ministral", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "smollm3")
# Vision models: each one's class, and the text models that it may have, the default first.
_WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "idefics3": ("Idefics3ForConditionalGeneration", *_PLAIN),
    "llava": ("LlavaForConditionalGeneration", *_PLAIN),
    "llava_next": ("LlavaNextForConditionalGeneration", *_PLAIN),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral", *_PLAIN),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", "qwen2_vl_text"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "smolvlm": ("SmolVLMForConditionalGeneration", *_PLAIN),
}
