"""The registry of vision towers, by the `model_type` of the multimodal model."""

from outrider_shard.models.vision import gemma3, idefics3, llava, qwen2_vl, qwen3_vl
from outrider_shard.models.vision.base import VisionTower

TOWERS: dict[str, type[VisionTower]] = {
    "gemma3": gemma3.Gemma3Tower,
    "idefics3": idefics3.Idefics3Tower,
    "llava": llava.LlavaTower,
    "llava_next": llava.LlavaNextTower,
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
