"""Video for Qwen's models: pairs of frames in the video's own proportions, placed in time."""

from fractions import Fraction
from math import ceil
from typing import Any, ClassVar

import numpy as np
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from outrider_router.inputs.media.base import MediaTokens
from outrider_router.inputs.media.decoding import shrunk
from outrider_router.inputs.media.layouts import LOW_DETAIL_SIDE
from outrider_router.inputs.video.base import CLIP_MEAN, CLIP_STD, Sample, VideoLayout
from outrider_router.inputs.video.decoding import VideoFile
from outrider_router.scheduler.request import Grid


class Qwen2VLVideo(VideoLayout):
    """One run of tokens. Qwen2.5-VL's time positions count seconds, and Qwen2-VL's count tiles."""

    defaults: ClassVar = {
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
        "max_video_tokens": 128000,
    }
    _default_pixels = (128 * 28**2, 768 * 28**2)

    @property
    def framed(self) -> str:
        return self.token.join(self._frame)

    @property
    def max_tokens(self) -> int:
        return self._token_limit

    def _sample(self, video: VideoFile, low_detail: bool) -> Sample:
        group, side = self._info.tile_frames, self._info.token_pixels
        indices = self._indices(video, self._token_limit * group)
        tiles = ceil(len(indices) / group)
        own = shrunk(video.height, video.width, LOW_DETAIL_SIDE if low_detail else None)
        height, width = self._size(len(indices), *own)
        if tiles * height * width > self._token_limit * side**2:
            height, width = smart_resize(*own, side, 1, self._token_limit // tiles * side**2)
        return Sample(indices + indices[-1:] * (tiles * group - len(indices)), height, width)

    def _indices(self, video: VideoFile, most: int) -> list[int]:
        group, total = self._info.tile_frames, video.frame_count
        wanted = self._settings.num_frames
        count = round(wanted / group) * group if wanted else self._count_by_rate(video)
        count = max(min(count, total, most) // group * group, 1)
        return [index * total // count for index in range(count)]

    def _count_by_rate(self, video: VideoFile) -> int:
        own = self._settings
        return min(
            max(int(video.frame_count / video.fps * own.fps), own.min_frames), own.max_frames
        )

    def _size(self, frames: int, height: int, width: int) -> tuple[int, int]:
        (least, most), side = self._pixel_limits(), self._info.token_pixels
        if self._settings.cap_pixels_per_frame:
            total = int(self._settings.max_video_tokens * side**2 * 0.9)
            most = max(min(most, total * self._info.tile_frames // frames), int(least * 1.05))
        height, width = smart_resize(height, width, side, least, most)
        return height, width

    def _pixel_limits(self) -> tuple[int, int]:
        own, (least, most) = self._settings, self._default_pixels
        return (
            own.min_pixels or own.size.get("shortest_edge") or least,
            own.max_pixels or own.size.get("longest_edge") or most,
        )

    def _to_tokens(self, video: VideoFile, sample: Sample) -> MediaTokens:
        info, step = self._info, np.float32(1)
        if info.positions_per_second:  # in float32, which decides where a position is rounded down
            rate = len(sample.indices) / video.frame_count * video.fps
            step = np.float32(info.tile_frames / rate) * np.float32(info.positions_per_second)
        times = np.arange(len(sample.indices) // info.tile_frames, dtype=np.float32) * step
        rows, columns = sample.height // info.token_pixels, sample.width // info.token_pixels
        count = len(times) * rows * columns
        grid = Grid(rows, columns, tuple(map(int, times)))
        return MediaTokens(self.token * count, count, (grid,))


class Qwen3VLVideo(Qwen2VLVideo):
    """Each tile is placed as an image is, after its time as text. `size` bounds the whole video."""

    defaults: ClassVar = {}
    _default_pixels = (128 * 32**2, 768 * 32**2)

    @property
    def placeholder(self) -> str:
        return self.framed

    def _indices(self, video: VideoFile, most: int) -> list[int]:
        count = min(
            self._settings.num_frames or self._count_by_rate(video), video.frame_count, most
        )
        return [round(at) for at in np.linspace(0, video.frame_count - 1, count)]

    def _size(self, frames: int, height: int, width: int) -> tuple[int, int]:
        (least, most), side = self._pixel_limits(), self._info.token_pixels
        if self._settings.cap_pixels_per_frame:
            cap = self._settings.max_video_tokens * side**2
            most = max(min(cap, most // frames), int(least * 1.05)) * frames
        scale = max(side / min(height, width), 1)
        frames += -frames % self._info.tile_frames
        shares: tuple[Any, Any] = Fraction(least, frames), Fraction(most, frames)  # not rounded
        height, width = smart_resize(int(height * scale), int(width * scale), side, *shares)
        return height, width

    def _to_tokens(self, video: VideoFile, sample: Sample) -> MediaTokens:
        side = self._info.token_pixels
        grid = Grid(sample.height // side, sample.width // side)
        times = np.array(sample.indices).reshape(-1, self._info.tile_frames) / video.fps
        tile = (self.token * (grid.rows * grid.columns)).join(self._frame)
        text = "".join(f"<{(own[0] + own[-1]) / 2:.1f} seconds>{tile}" for own in times)
        return MediaTokens(text, len(times) * grid.rows * grid.columns, (grid,) * len(times))
