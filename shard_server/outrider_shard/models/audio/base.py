"""What every audio architecture implements."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.weights.readers import Checkpoint

Clip = NDArray[np.float32]  # as the router's layout prepares it: samples, or a spectrogram


class AudioTower(Module, ABC):
    """An audio encoder, and its projector to the decoder's hidden size. Every rank has it all.

    Constructing reads no checkpoint, and raises `UnsupportedError` for a config that we lack.
    """

    first_weight: str  # a checkpoint without it has no tower
    info: pb.AudioInfo  # what the router needs to lay out a clip's tokens

    @abstractmethod
    def __init__(self, config: Any, build: BuildContext) -> None:
        """`config` is that of the whole multimodal model."""

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises `UnsupportedError` for weights that it cannot load."""

    @abstractmethod
    def largest_shape(self, tokens: int) -> tuple[int, ...]:
        """Of a clip that takes as much memory as any of up to so many tokens."""

    @abstractmethod
    def layer_macs(self, length: int) -> list[int]:
        """The multiply-adds before each yield, for a clip of this length."""

    @abstractmethod
    def __call__(self, clip: Clip) -> Layerwise:
        """Gives [the clip's tokens, the decoder's hidden size]."""
