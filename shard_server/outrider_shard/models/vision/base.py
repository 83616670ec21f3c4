"""What every vision architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, Protocol

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, Module, Parameter

# It yields after each layer, so that decode steps can run in between, and returns its result.
Layerwise = Generator[None, None, Tensor]


class MediaEncoder(Protocol):
    """Turns a decoded item into a feature for each of its tokens."""

    # At least the decoder's hidden size. The columns after those are for its later layers.
    feature_size: int

    def costs(self, item: pb.Media) -> list[int]:
        """What `encode` spends before each yield, in prompt tokens. Any thread may call this."""

    def encode(self, item: pb.Media) -> Layerwise:
        """Returns [the item's tokens, `feature_size`]."""

    def largest(self, modality: str, tokens: int) -> pb.Media:
        """A blank item that takes as much memory as any of up to `tokens`, for the warm-up."""


class ByModality:
    """A `MediaEncoder` that hands each item to that of its modality."""

    def __init__(self, encoders: dict[str, MediaEncoder]) -> None:
        self.encoders = encoders
        (self.feature_size,) = {encoder.feature_size for encoder in encoders.values()}

    def costs(self, item: pb.Media) -> list[int]:
        return self.encoders[item.modality].costs(item)

    def encode(self, item: pb.Media) -> Layerwise:
        return self.encoders[item.modality].encode(item)

    def largest(self, modality: str, tokens: int) -> pb.Media:
        return self.encoders[modality].largest(modality, tokens)


class VisionTower(Module, ABC):
    """A vision encoder, and its projector to the decoder's hidden size.

    Constructing reads no checkpoint, and raises `UnsupportedError` for a config that we lack.
    """

    # The encoder's name in a checkpoint, as transformers' versions have had it.
    prefixes: tuple[str, ...] = ("model.vision_tower.vision_model", "model.vision_tower")
    first_weight = "embeddings.patch_embedding.weight"  # within it; shows which prefix is used

    takes_batches = True  # of tiles; if not, it is called with one at a time
    patch_size: int  # in pixels
    info: pb.VisionInfo  # what the router needs to lay out an image's tokens
    features_per_token = 1  # side by side; any after the first are for the decoder's layers
    image_newline: Parameter | None = None  # a learned feature, which `Image.order` can place

    @abstractmethod
    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        """`config` is that of the whole multimodal model, and `prefix` is one of `prefixes`."""

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Layerwise:
        """[tiles, 3, height, width] to [the tokens of all tiles, the decoder's hidden size]."""
