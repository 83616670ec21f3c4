"""The registry of vision towers, by the `model_type` of the multimodal model."""

from outrider_shard.models.vision import gemma3, idefics3, llava, qwen2_vl
from outrider_shard.models.vision.base import VisionTower

TOWERS: dict[str, type[VisionTower]] = {
    "gemma3": gemma3.Gemma3Tower,
    "idefics3": idefics3.Idefics3Tower,
    "llava": llava.LlavaTower,
    "llava_next": llava.LlavaNextTower,
    "qwen2_5_vl": qwen2_vl.Qwen2_5_VLTower,
    "qwen2_vl": qwen2_vl.Qwen2VLTower,
    "smolvlm": idefics3.Idefics3Tower,
}
