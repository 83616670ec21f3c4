"""Tiny vision models, with their image processors and tokenizers."""

import json
from typing import NamedTuple

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from tiny_configs import CONFIGS

IMAGE, START, END = map(
    tiny_tokenizers.with_image_tokens().token_to_id, tiny_tokenizers.IMAGE_TOKENS
)


class VisionModel(NamedTuple):
    config: dict
    image_processor: str
    settings: dict
    placeholder: str = "<image>"  # as its chat template writes it


def _tower(side, **more):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 3}
    return sizes | {"num_hidden_layers": 3, "image_size": side, "patch_size": 4} | more


def _idefics3(model_type, name, side, scale_factor):
    config = {
        "model_type": model_type,
        "text_config": CONFIGS["tiny-llama"],
        "vision_config": _tower(side),
        "scale_factor": scale_factor,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    }
    sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    return VisionModel(config, name, sizes)


def _llava(model_type, name, text, tower, settings, **more):
    config = {"text_config": CONFIGS[text], "vision_config": tower, "image_token_index": IMAGE}
    return VisionModel(config | {"model_type": model_type} | more, name, settings)


def _qwen(model_type, text, sections, **tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = {
        "model_type": model_type,
        "text_config": CONFIGS[text]
        | {"model_type": f"{model_type}_text", "rope_parameters": rope},
        "vision_config": {"depth": 3, "num_heads": 3, "patch_size": 4} | tower,
        "image_token_id": IMAGE,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    }
    settings = {"patch_size": 4, "min_pixels": 256, "max_pixels": 80 * 64}
    return VisionModel(config, "Qwen2VL", settings, "<boi><image><eoi>")


def _qwen3(model_type, text, sections, rotated=1.0, **tower):
    tower = {"hidden_size": 48, "intermediate_size": 70, "num_position_embeddings": 49} | tower
    model = _qwen(model_type, text, sections, out_hidden_size=CONFIGS[text]["hidden_size"], **tower)
    model.config["text_config"]["rope_parameters"]["partial_rotary_factor"] = rotated
    model.config["tie_word_embeddings"] = False
    return model


def _gemma4(model_type, name, text, tower, both_ways="vision", **more):
    patches = {"patch_size": 2, "pooling_kernel_size": 3}
    if both_ways:  # what an image's tokens see in the last layer would change no later token
        layer_types = ["full_attention", "sliding_attention", "full_attention"]
        more |= {"num_hidden_layers": 3, "layer_types": layer_types}
    config = {
        "model_type": model_type,
        "text_config": CONFIGS[text] | {"use_bidirectional_attention": both_ways} | more,
        "vision_config": tower | patches,
        "image_token_id": IMAGE,
        "boi_token_id": START,
        "eoi_token_id": END,
    }
    return VisionModel(config, name, patches | {"max_soft_tokens": 70})


def _gemma4_tower(**more):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 20}
    return sizes | heads | {"position_embedding_size": 3360} | more


def _pixtral(model_type, side, activation, **more):
    tower = _tower(side, model_type="pixtral", hidden_act=activation)
    settings = {"size": {"longest_edge": side}, "patch_size": {"height": 4, "width": 4}}
    return _llava(model_type, "Pixtral", "tiny-mistral", tower, settings, **more)


def _cropped(side):
    return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}


_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [16, 48]]}
_WINDOWED = {"window_size": 24, "fullatt_block_indexes": [1], "hidden_size": 96}

VISION_MODELS = {
    "idefics3": _idefics3("idefics3", "Idefics3", 32, 2),
    "smolvlm": _idefics3("smolvlm", "SmolVLM", 26, 2),  # two pixels are left over
    "qwen2-vl": _qwen("qwen2_vl", "tiny-qwen2", [4, 6, 6], embed_dim=48, hidden_size=96),
    "qwen2.5-vl": _qwen(
        "qwen2_5_vl", "tiny-qwen2", [4, 6, 6], intermediate_size=70, out_hidden_size=96, **_WINDOWED
    ),
    "llava": _llava("llava", "CLIP", "tiny-llama", _tower(24), _cropped(24)),
    "llava-siglip": _llava(
        *("llava", "Siglip", "tiny-qwen2", _tower(24, model_type="siglip_vision_model")),
        {"size": {"height": 24, "width": 24}},
        vision_feature_layer=[-1, 1],
        vision_feature_select_strategy="full",
    ),
    "llava-next": _llava(
        *("llava_next", "LlavaNext", "tiny-mistral", _tower(16)),
        _cropped(16) | _PINPOINTS,
        **_PINPOINTS,
    ),
    "gemma3": VisionModel(
        {
            "model_type": "gemma3",
            "text_config": CONFIGS["tiny-gemma3"],
            "vision_config": _tower(48),
            "mm_tokens_per_image": 36,  # more than its window
            "image_token_index": IMAGE,
            "boi_token_index": START,
            "eoi_token_index": END,
        },
        "Gemma3",
        {"size": {"height": 48, "width": 48}},
        "<boi>",
    ),
    # As the large sizes, whose images are longer than this one's window.
    "gemma4": _gemma4("gemma4", "Gemma4", "tiny-gemma4-moe", _gemma4_tower(standardize=True)),
    "gemma4-small": _gemma4(
        "gemma4", "Gemma4", "tiny-gemma4-small", _gemma4_tower(use_clipped_linears=True), None
    ),
    "gemma4-unified": _gemma4(
        *("gemma4_unified", "Gemma4Unified", "tiny-gemma4"),
        {"mm_embed_dim": 48, "output_proj_dims": 48},
        sliding_window=72,
    ),
    "mistral3": _pixtral("mistral3", 64, "silu", tie_word_embeddings=False),
    "pixtral": _pixtral(
        "llava", 32, "gelu", vision_feature_layer=[-1, 1], vision_feature_select_strategy="full"
    ),
}
QWEN_INFO = pb.VisionInfo(
    family="qwen2_vl", image_token_id=IMAGE, frame_token_ids=[START, END], token_pixels=8
)
TINY_VISION = list(VISION_MODELS)
# With heads that flashinfer takes, and widths that every packer does.
VISION_MODELS["gpu-qwen2.5-vl"] = _qwen(
    *("qwen2_5_vl", "gpu-llama", [16, 24, 24]),
    **_WINDOWED | {"hidden_size": 192, "intermediate_size": 128, "out_hidden_size": 512},
)
VISION_MODELS["gpu-qwen2.5-vl"].config["text_config"] |= {"num_attention_heads": 4}

