"""The one vision tower. A `TowerSpec` says how it is put together."""

from collections.abc import Generator, Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.vision.layer import TowerLayer
from outrider_shard.models.vision.parts import TowerLoader
from outrider_shard.models.vision.patches import Patches
from outrider_shard.models.vision.projector import Projector

# Tiles go through the layers together up to this many patches. A CPU gains nothing by it.
GPU_BATCH_PATCHES = 16384
_GPU_LAUNCH_PRODUCTS = 5e10  # what a GPU could have done while the host launches a layer
_MOST_LAUNCH_TOKENS = 512  # a tiny decoder waits for the host itself, so its products say nothing


class Tower:
    """It works in stages of one layer, so that the steps of running streams can come between."""

    def __init__(
        self, loader: TowerLoader, prefix: str, hidden_size: int, layer_weight_count: int
    ) -> None:
        self.spec = spec = loader.spec
        self.output_width = hidden_size
        self._token_products = layer_weight_count
        self._weights = loader.weights
        self._projector = Projector(loader, hidden_size)
        loader = loader.within(prefix)
        self._patches = Patches(loader)
        self._layers = [
            TowerLayer(loader.within(f"{spec.names.layers}.{i}"), has_window=self._has_window(i))
            for i in range(spec.layer_count)
        ]
        self._norm = loader.load_norm(spec.names.last_norm) if spec.names.last_norm else None

    def stage_work(self, shape: Sequence[int]) -> list[int]:
        """For pixels of this shape: how many of a prompt's tokens take as many multiplications."""
        spec, tiles, patches = self.spec, shape[0], self._tile_patches(shape)
        weights = spec.width * (4 * spec.width + (1 + len(spec.names.mlp_input)) * spec.mlp_width)
        window = ((spec.window_tokens or 0) * spec.token_patches) ** 2
        keys = [window if self._has_window(i) else patches for i in range(spec.layer_count)]
        launch = min(_GPU_LAUNCH_PRODUCTS, _MOST_LAUNCH_TOKENS * self._token_products)
        least = launch if self._weights.device.type == "cuda" else 1
        batch = self._batch_tiles(shape)
        products = [
            min(batch, tiles - first) * patches * (weights + 2 * spec.width * count)
            for first in range(0, tiles, batch)
            for count in keys
        ]
        return [ceil(max(count, least) / self._token_products) for count in products] or [1]

    def encode(self, image: pb.Image) -> Generator[None, None, Tensor]:
        """Yields after each stage, and gives the features of the image's tokens."""
        device = self._weights.device
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.shape)
        shifts = np.array([image.scales, image.offsets], np.float32)
        scales, offsets = upload(shifts, device)[:, :, None, None]
        features, batch = [], self._batch_tiles(image.shape)
        for first in range(0, len(pixels), batch):
            tiles = torch.addcmul(offsets, upload(pixels[first:][:batch].copy(), device), scales)
            features.append((yield from self._encode_tiles(tiles.to(self._weights.dtype))))
        if self._projector.line_end is not None:
            features.append(self._projector.line_end[None])
        every = torch.cat(features)
        return every[upload(np.array(image.order, np.int64), device)] if image.order else every

    def _encode_tiles(self, tiles: Tensor) -> Generator[None, None, Tensor]:
        spec, count = self.spec, len(tiles)
        x, arrangement = self._patches(tiles)
        del tiles
        earlier = {}
        for index, layer in enumerate(self._layers):
            if index in spec.outputs_after:
                earlier[index] = x.clone()
            layer(x, arrangement)
            yield
        x = torch.cat([earlier.get(index, x) for index in spec.outputs_after], 1)
        if spec.names.class_token and not spec.keeps_class_token:
            x = x.unflatten(0, (count, -1))[:, 1:].flatten(0, 1)
        features = self._projector(self._norm(x) if self._norm else x)
        return features if arrangement.token_places is None else features[arrangement.token_places]

    def _has_window(self, layer: int) -> bool:
        return self.spec.window_tokens is not None and layer not in self.spec.layers_without_window

    def _tile_patches(self, shape: Sequence[int]) -> int:
        return (shape[2] // self.spec.patch_pixels) * (shape[3] // self.spec.patch_pixels)

    def _batch_tiles(self, shape: Sequence[int]) -> int:
        most = GPU_BATCH_PATCHES if self._weights.device.type == "cuda" else 0
        return max(most // self._tile_patches(shape), 1)
