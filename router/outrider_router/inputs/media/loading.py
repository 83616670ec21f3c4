"""Reads a model's media settings, and tries them before any request does."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
from PIL import Image

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.media import decoding
from outrider_router.inputs.media.audio_layouts import load_audio_layout
from outrider_router.inputs.media.base import MediaLayout
from outrider_router.inputs.media.layouts import LAYOUTS, ImageLayout
from outrider_router.inputs.media.processor_layout import ProcessorLayout
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.tokenizer_files import read_config
from outrider_router.inputs.video.loading import load_for_video
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.folders import image_processor_file

_TRIAL_HEIGHT, _TRIAL_WIDTH = 47, 67  # primes, so that every family must resize it
_EMBEDDERS = {"clip": ImageLayout, "siglip": ImageLayout}

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=2**53)]
_Finite = Annotated[float, msgspec.Meta(gt=-(2**53), lt=2**53)]


class _ProcessorSettings(msgspec.Struct):
    """transformers would misread a bad value of these, or fail without naming the key."""

    do_normalize: bool | None = None
    do_rescale: bool | None = None
    do_resize: bool | None = None
    image_mean: _Finite | list[_Finite] | None = None
    image_std: _Positive | list[_Positive] | None = None
    rescale_factor: _Positive | None = None
    resample: int | None = None
    min_pixels: Annotated[float, msgspec.Meta(ge=0)] | None = None
    max_pixels: _Positive | None = None
    patch_size: _Count | dict[str, _Count] | None = None
    merge_size: _Count | None = None
    pooling_kernel_size: _Count | None = None


def load_layout(info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer) -> ImageLayout:
    if (path := image_processor_file(folder)) is None:
        raise StartupError(f"{folder} has no preprocessor_config.json, which the shard's has")
    whole = read_config(path)
    settings = whole.get("image_processor", whole)
    try:
        msgspec.convert(settings, _ProcessorSettings)
        layout = (LAYOUTS | _EMBEDDERS)[info.family](info, settings, tokenizer)
        layout.to_tokens(_TRIAL_HEIGHT, _TRIAL_WIDTH)
        layout.media(Image.new("RGB", (_TRIAL_WIDTH, _TRIAL_HEIGHT)))
    except Exception as error:  # transformers raises many types
        raise StartupError(f"cannot prepare images as {path} says: {error}") from error
    return layout


def _load_for_images(
    info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
) -> MediaLayout:
    decoding.limit_pixels(config.multimodal.max_image_pixels)
    if info.HasField("processor"):
        return ProcessorLayout(info, folder, tokenizer, config.multimodal)
    return load_layout(info, folder, tokenizer)


# By modality. One is called if the shard has that modality's token, and may still decline.
LOADERS: dict[
    str, Callable[[pb.VisionInfo, Path, ModelTokenizer, OutriderConfig], MediaLayout | None]
] = {
    "audio": load_audio_layout,
    "image": _load_for_images,
    "video": load_for_video,
}


def load_layouts(
    info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
) -> dict[str, MediaLayout]:
    """By modality, for those that the model takes."""
    present = {field.name for field, _ in info.ListFields()}
    return {
        modality: layout
        for modality, load in LOADERS.items()
        if f"{modality}_token_id" in present and (layout := load(info, folder, tokenizer, config))
    }
