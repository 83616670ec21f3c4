"""LLaVA-OneVision's video, through transformers' `get_video_features`."""

from functools import partial
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.transformers.encoder import TransformersEncoder

_BATCH_FRAMES = 8  # the tower keeps every layer's output for a batch


class OnevisionEncoder(TransformersEncoder):
    """Frames do not see each other, so a video is encoded a few at a time."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, token_macs: int) -> None:
        super().__init__(source, dtype, token_macs)
        config = self._model.whole.config
        vision = config.vision_config
        self.info.video_token_id, self.info.tile_pixels = config.video_token_id, vision.image_size
        self.info.tile_tokens = ceil(vision.image_size // vision.patch_size / 2) ** 2

    def costs(self, item: pb.Media) -> list[int]:
        if item.modality != "video":
            return super().costs(item)
        frames, values = item.shape[0], prod(item.shape[1:])
        batches = (min(_BATCH_FRAMES, frames - at) for at in range(0, frames, _BATCH_FRAMES))
        return [cost for count in batches for cost in self._layer_costs(count * values)]

    def encode(self, item: pb.Media) -> Layerwise:
        if item.modality != "video":
            return (yield from super().encode(item))
        pieces = []
        for first in range(0, item.shape[0], _BATCH_FRAMES):
            pieces.append((yield from self._stepper.run(partial(self._features, item, first))))
        return torch.cat([*(piece[:-1] for piece in pieces), pieces[-1][-1:]])

    def largest(self, modality: str, tokens: int) -> pb.Media:
        if modality != "video":
            return super().largest(modality, tokens)
        side, ones = self.info.tile_pixels, [1] * 3
        shape = (max(tokens // self.info.tile_tokens, 1), 3, side, side)
        pixels = bytes(prod(shape))
        return pb.Media(modality=modality, pixels=pixels, shape=shape, scales=ones, offsets=ones)

    def _features(self, item: pb.Media, first: int) -> Tensor:
        """Those of a batch of frames, and then the one that ends a video."""
        model = self._model
        pixels = np.frombuffer(item.pixels, np.uint8).reshape(item.shape)[first:][:_BATCH_FRAMES]
        normalization = np.array([item.scales, item.offsets], np.float32)
        scales, offsets = upload(normalization, model.device)[:, :, None, None]
        frames = torch.addcmul(offsets, upload(pixels.copy(), model.device), scales)
        output = model.whole.get_video_features(frames.to(model.dtype)[None], return_dict=True)
        features: Tensor = output.pooler_output[0]
        return features
