"""The registry of vision towers, by the `model_type` of the multimodal model."""

from collections.abc import Mapping
from typing import Any

from outrider_shard.models.vision import (
    gemma3,
    gemma4,
    idefics3,
    llava,
    pixtral,
    qwen2_vl,
    qwen3_vl,
)
from outrider_shard.models.vision.base import VisionTower

TOWERS: dict[str, type[VisionTower]] = {
    "gemma3": gemma3.Gemma3Tower,
    "gemma4": gemma4.Gemma4Tower,
    "gemma4_unified": gemma4.Gemma4UnifiedTower,
    "idefics3": idefics3.Idefics3Tower,
    "llava": llava.LlavaTower,
    "llava_next": llava.LlavaNextTower,
    "mistral3": pixtral.Mistral3Tower,
    "pixtral": pixtral.PixtralTower,
    "qwen2_5_vl": qwen2_vl.Qwen2_5_VLTower,
    "qwen2_vl": qwen2_vl.Qwen2VLTower,
    "qwen3_5": qwen3_vl.Qwen3_5Tower,
    "qwen3_5_moe": qwen3_vl.Qwen3_5Tower,
    "qwen3_vl": qwen3_vl.Qwen3VLTower,
    "qwen3_vl_moe": qwen3_vl.Qwen3VLTower,
    "qwen4": qwen3_vl.Qwen3_5Tower,
    "qwen4_exp": qwen3_vl.Qwen3_5Tower,
    "qwen4_moe": qwen3_vl.Qwen3_5Tower,
    "smolvlm": idefics3.Idefics3Tower,
}


def family_of(config: Mapping[str, Any]) -> str:
    """The key in `TOWERS` for this config.json. Pixtral is stored as a LLaVA."""
    model_type: str = config["model_type"]
    tower_type = (config.get("vision_config") or {}).get("model_type")
    return "pixtral" if (model_type, tower_type) == ("llava", "pixtral") else model_type
