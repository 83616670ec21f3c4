"""Video for SmolVLM: each frame is an image of one tile, after its time as text."""

from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.media.base import MediaTokens
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.video.base import Sample, VideoLayout
from outrider_router.inputs.video.decoding import VideoFile
from outrider_runtime.config import MultimodalConfig

_FENCE = "<fake_token_around_image>"
_SKIPPED_SECONDS = 1  # at each end of a long video
_DEFAULT_SIDE, _MAX_SIDE = 1456, 4096
_MAX_FRAMES = 999  # as far as `in_words` counts
_UNITS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class SmolVLMVideo(VideoLayout):
    """The words around the frames are those that the model was trained on."""

    defaults: ClassVar = {"resample": Image.Resampling.LANCZOS.value, "fps": 1, "num_frames": 64}

    def __init__(
        self,
        info: pb.VisionInfo,
        settings: dict[str, Any],
        tokenizer: ModelTokenizer,
        limits: MultimodalConfig,
    ) -> None:
        if sampling := settings.get("video_sampling"):
            rates = {"fps": sampling["fps"], "num_frames": sampling["max_frames"]}
            settings = {"size": sampling.get("video_size")} | settings | rates
        super().__init__(info, settings, tokenizer, limits)
        most = min(self._settings.num_frames or 1, self._token_limit // info.tile_tokens)
        self._max_frames = min(max(most, 1), _MAX_FRAMES)

    @property
    def placeholder(self) -> str:
        return "<video>"

    @property
    def max_tokens(self) -> int:
        return self._max_frames * self._info.tile_tokens

    def _sample(self, video: VideoFile, low_detail: bool) -> Sample:
        rate, total = self._settings.fps, video.frame_count
        first, last = 0, total - 1
        if video.seconds - 2 * _SKIPPED_SECONDS > self._max_frames * rate:
            skipped = _SKIPPED_SECONDS * video.fps
            if int(skipped) < (end := min(int(total - skipped), last)):
                first, last = int(skipped), end
        count = max(min(round(rate * video.seconds), self._max_frames), 1)
        indices = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        return Sample(indices, self._info.tile_pixels, self._info.tile_pixels)

    def _resized(self, image: Image.Image, sample: Sample) -> Image.Image:
        """First in its own proportions, as an image is before it is cut into tiles."""
        side = min(self._settings.size.get("longest_edge") or _DEFAULT_SIDE, _MAX_SIDE)
        ratio = image.width / image.height
        other = int(side / ratio if ratio >= 1 else side * ratio)
        other = max(other + other % 2, 1)
        size = (side, other) if ratio >= 1 else (other, side)
        return super()._resized(image.resize(size, self._settings.resample), sample)

    def _to_tokens(self, video: VideoFile, sample: Sample) -> MediaTokens:
        count, tile = len(sample.indices), self.token * self._info.tile_tokens
        lines = [
            f"You are provided the following series of {in_words(count)} frames from a "
            f"{timedelta(seconds=int(video.seconds))} [H:MM:SS] video.\n"
        ]
        for index in sample.indices:
            minutes, seconds = divmod(int(index / video.fps), 60)
            lines.append(f"Frame from {minutes:02}:{seconds:02}:{_FENCE}<global-img>{tile}{_FENCE}")
        return MediaTokens("\n".join(lines) + "\n\n", count * self._info.tile_tokens)


def in_words(number: int) -> str:
    """As num2words writes it, below a thousand."""
    if number >= 100:
        rest = f" and {in_words(number % 100)}" if number % 100 else ""
        return f"{_UNITS[number // 100]} hundred{rest}"
    if number >= len(_UNITS):
        return _TENS[number // 10 - 2] + (f"-{_UNITS[number % 10]}" if number % 10 else "")
    return _UNITS[number]
