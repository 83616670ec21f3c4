"""The model registry: from config.json's `model_type` to the native class that implements it.

The launcher asks it too, so it imports an architecture, and with it torch, only on `load`.
"""

import re
from importlib import import_module
from typing import Any, NamedTuple

from outrider_shard.errors import UnsupportedError


class Architecture(NamedTuple):
    """A module of `architectures/`, and a class in it that is named as in transformers."""

    module: str
    class_name: str

    def load(self) -> Any:
        """The subclass of `CausalLM`, or of `NativeEncoder`."""
        module = import_module(f"outrider_shard.models.architectures.{self.module}")
        return getattr(module, self.class_name)


ARCHITECTURES = {
    "bamba": Architecture("state_space.jamba", "BambaForCausalLM"),
    "cohere2": Architecture("cohere2", "Cohere2ForCausalLM"),
    "deepseek_v2": Architecture("deepseek.v2", "DeepseekV2ForCausalLM"),
    "deepseek_v3": Architecture("deepseek.v3", "DeepseekV3ForCausalLM"),
    "deepseek_v32": Architecture("deepseek.v3_2", "DeepseekV32ForCausalLM"),
    "deepseek_v4": Architecture("deepseek.v4", "DeepseekV4ForCausalLM"),
    "falcon_h1": Architecture("state_space.falcon_h1", "FalconH1ForCausalLM"),
    "falcon_mamba": Architecture("state_space.mamba", "FalconMambaForCausalLM"),
    "gemma2": Architecture("gemma.gemma2", "Gemma2ForCausalLM"),
    "gemma3_text": Architecture("gemma.gemma2", "Gemma3ForCausalLM"),
    "gemma4_text": Architecture("gemma.gemma4", "Gemma4ForCausalLM"),
    "gemma4_unified_text": Architecture("gemma.gemma4", "Gemma4UnifiedForCausalLM"),
    "glm4_moe": Architecture("deepseek.glm4_moe", "Glm4MoeForCausalLM"),
    "glm4_moe_lite": Architecture("deepseek.v3", "Glm4MoeLiteForCausalLM"),
    "glm_moe_dsa": Architecture("deepseek.v3_2", "GlmMoeDsaForCausalLM"),
    "gpt2": Architecture("gpt2", "GPT2LMHeadModel"),
    "gpt_oss": Architecture("gpt_oss", "GptOssForCausalLM"),
    "granite": Architecture("granite", "GraniteForCausalLM"),
    "granitemoe": Architecture("granite", "GraniteMoeForCausalLM"),
    "granitemoehybrid": Architecture("granite", "GraniteMoeHybridForCausalLM"),
    "granitemoeshared": Architecture("granite", "GraniteMoeSharedForCausalLM"),
    "jamba": Architecture("state_space.jamba", "JambaForCausalLM"),
    "lfm2": Architecture("state_space.lfm2", "Lfm2ForCausalLM"),
    "lfm2_moe": Architecture("state_space.lfm2", "Lfm2MoeForCausalLM"),
    "kimi_linear": Architecture("deepseek.kimi_linear", "KimiLinearForCausalLM"),
    "llama": Architecture("llama", "LlamaForCausalLM"),
    "llama4_text": Architecture("llama4", "Llama4ForCausalLM"),
    "mamba": Architecture("state_space.mamba", "MambaForCausalLM"),
    "mamba2": Architecture("state_space.mamba", "Mamba2ForCausalLM"),
    "minimax_m2": Architecture("mistral.minimax_m2", "MiniMaxM2ForCausalLM"),
    "ministral": Architecture("mistral.mistral", "MinistralForCausalLM"),
    "ministral3": Architecture("mistral.ministral3", "Ministral3ForCausalLM"),
    "mistral": Architecture("mistral.mistral", "MistralForCausalLM"),
    "mixtral": Architecture("mistral.mistral", "MixtralForCausalLM"),
    "nemotron_h": Architecture("state_space.nemotron_h", "NemotronHForCausalLM"),
    "olmo2": Architecture("olmo2", "Olmo2ForCausalLM"),
    "phi3": Architecture("phi3", "Phi3ForCausalLM"),
    "qwen2": Architecture("qwen.qwen2", "Qwen2ForCausalLM"),
    "qwen2_moe": Architecture("qwen.qwen2", "Qwen2MoeForCausalLM"),
    "qwen3": Architecture("qwen.qwen3", "Qwen3ForCausalLM"),
    "qwen3_5_moe_text": Architecture("qwen.qwen3_5", "Qwen3_5MoeForCausalLM"),
    "qwen3_5_text": Architecture("qwen.qwen3_5", "Qwen3_5ForCausalLM"),
    "qwen3_moe": Architecture("qwen.qwen3", "Qwen3MoeForCausalLM"),
    "qwen3_next": Architecture("qwen.qwen3_5", "Qwen3NextForCausalLM"),
    "qwen4_exp_text": Architecture("qwen.qwen4", "Qwen4ExpForCausalLM"),
    "qwen4_moe_text": Architecture("qwen.qwen4", "Qwen4MoeForCausalLM"),
    "qwen4_text": Architecture("qwen.qwen4", "Qwen4ForCausalLM"),
    "smollm3": Architecture("smollm3", "SmolLM3ForCausalLM"),
}
ENCODER_DECODERS = {
    "bart": Architecture("encoder_decoder.bart", "BartForConditionalGeneration"),
    "mt5": Architecture("encoder_decoder.t5", "MT5ForConditionalGeneration"),
    "t5": Architecture("encoder_decoder.t5", "T5ForConditionalGeneration"),
    "whisper": Architecture("encoder_decoder.whisper", "WhisperForConditionalGeneration"),
}
# Published names that transformers does not have, for models that it has under others.
MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
_CLASS_ALIASES = {
    "KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration",
    "T5WithLMHeadModel": "T5ForConditionalGeneration",
}
# Text models that are native only inside a multimodal one.
_TEXT_MODELS = {
    "gemma": Architecture("gemma.gemma", "GemmaForCausalLM"),
    "muse_glimmer_text": Architecture("muse_glimmer", "MuseGlimmerTextModel"),
    "qwen2_5_vl_text": Architecture("qwen.qwen2", "Qwen2VLTextModel"),
    "qwen2_vl_text": Architecture("qwen.qwen2", "Qwen2VLTextModel"),
    "qwen3_vl_moe_text": Architecture("qwen.qwen3_vl", "Qwen3VLMoeTextModel"),
    "qwen3_vl_text": Architecture("qwen.qwen3_vl", "Qwen3VLTextModel"),
}
# Not those that scale embeddings or logits: the models around them differ in whether they do.
_UNSCALED = ("llama", "ministral", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "smollm3")
# Multimodal models: each one's class, and the text models that it may have, the default first.
_MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "idefics3": ("Idefics3ForConditionalGeneration", *_UNSCALED),
    "internvl": ("InternVLForConditionalGeneration", "qwen2", *_UNSCALED),
    "kimi_k25": ("Kimi_K25ForConditionalGeneration", "deepseek_v3", "kimi_k2"),
    "llama4": ("Llama4ForConditionalGeneration", "llama4_text"),
    "llava": ("LlavaForConditionalGeneration", *_UNSCALED),
    "llava_next": ("LlavaNextForConditionalGeneration", *_UNSCALED),
    "llava_onevision": ("LlavaOnevisionForConditionalGeneration", "qwen2", *_UNSCALED),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral", "ministral3", *_UNSCALED),
    "muse_glimmer": ("MuseGlimmerForConditionalGeneration", "muse_glimmer_text"),
    "paligemma": ("PaliGemmaForConditionalGeneration", "gemma", "gemma2"),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen2_audio": ("Qwen2AudioForConditionalGeneration", "qwen2", *_UNSCALED),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", "qwen2_vl_text"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen4": ("Qwen4ForConditionalGeneration", "qwen4_text"),
    "qwen4_exp": ("Qwen4ExpForConditionalGeneration", "qwen4_exp_text"),
    "qwen4_moe": ("Qwen4MoeForConditionalGeneration", "qwen4_moe_text"),
    "smolvlm": ("SmolVLMForConditionalGeneration", *_UNSCALED),
    "ultravox": ("UltravoxModel", *_UNSCALED),
    "vipllava": ("VipLlavaForConditionalGeneration", *_UNSCALED),
    "voxtral": ("VoxtralForConditionalGeneration", *_UNSCALED),
}
# Multimodal models whose text config, and not their own, says whether the head is tied.
HEAD_IN_TEXT_MODEL = ("llama4",)
# Their text config says that attention is bidirectional, and means only a prompt with images.
PREFIX_LMS = ("paligemma",)
# Each class also serves the checkpoints of its family's classes with heads.
ENCODERS = {
    "bert": Architecture("encoders.bert", "BertModel"),
    "camembert": Architecture("encoders.roberta", "CamembertModel"),
    "distilbert": Architecture("encoders.distilbert", "DistilBertModel"),
    "gemma3_text": Architecture("encoders.embedding_gemma", "Gemma3TextModel"),
    "modernbert": Architecture("encoders.modernbert", "ModernBertModel"),
    "mpnet": Architecture("encoders.mpnet", "MPNetModel"),
    "roberta": Architecture("encoders.roberta", "RobertaModel"),
    "xlm-roberta": Architecture("encoders.roberta", "XLMRobertaModel"),
}
DUAL_ENCODERS = ("clip", "siglip")  # they embed texts and images, on transformers' code
GENERATING_CLASS = re.compile(
    "CausalLM|LMHead|LMModel|Generation|MTModel|Decoder|MultimodalLM|Ultravox"
)


