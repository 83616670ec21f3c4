"""What every vision architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, Module, Parameter

# It yields after each layer, so that decode steps can run in between, and returns its result.
Layerwise = Generator[None, None, Tensor]


class VisionTower(Module, ABC):
    """A vision encoder, and its projector to the decoder's hidden size.

    Constructing reads no checkpoint, and raises `UnsupportedError` for a config that we lack.
    """

    # The encoder's name in a checkpoint, as transformers' versions have had it.
    prefixes: tuple[str, ...] = ("model.vision_tower.vision_model", "model.vision_tower")
    first_weight = "embeddings.patch_embedding.weight"  # within it; shows which prefix is used

    patch_size: int  # in pixels
    info: pb.VisionInfo  # what the router needs to lay out an image's tokens
    image_newline: Parameter | None = None  # a learned feature, which `Image.order` can place

    @abstractmethod
    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        """`config` is that of the whole multimodal model, and `prefix` is one of `prefixes`."""

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Layerwise:
        """[tiles, 3, height, width] to [the tokens of all tiles, the decoder's hidden size]."""
