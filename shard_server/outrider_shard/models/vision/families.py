"""Each family's vision tower, as a function from its transformers config to a `TowerSpec`."""

from collections.abc import Callable
from dataclasses import replace
from math import isqrt
from typing import Any

from outrider_shard.errors import UnsupportedError
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision.spec import Activation, ProjectorSpec, TowerNames, TowerSpec

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_WRAPPED = ("model.vision_tower.vision_model", "model.vision_tower")


def _activation(config: Any, setting: str = "hidden_act") -> Activation:
    require(config, setting, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]


def _siglip(tower: Any, names: TowerNames, projector: ProjectorSpec) -> TowerSpec:
    require(tower, "num_channels", 3)
    return TowerSpec(
        width=tower.hidden_size,
        heads=tower.num_attention_heads,
        mlp_width=tower.intermediate_size,
        activation=_activation(tower),
        norm_eps=tower.layer_norm_eps,
        outputs_after=(tower.num_hidden_layers,),
        patch_pixels=tower.patch_size,
        tile_pixels=tower.image_size,
        names=names,
        projector=projector,
    )


def _idefics3(config: Any) -> TowerSpec:
    names = TowerNames(("model.vision_model",), last_norm="post_layernorm")
    projector = ProjectorSpec(("model.connector.modality_projection.proj",), has_bias=False)
    spec = _siglip(config.vision_config, names, projector)
    return replace(spec, token_patches=config.scale_factor)


def _gemma3(config: Any) -> TowerSpec:
    projector = ProjectorSpec(
        ("model.multi_modal_projector.mm_input_projection_weight",),
        pooling_norm="model.multi_modal_projector.mm_soft_emb_norm",
    )
    tower = config.vision_config
    return replace(
        _siglip(tower, TowerNames(_WRAPPED, last_norm="post_layernorm"), projector),
        token_patches=tower.image_size // tower.patch_size // isqrt(config.mm_tokens_per_image),
        attends_both_ways=True,
        frame_token_ids=(config.boi_token_index, config.eoi_token_index),
    )


def _llava(config: Any) -> TowerSpec:
    tower, names = config.vision_config, TowerNames(_WRAPPED)
    require(tower, "model_type", "clip_vision_model", "siglip_vision_model")
    if is_clip := tower.model_type == "clip_vision_model":
        names = replace(names, class_token="embeddings.class_embedding", first_norm="pre_layrnorm")
    # "default" drops the first feature, which only in CLIP is no patch's.
    require(config, "vision_feature_select_strategy", "full", *["default"] * is_clip)
    projector = ProjectorSpec(
        ("model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),
        middle_width=config.text_config.hidden_size,
        activation=_activation(config, "projector_hidden_act"),
        has_bias=config.multimodal_projector_bias,
    )
    layers, states = config.vision_feature_layer, range(tower.num_hidden_layers + 1)
    return replace(
        _siglip(tower, names, projector),
        outputs_after=tuple(states[i] for i in ([layers] if isinstance(layers, int) else layers)),
        patch_bias=not is_clip,
        keeps_class_token=is_clip and config.vision_feature_select_strategy == "full",
    )


def _llava_next(config: Any) -> TowerSpec:
    if (spec := _llava(config)).keeps_class_token:
        raise UnsupportedError("config.json keeps a class token, which has no place in a grid")
    return replace(spec, projector=spec.projector._replace(line_end="model.image_newline"))


def _qwen(config: Any, width: int, mlp_width: int, activation: Activation) -> TowerSpec:
    tower = config.vision_config
    require(tower, "in_channels", 3)
    rope = getattr(tower, "rope_parameters", None) or {}
    return TowerSpec(
        width=width,
        heads=tower.num_heads,
        mlp_width=mlp_width,
        activation=activation,
        norm_eps=1e-6,
        outputs_after=(tower.depth,),
        patch_pixels=tower.patch_size,
        tile_pixels=None,
        names=TowerNames(
            ("model.visual",),
            patches="patch_embed.proj",
            last_norm="merger.ln_q",
            layers="blocks",
            attention_norm="norm1",
            qkv=("attn.qkv",),
            attention_output="attn.proj",
            mlp_norm="norm2",
        ),
        projector=ProjectorSpec(
            ("model.visual.merger.mlp.0", "model.visual.merger.mlp.2"),
            middle_width=width * tower.spatial_merge_size**2,
        ),
        token_patches=tower.spatial_merge_size,
        patch_bias=False,
        patch_frames=tower.temporal_patch_size,
        rope_theta=rope.get("rope_theta", TowerSpec.rope_theta),
        frame_token_ids=(config.vision_start_token_id, config.vision_end_token_id),
    )


def _qwen2_vl(config: Any) -> TowerSpec:
    tower = config.vision_config
    mlp_width = int(tower.embed_dim * tower.mlp_ratio)
    return _qwen(config, tower.embed_dim, mlp_width, _activation(tower))


def _qwen2_5_vl(config: Any) -> TowerSpec:
    tower = config.vision_config
    require(tower, "hidden_act", "silu", "swish")
    spec = _qwen(config, tower.hidden_size, tower.intermediate_size, "swiglu")
    gated = ("mlp.gate_proj", "mlp.up_proj")
    return replace(
        spec,
        norm="rms",
        names=replace(spec.names, mlp_input=gated, mlp_output="mlp.down_proj"),
        window_tokens=tower.window_size // spec.token_pixels,
        layers_without_window=frozenset(tower.fullatt_block_indexes),
    )


# By model_type.
TOWERS: dict[str, Callable[[Any], TowerSpec]] = {
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "llava": _llava,
    "llava_next": _llava_next,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen2_vl": _qwen2_vl,
    "smolvlm": _idefics3,
}
