"""Runs an audio tower on a clip, and tells the scheduler what each layer will cost."""

from math import ceil

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_proto.arrays import from_array, to_array
from outrider_shard.models.audio.base import AudioTower
from outrider_shard.models.vision.base import Layerwise

_MAX_LEAST_TOKENS = 512  # a tiny decoder waits for the host itself, so its size says nothing


class AudioEncoder:
    """A `MediaEncoder` for items whose tensor "clip" is what the tower takes."""

    def __init__(
        self, tower: AudioTower, feature_size: int, token_macs: int, least_macs: float
    ) -> None:
        """`token_macs` is what the decoder spends on a token, and a layer costs `least_macs`."""
        self.tower, self.feature_size = tower, feature_size
        self._token_macs, self._least_macs = (
            token_macs,
            min(least_macs, _MAX_LEAST_TOKENS * token_macs),
        )

    def costs(self, item: pb.Media) -> list[int]:
        shape = tuple(item.tensors["clip"].shape)
        if not (shape and shape[0]) or shape[1:] != self.tower.largest_shape(1)[1:]:
            raise ValueError(f"its clip has the shape {shape}")
        macs = self.tower.layer_macs(shape[0])
        return [ceil(max(count, self._least_macs) / self._token_macs) for count in macs]

    def encode(self, item: pb.Media) -> Layerwise:
        return self.tower(from_array(item.tensors["clip"]))

    def largest(self, modality: str, tokens: int) -> pb.Media:
        clip = np.zeros(self.tower.largest_shape(tokens), np.float32)
        return pb.Media(modality=modality, tensors={"clip": to_array(clip)})
