"""The vision tower of Gemma 3: SigLIP, average pooling, a norm, and one linear layer."""

from math import isqrt
from typing import Any

from torch import Tensor

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.layers import ReplicatedLinear, apply_norm
from outrider_shard.models.vision.siglip import SiglipEncoder
from outrider_shard.weights.readers import Weights


class Gemma3Tower(VisionTower):
    """An image is one tile, whose tokens see each other in the decoder."""

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision, size = config.vision_config, config.vision_config.hidden_size
        merge_size = vision.image_size // vision.patch_size // isqrt(config.mm_tokens_per_image)
        self.encoder = SiglipEncoder(vision, build.at(prefix), merge_size)
        self.patch_size, self.info = vision.patch_size, self.encoder.info
        self.info.attends_both_ways = True
        self.info.frame_token_ids.extend([config.boi_token_index, config.eoi_token_index])
        build = build.at("model.multi_modal_projector")
        self.norm = RMSNorm(build.at("mm_soft_emb_norm"), size, vision.layer_norm_eps, offset=1)
        self.projector = _Projection(
            build, ["mm_input_projection_weight"], size, config.text_config.hidden_size, bias=False
        )
        self._token_shape, self._ops = (merge_size**2, size), build.ops

    def __call__(self, pixels: Tensor) -> Layerwise:
        x = yield from self.encoder(pixels)
        pooled = x.view(-1, *self._token_shape).mean(1)
        return self.projector(apply_norm(self.norm, pooled, self._ops))


class _Projection(ReplicatedLinear):
    """Stored as a bare tensor of [inputs, outputs]."""

    def read_matrix(self, weights: Weights, name: str) -> Tensor:
        return weights.read(name, self.weight.shape[::-1]).T