def resolve_architecture(raw_config: dict[str, Any]) -> Architecture:
    """That of the text model, by the content of config.json. Raises `UnsupportedError` if none."""
    model_type, names = str(raw_config.get("model_type")), raw_config.get("architectures")
    model_type = MODEL_TYPE_ALIASES.get(model_type, model_type)
    names = names and [_CLASS_ALIASES.get(str(name), name) for name in names]
    if model_type in _MULTIMODAL:
        name, *text_types = _MULTIMODAL[model_type]
        text = {"model_type": text_types[0]} | (raw_config.get("text_config") or {})
        if text["model_type"] == model_type:  # as some versions of transformers wrote it
            text["model_type"] = text_types[0]
        if _is_among(name, names) and text["model_type"] in text_types:
            return _TEXT_MODELS.get(text["model_type"]) or resolve_architecture(
                text | {"architectures": None}
            )
    found = ARCHITECTURES.get(model_type) or ENCODER_DECODERS.get(model_type)
    if found is None or not _is_among(found.class_name, names):
        raise UnsupportedError(f"{(names or [model_type])[0]} is not a native family")
    # transformers takes such a config for Ministral's.
    is_ministral = model_type == "mistral" and "layer_types" in raw_config
    return ARCHITECTURES["ministral"] if is_ministral else found


