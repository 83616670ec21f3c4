"""Video for LLaVA-OneVision: a fixed number of frames, each a pooled tile, with no times."""

from typing import ClassVar

from outrider_router.inputs.media.base import MediaTokens
from outrider_router.inputs.video.base import CLIP_MEAN, CLIP_STD, Sample, VideoLayout
from outrider_router.inputs.video.decoding import VideoFile


class LlavaOnevisionVideo(VideoLayout):
    """One more token ends the video."""

    defaults: ClassVar = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "num_frames": 32}

    @property
    def max_tokens(self) -> int:
        return self._max_frames * self._info.tile_tokens + 1

    @property
    def _max_frames(self) -> int:
        fitting = (self._token_limit - 1) // self._info.tile_tokens
        return max(min(self._settings.num_frames or 1, fitting), 1)

    def _sample(self, video: VideoFile, low_detail: bool) -> Sample:
        count, side = min(self._max_frames, video.frame_count), self._info.tile_pixels
        return Sample([at * video.frame_count // count for at in range(count)], side, side)

    def _to_tokens(self, video: VideoFile, sample: Sample) -> MediaTokens:
        count = len(sample.indices) * self._info.tile_tokens + 1
        return MediaTokens(self.token * count, count)
