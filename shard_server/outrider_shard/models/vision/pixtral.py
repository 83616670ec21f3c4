"""The vision towers of Pixtral and Mistral 3: one tile of any size, with two-dimensional RoPE."""

from typing import Any

import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision import layers
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.llava import feature_layers, make_projector

_EPS = 1e-5


class PixtralTower(VisionTower):
    """In LLaVA. A token is a patch, as the layers in `vision_feature_layer` leave it."""

    prefixes = ("model.vision_tower",)
    first_weight = "patch_conv.weight"
    _merge_size = 1

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision, tower = config.vision_config, build.at(prefix)
        require(vision, "model_type", "pixtral")
        require(vision, "num_channels", 3)
        if config.model_type == "llava":
            require(config, "vision_feature_select_strategy", "full")
        size, patch = vision.hidden_size, vision.patch_size
        check_positive(patch_size=patch, spatial_merge_size=self._merge_size)
        self.patch_size, self.info = patch, pb.VisionInfo(token_pixels=patch * self._merge_size)
        self.patch_conv = layers.PatchEmbedding(
            tower, "patch_conv", (patch, patch), size, bias=False
        )
        self.input_norm = RMSNorm(tower.at("ln_pre"), size, _EPS)
        self._feature_layers = feature_layers(config)
        indices = range(max(self._feature_layers))
        self.blocks = [_block(vision, tower.at(f"transformer.layers.{index}")) for index in indices]
        self.projector = make_projector(config, build)
        count, theta = vision.head_dim // 2, vision.rope_parameters["rope_theta"]
        frequencies = 1 / theta ** (torch.arange(count, device=build.device) / count)
        self._frequencies = frequencies.view(-1, 2).T  # rows and columns take turns at them

    def __call__(self, pixels: Tensor) -> Layerwise:
        return self.projector((yield from self._encode(pixels)))

    def _encode(self, pixels: Tensor) -> Layerwise:
        """To [patches, features], with the patches of each token adjacent."""
        places = layers.patch_coordinates(pixels, self.patch_size, self._merge_size)
        angles = (places[..., None] * self._frequencies).flatten(1)[:, None]
        rotations = torch.complex(angles.cos(), angles.sin())
        patches = layers.to_patches(pixels, self.patch_size, self._merge_size).flatten(0, 2)
        x, earlier = self.input_norm.apply(self.patch_conv(patches)), {}
        for index, block in enumerate(self.blocks):
            if index in self._feature_layers:
                earlier[index] = x.clone()
            block(x, [layers.Segments(1, len(x))], rotations)
            yield
        return torch.cat([earlier.get(index, x) for index in self._feature_layers], 1)


class Mistral3Tower(PixtralTower):
    """A token is a square of `spatial_merge_size` patches a side, merged by a linear layer."""

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        self._merge_size, size = config.spatial_merge_size, config.vision_config.hidden_size
        super().__init__(config, build, prefix)
        if len(self._feature_layers) > 1:
            raise UnsupportedError("config.json has several layers in vision_feature_layer")
        build = build.at("model.multi_modal_projector")
        self.norm = RMSNorm(build.at("norm"), size, config.text_config.rms_norm_eps)
        self.merger = layers.ReplicatedLinear(
            build, ["patch_merger.merging_layer"], size * self._merge_size**2, size, bias=False
        )

    def __call__(self, pixels: Tensor) -> Layerwise:
        x = self.norm.apply((yield from self._encode(pixels)))
        by_channel = x.view(-1, self._merge_size**2, x.shape[1]).mT
        return self.projector(self.merger(by_channel.flatten(1)))


def _block(config: Any, build: BuildContext) -> layers.VisionBlock:
    size, heads = config.hidden_size, config.num_attention_heads
    norms = [RMSNorm(build.at(name), size, _EPS) for name in ("attention_norm", "ffn_norm")]
    qkv = ("q_proj", "k_proj", "v_proj")
    attention = layers.VisionAttention(
        build.at("attention"), size, heads, qkv, "o_proj", rope=True, bias=False
    )
    require(config, "hidden_act", "silu", "gelu")
    mlp = layers.VisionMLP(
        build.at("feed_forward"),
        (size, config.intermediate_size, size),
        "swiglu" if config.hidden_act == "silu" else "geglu",
        ["gate_proj", "up_proj"],
        "down_proj",
        bias=False,
    )
    return layers.VisionBlock(build, norms, attention, mlp)
