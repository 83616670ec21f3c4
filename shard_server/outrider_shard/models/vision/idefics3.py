"""The vision tower of Idefics3 and SmolVLM: SigLIP, a pixel shuffle, and one linear layer."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.module import BuildContext
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.layers import ReplicatedLinear
from outrider_shard.models.vision.siglip import SiglipEncoder


class Idefics3Tower(VisionTower):
    """A token is a square of `scale_factor` patches a side, concatenated."""

    prefixes = ("model.vision_model",)

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision, name = config.vision_config, "model.connector.modality_projection.proj"
        self.encoder = SiglipEncoder(vision, build.at(prefix), config.scale_factor)
        self.patch_size, self.info = vision.patch_size, self.encoder.info
        self.info.video_token_id = config.image_token_id  # a frame is an image of one tile
        self._token_size = vision.hidden_size * config.scale_factor**2
        output_size = config.text_config.hidden_size
        self.projector = ReplicatedLinear(build, [name], self._token_size, output_size, bias=False)

    def __call__(self, pixels: Tensor) -> Layerwise:
        x = yield from self.encoder(pixels)
        return self.projector(x.view(-1, self._token_size))
