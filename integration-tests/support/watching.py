"""transformers' processors for video, which need torchvision and num2words, run without them.

Their own code runs, with stand-ins for the few functions that it calls from those two.
"""

import json
import shutil
import sys
from enum import Enum
from functools import cache
from importlib import import_module
from io import BytesIO
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from transformers import ProcessorMixin, image_processing_backends, video_processing_utils
from transformers.video_utils import read_video_pyav

from other_vision_models import OwnProcessor
from outrider_router.inputs.video.smolvlm import in_words
from pictures import Clip
from seeing import Processor

InterpolationMode = Enum("InterpolationMode", {kind.name: kind for kind in Image.Resampling})


def resize_by_torch(video, size, interpolation, antialias):
    """As torchvision does on a CPU."""
    frames = torch.nn.functional.interpolate(
        video.flatten(0, -4), size, mode=interpolation.name.lower(), antialias=antialias
    )
    return frames.view(*video.shape[:-2], *size)


def resize_by_pillow(video, size, interpolation, antialias):
    """The same filter with finer weights. A few values are rounded the other way."""
    frames = video.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(one).resize(size[::-1], interpolation.value) for one in frames]
    channels_first = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).contiguous()
    return channels_first.view(*video.shape[:-2], *size)


def _normalize(video, mean, std, inplace):
    return (video - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


_FUNCTIONAL = ModuleType("functional")
vars(_FUNCTIONAL).update(
    InterpolationMode=InterpolationMode, normalize=_normalize, grayscale_to_rgb=lambda video: video
)
# By model_type: the video processor and the whole one, each as its folder and its prefix.
_QWEN2, _QWEN3, _SMOL = ("qwen2_vl", "Qwen2VL"), ("qwen3_vl", "Qwen3VL"), ("smolvlm", "SmolVLM")
_CLASSES = {
    "idefics3": (_SMOL, _SMOL),
    "smolvlm": (_SMOL, _SMOL),
    "llava_onevision": (("llava_onevision", "LlavaOnevision"),) * 2,
    "qwen2_vl": (_QWEN2, _QWEN2),
    "qwen2_5_vl": (_QWEN2, ("qwen2_5_vl", "Qwen2_5_VL")),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), (_QWEN3, _QWEN3)),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), (_QWEN3, _QWEN3)),
}


@cache
def video_processor_class(model_type):
    folder, prefix = _CLASSES[model_type][0]
    package = ModuleType("torchvision")
    package.transforms = package.v2 = package
    package.functional = _FUNCTIONAL
    names = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
    stand_ins = dict.fromkeys(names, package) | {f"{names[-1]}.functional": _FUNCTIONAL}
    sys.modules.update(stand_ins)
    try:
        module = import_module(f"transformers.models.{folder}.video_processing_{folder}")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return getattr(module, f"{prefix}VideoProcessor")


def stand_ins(resize):
    """A context in which the video processors can be called."""
    _FUNCTIONAL.resize = resize
    video_processing_utils.tvF = _FUNCTIONAL
    return patch.multiple(
        image_processing_backends,
        create=True,
        tvF=_FUNCTIONAL,
        pil_torch_interpolation_mapping={mode.value: mode for mode in InterpolationMode},
        is_torchvision_greater_or_equal=lambda version: True,
    )


def decoded(video_processor, file):
    """The sampled frames, and their metadata."""
    return read_video_pyav(
        BytesIO(file), lambda metadata: np.asarray(video_processor.sample_frames(metadata))
    )


class VideoProcessor:
    """As `Processor`, for parts among which are videos. transformers decodes their files too."""

    def __init__(self, folder, resize=resize_by_pillow, **settings):
        model_type = json.loads((folder / "config.json").read_text())["model_type"]
        name, prefix = _CLASSES[model_type][1]
        module = import_module(f"transformers.models.{name}.processing_{name}")
        self._videos = video_processor_class(model_type).from_pretrained(folder)
        vars(self._videos).update(settings)
        self._resize, self._family, options = resize, name, {}
        self._image, self._video = "<image>", "<video>"
        images = OwnProcessor(folder).own if name == "llava_onevision" else Processor(folder).own
        if name == "smolvlm":
            module.num2words = in_words  # which has a test of its own
            options = {"image_seq_len": images.image_seq_len}
        elif name == "llava_onevision":
            names = ("num_image_tokens", "vision_feature_select_strategy", "vision_aspect_ratio")
            options = {key: getattr(images, key) for key in names}
        else:
            self._image, self._video = "<boi><image><eoi>", "<boi><video><eoi>"
        with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
            self.own = getattr(module, f"{prefix}Processor")(
                images.image_processor, images.tokenizer, self._videos, **options
            )

    def of_parts(self, parts):
        videos = [decoded(self._videos, part.file) for part in parts if isinstance(part, Clip)]
        images = [part for part in parts if isinstance(part, Image.Image)]
        text = "".join(
            one if isinstance(one, str) else self._video if isinstance(one, Clip) else self._image
            for one in parts
        )
        with stand_ins(self._resize):
            inputs = self.own(
                text=[text],
                images=images or None,
                videos=[frames for frames, _ in videos] or None,
                video_metadata=[metadata for _, metadata in videos] or None,
                do_sample_frames=False,
                return_tensors="pt",
            )
        inputs = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
        del inputs["attention_mask"]
        if (
            self._family == "smolvlm"
            and len(items := [p for p in parts if not isinstance(p, str)]) > 1
        ):
            # SmolVLM has one input for both kinds, in which its processor keeps only the videos.
            tiles = [self.of_parts([item])[1]["pixel_values"] for item in items]
            inputs = {"input_ids": inputs["input_ids"], "pixel_values": torch.cat(tiles, 1)}
        return inputs.pop("input_ids")[0].tolist(), inputs


def with_video(source, folder):
    """A copy of a tiny vision model, with settings and a token for video."""
    shutil.copytree(source, folder)

    def update(name, **changes):
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if _CLASSES[model_type][0] == _SMOL:
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        settings["video_sampling"] = {"fps": 1, "max_frames": 3, "video_size": settings["size"]}
    else:
        tokens = (folder / "tokenizer.json").read_text().replace("<global-img>", "<video>")
        (folder / "tokenizer.json").write_text(tokens)
        ids = {one["content"]: one["id"] for one in json.loads(tokens)["added_tokens"]}
        names = {
            "image": "<image>",
            "video": "<video>",
            "vision_start": "<boi>",
            "vision_end": "<eoi>",
        }
        update("config.json", video_token_id=ids["<video>"])
        update(
            "tokenizer_config.json",
            extra_special_tokens={f"{k}_token": v for k, v in names.items()},
        )
        most = 1200 if _CLASSES[model_type][0] == _QWEN2 else 12_000
        settings = {"patch_size": 4, "fps": 2, "size": {"shortest_edge": 256, "longest_edge": most}}
    if model_type == "llava_onevision":
        update("config.json", video_token_index=ids["<video>"])
        settings = {"num_frames": 11, "size": {"height": 16, "width": 16}}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings))
    return folder