# The dense model's last layer takes deepstack too, after its tokens are pruned.
_QWEN3 = {
    "qwen3-vl": _qwen3("qwen3_vl", "tiny-qwen3", [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "qwen3-vl-moe": _qwen3(
        "qwen3_vl_moe", "tiny-qwen3-moe", [4, 2, 2], deepstack_visual_indexes=[0, 2]
    ),
    "qwen3.5": _qwen3("qwen3_5", "tiny-qwen3.5", [3, 3, 2], 0.25),
    "qwen3.5-moe": _qwen3("qwen3_5_moe", "tiny-qwen3.5-moe", [3, 3, 2], 0.25),
    "qwen4": _qwen3("qwen4", "tiny-qwen4", [3, 3, 2], 0.25),
    "qwen4-moe": _qwen3("qwen4_moe", "tiny-qwen4-moe", [3, 3, 2], 0.25),
    "qwen4-exp": _qwen3("qwen4_exp", "tiny-qwen4-exp", [3, 3, 2], 0.25),
}
QWEN3_VISION = list(_QWEN3)
_REAL_TOWER_HEADS = {"hidden_size": 576, "num_heads": 8, "intermediate_size": 128}
VISION_MODELS |= _QWEN3 | {
    "even-qwen3-vl-moe": _qwen3(
        *("qwen3_vl_moe", "tiny-qwen3-moe", [4, 2, 2]),
        hidden_size=64,
        intermediate_size=64,
        num_heads=4,
        deepstack_visual_indexes=[1],
    ),
    "gpu-qwen3-vl": _qwen3(
        "qwen3_vl", "gpu-llama", [24, 20, 20], deepstack_visual_indexes=[0, 1], **_REAL_TOWER_HEADS
    ),
    "gpu-qwen3.5-vl": _qwen3("qwen3_5", "gpu-qwen3.5", [11, 11, 10], 0.25, **_REAL_TOWER_HEADS),
}
VISION_MODELS |= {
    "gpu-gemma4-vl": _gemma4(
        "gemma4", "Gemma4", "gpu-gemma4-moe", _gemma4_tower(head_dim=72, standardize=True)
    ),
    "gpu-gemma4-small-vl": _gemma4(
        *("gemma4", "Gemma4", "gpu-gemma4-small"),
        _gemma4_tower(head_dim=64, use_clipped_linears=True),
        both_ways=None,
    ),
    "gpu-mistral3": _pixtral("mistral3", 64, "silu", tie_word_embeddings=False),
}
VISION_MODELS["gpu-mistral3"].config["text_config"] = CONFIGS["gpu-llama"]
VISION_MODELS["gpu-mistral3"].config["vision_config"]["hidden_size"] = 3 * 64
_EVEN = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 64}
VISION_MODELS["even-qwen3-vl-moe"].config["text_config"] |= _EVEN
VISION_MODELS["even-qwen3-vl-moe"].config["vision_config"]["out_hidden_size"] = 128
VISION_MODELS["gpu-qwen3-vl"].config["text_config"] |= {"num_attention_heads": 4, "head_dim": 128}


def save_processor(name, folder):
    _, kind, settings, placeholder = VISION_MODELS[name]
    settings = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    tiny_tokenizers.save(
        tiny_tokenizers.with_image_tokens(),
        folder,
        chat_template=tiny_tokenizers.PARTS_TEMPLATE.replace("IMAGE", placeholder),
        extra_special_tokens={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    )