def _is_among(class_name: str, names: list[str] | None) -> bool:
    """A family's bare model and its sequence classifier have the same layers."""
    family = re.sub("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", "", class_name)
    without_lm_head = re.compile(f"{family}(Text)?(Model|ForSequenceClassification)")
    return not names or any(n == class_name or without_lm_head.fullmatch(str(n)) for n in names)


def is_encoder(raw_config: dict[str, Any]) -> bool:
    """Whether it runs on whole sequences, without a cache.

    That is any model that does not generate, other than a causal one of a native family.
    """
    model_type, names = raw_config.get("model_type"), raw_config.get("architectures")
    if GENERATING_CLASS.search(str([*(names or ()), *(raw_config.get("auto_map") or ())])):
        return False
    if model_type in (*ARCHITECTURES, *_MULTIMODAL, *MODEL_TYPE_ALIASES):
        text = raw_config.get("text_config") or raw_config
        is_bidirectional = text.get("use_bidirectional_attention") in (True, "all")
        return bool(names) and (is_bidirectional or not text.get("is_causal", True))
    return bool(names) or (model_type in ENCODERS and not raw_config.get("is_decoder"))


def resolve_model(raw_config: dict[str, Any]) -> Architecture:
    """An encoder's or a decoder's."""
    return (resolve_encoder if is_encoder(raw_config) else resolve_architecture)(raw_config)


def resolve_encoder(raw_config: dict[str, Any]) -> Architecture:
    """As `resolve_architecture`, for a model that `is_encoder`."""
    model_type = str(raw_config.get("model_type"))
    name = (raw_config.get("architectures") or [None])[0]
    if found := ENCODERS.get(model_type):
        family = found.class_name.removesuffix("Model")
        # A class of another name is the model's own code, such as Jina's BERT with ALiBi.
        if name is None or re.fullmatch(f"{family}(Model|For.+)", str(name)):
            return found
    raise UnsupportedError(f"{name or model_type} is not a native family")
