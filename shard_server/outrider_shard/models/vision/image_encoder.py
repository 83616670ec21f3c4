"""Runs a vision tower on an image, and tells the scheduler what each layer will cost."""

from collections.abc import Sequence
from math import ceil, isqrt, prod

import numpy as np
import torch

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.layers import TowerLayer

# Tiles go through the layers together up to this many patches. A CPU gains nothing by it.
GPU_BATCH_PATCHES = 16384
_GPU_LAUNCH_MACS = 5e10  # multiply-adds that a GPU could have done while the host launches a layer
_MAX_LAUNCH_TOKENS = 512  # a tiny decoder waits for the host itself, so its size says nothing


class ImageEncoder:
    """Encodes a layer at a time, so that the steps of running requests can come in between."""

    def __init__(
        self, tower: VisionTower, build: BuildContext, feature_size: int, token_macs: int
    ) -> None:
        """`token_macs` is how many multiply-adds the decoder spends on a token."""
        self.tower, self.feature_size = tower, feature_size
        self._device, self._dtype, self._token_macs = build.device, build.dtype, token_macs
        self._blocks = [
            (block, sum(prod(one.shape) for _, one in block.named_parameters() if one.shape[1:]))
            for block in tower.modules()
            if isinstance(block, TowerLayer)
        ]

    def costs(self, item: pb.Media) -> list[int]:
        if len(item.shape) != 4 or not 0 < prod(item.shape) == len(item.pixels):
            raise ValueError(f"its pixels do not have the shape {item.shape}")
        return self.layer_costs(item.shape)

    def largest(self, modality: str, tokens: int) -> pb.Media:
        info = self.tower.info
        channels = 3 * (max(info.tile_frames, 1) if modality == "video" else 1)
        ones = [1] * channels
        if info.tile_pixels:
            shape = (-(-tokens // info.tile_tokens), 3, info.tile_pixels, info.tile_pixels)
        else:
            edge_pixels = (isqrt(tokens - 1) + 1) * info.token_pixels
            shape = (1, channels, edge_pixels, edge_pixels)
        pixels = bytes(prod(shape))
        return pb.Media(modality=modality, pixels=pixels, shape=shape, scales=ones, offsets=ones)

    def layer_costs(self, shape: Sequence[int]) -> list[int]:
        """What `encode` spends before each yield on pixels of this shape, in prompt tokens."""
        tiles, patches, batch = shape[0], self._tile_patches(shape), self._batch_tiles(shape)
        launch = min(_GPU_LAUNCH_MACS, _MAX_LAUNCH_TOKENS * self._token_macs)
        least = launch if self._device.type == "cuda" else 1
        tile_macs = [
            patches * (weight_count + 2 * block.attention_size * (block.window_patches or patches))
            for block, weight_count in self._blocks
        ]
        macs = [min(batch, tiles - at) * one for at in range(0, tiles, batch) for one in tile_macs]
        return [ceil(max(count, least) / self._token_macs) for count in macs] or [1]

    def encode(self, item: pb.Media) -> Layerwise:
        """Returns the features of the image's tokens."""
        device = self._device
        pixels = np.frombuffer(item.pixels, np.uint8).reshape(item.shape)
        normalization = np.array([item.scales, item.offsets], np.float32)
        scales, offsets = upload(normalization, device)[:, :, None, None]
        features, batch = [], self._batch_tiles(item.shape)
        for first in range(0, len(pixels), batch):
            tiles = torch.addcmul(offsets, upload(pixels[first:][:batch].copy(), device), scales)
            tiles = tiles.to(self._dtype)
            features.append((yield from self.tower(tiles)))
        if self.tower.image_newline:
            features.append(self.tower.image_newline.data[None])
        joined = torch.cat(features)
        return joined[upload(np.array(item.order, np.int64), device)] if item.order else joined

    def _tile_patches(self, shape: Sequence[int]) -> int:
        return (shape[2] // self.tower.patch_size) * (shape[3] // self.tower.patch_size)

    def _batch_tiles(self, shape: Sequence[int]) -> int:
        is_batched = self._device.type == "cuda" and self.tower.takes_batches
        limit = GPU_BATCH_PATCHES if is_batched else 0
        return max(limit // self._tile_patches(shape), 1)
