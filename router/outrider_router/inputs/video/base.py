"""What the families' ways to take a video have in common."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import VideoError
from outrider_router.inputs.media.base import MediaLayout, MediaTokens
from outrider_router.inputs.media.layouts import Pixels
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.video.decoding import VideoFile
from outrider_router.scheduler.request import MediaItem
from outrider_runtime.config import MultimodalConfig

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=2**53)]


class VideoSettings(msgspec.Struct):
    """Those of transformers' video processors. Its own classes cannot be used without torch."""

    fps: _Positive = 2
    num_frames: _Count | None = None
    min_frames: _Count = 4
    max_frames: _Count = 768
    size: dict[str, Annotated[int, msgspec.Meta(ge=0)] | None] = {}
    min_pixels: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_pixels: _Count | None = None
    cap_pixels_per_frame: bool = False
    max_video_tokens: _Count = 768
    do_resize: bool = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: _Positive | list[_Positive] = 0.5


class Sample(NamedTuple):
    """The frames of a video that the model gets, and their size."""

    indices: list[int]
    height: int
    width: int


class VideoLayout(MediaLayout):
    """How a family samples a video's frames, resizes them, and writes them as tokens."""

    defaults: ClassVar[dict[str, object]] = {}  # where they are not those of `VideoSettings`

    def __init__(
        self,
        info: pb.VisionInfo,
        settings: dict[str, object],
        tokenizer: ModelTokenizer,
        limits: MultimodalConfig,
    ) -> None:
        """Raises `ValueError` for settings that do not fit."""
        given = {key: value for key, value in settings.items() if value is not None}
        own = self._settings = msgspec.convert(self.defaults | given, VideoSettings)
        if not own.do_resize:
            raise ValueError("do_resize must be true")
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        self._scales = np.ones(3) * (own.rescale_factor if own.do_rescale else 1) / std
        self._offsets = -np.ones(3) * mean / std
        self._info, self._max_seconds = info, limits.max_video_seconds
        self._token_limit = min(limits.max_video_tokens, limits.image_cache_tokens)
        self.token_id = info.video_token_id
        self.token, *self._frame = map(
            tokenizer.whole_token, (info.video_token_id, *info.frame_token_ids)
        )

    def read(self, file: bytes, low_detail: bool) -> MediaTokens:
        video = VideoFile(file, self._max_seconds)
        sample = self._sample(video, low_detail)
        video.check_cost(sample.indices)
        tokens = self._to_tokens(video, sample)
        if tokens.token_count > self._token_limit:
            raise VideoError(
                f"it takes at least {tokens.token_count} tokens, and the limit is "
                f"{self._token_limit} (--max-video-tokens)"
            )
        return tokens

    def prepare(self, item: MediaItem) -> pb.Media:
        video = VideoFile(item.file, self._max_seconds)
        sample = self._sample(video, item.low_detail)
        frames = video.frames(sample.indices, lambda image: self._resized(image, sample))
        group = self._info.tile_frames or 1
        tiles = np.empty((len(frames) // group, 3, group, sample.height, sample.width), np.uint8)
        while frames:
            frame = np.asarray(frames.pop()).transpose(2, 0, 1)
            tiles[len(frames) // group, :, len(frames) % group] = frame
        return self._media(tiles.reshape(len(tiles), -1, sample.height, sample.width))

    @abstractmethod
    def _sample(self, video: VideoFile, low_detail: bool) -> Sample:
        """Its frames fill whole tiles."""

    @abstractmethod
    def _to_tokens(self, video: VideoFile, sample: Sample) -> MediaTokens: ...

    def _resized(self, image: Image.Image, sample: Sample) -> Image.Image:
        return image.resize((sample.width, sample.height), self._settings.resample)

    def _media(self, tiles: Pixels) -> pb.Media:
        group = tiles.shape[1] // 3
        return pb.Media(
            pixels=tiles.tobytes(),
            shape=tiles.shape,
            scales=self._scales.repeat(group),
            offsets=self._offsets.repeat(group),
        )
