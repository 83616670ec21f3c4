"""Finds a model's video layout, and reads its settings."""

import logging
from pathlib import Path
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.tokenizer_files import read_config
from outrider_router.inputs.video.base import VideoLayout
from outrider_router.inputs.video.llava_onevision import LlavaOnevisionVideo
from outrider_router.inputs.video.qwen import Qwen2VLVideo, Qwen3VLVideo
from outrider_router.inputs.video.smolvlm import SmolVLMVideo
from outrider_runtime.config import OutriderConfig

log = logging.getLogger(__name__)

# By model_type.
VIDEO_LAYOUTS: dict[str, type[VideoLayout]] = {
    "idefics3": SmolVLMVideo,
    "llava_onevision": LlavaOnevisionVideo,
    "qwen2_5_vl": Qwen2VLVideo,
    "qwen2_vl": Qwen2VLVideo,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3VLVideo),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), Qwen3VLVideo),
    "smolvlm": SmolVLMVideo,
}


def load_for_video(
    info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
) -> VideoLayout | None:
    """Settings that do not fit cost the model its video, and not its images."""
    if info.family not in VIDEO_LAYOUTS or not config.multimodal.max_video_tokens:
        return None
    try:
        return VIDEO_LAYOUTS[info.family](info, _settings(folder), tokenizer, config.multimodal)
    except (ValueError, KeyError, TypeError) as error:
        log.warning("video is not served, because of the model's settings: %s", error)
        return None


def _settings(folder: Path) -> dict[str, Any]:
    """From the first place that has them, in transformers' order."""
    nested, own, shared = (
        read_config(path) if (path := folder / f"{name}_config.json").exists() else {}
        for name in ("processor", "video_preprocessor", "preprocessor")
    )
    return nested.get("video_processor") or own or shared or nested.get("image_processor") or {}
