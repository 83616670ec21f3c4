"""The vision towers of Gemma 4: one tile of the picture's own shape, within a budget of tokens."""

from typing import Any

import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import LayerNorm, RMSNorm
from outrider_shard.models.vision import layers
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.models.vision.gemma4_layers import Gemma4VisionLayer
from outrider_shard.weights.readers import Weights

_MAX_SIDE_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes, in one line


class Gemma4Tower(VisionTower):
    """A token is the mean of a square of `pooling_kernel_size` patches a side."""

    prefixes = ("model.vision_tower",)
    first_weight = "patch_embedder.input_proj.weight"

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        self.info, vision, tower = _describe(config), config.vision_config, build.at(prefix)
        size, self._merge_size = vision.hidden_size, vision.pooling_kernel_size
        self.patch_size, embedder = vision.patch_size, tower.at("patch_embedder")
        _check_positions(vision.position_embedding_size // self._merge_size)
        self.input_proj = layers.ReplicatedLinear(
            embedder, ["input_proj"], 3 * self.patch_size**2, size, bias=False
        )
        self.positions = Parameter(
            embedder.name("position_embedding_table"), 2, vision.position_embedding_size, size
        )
        indices = range(vision.num_hidden_layers)
        self.layers = [Gemma4VisionLayer(vision, tower.at(f"encoder.layers.{i}")) for i in indices]
        names = ("std_bias", "std_scale") if vision.standardize else ()
        self.standardization = [Parameter(tower.name(name), size) for name in names]
        self.projector = _Projector(config, build.at("model.embed_vision"), size)
        count, theta = vision.head_dim // 4, vision.rope_parameters["rope_theta"]
        self._frequencies = 1 / theta ** (torch.arange(count, device=build.device) / count)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.positions.fill(self.positions.read(weights))
        for parameter in self.standardization:
            parameter.fill(parameter.read_exact(weights))

    def __call__(self, pixels: Tensor) -> Layerwise:
        places = layers.patch_coordinates(pixels, self.patch_size, self._merge_size).flip(1)  # x, y
        angles = (places[..., None] * self._frequencies).flatten(1)
        cos_sin, table = torch.cat([angles.cos(), angles.sin()], 1), self.positions.data
        x = self.input_proj(_to_patches(2 * pixels - 1, self.patch_size, self._merge_size))
        x += table[0, places[:, 0]] + table[1, places[:, 1]]
        for layer in self.layers:
            layer(x, cos_sin)
            yield
        size = x.shape[1]
        pooled = x.view(-1, self._merge_size**2, size).mean(1, dtype=torch.float32) * size**0.5
        if self.standardization:
            bias, scale = self.standardization
            pooled = (pooled - bias.data) * scale.data
        return self.projector(pooled.to(x.dtype))


class Gemma4UnifiedTower(VisionTower):
    """It has no transformer: a token is a linear layer's result for a square of pixels."""

    prefixes = ("model.vision_embedder", "model.embed_vision")
    first_weight = "patch_dense.weight"

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        self.info, vision, tower = _describe(config), config.vision_config, build.at(prefix)
        self.patch_size = self.info.token_pixels
        values, size = 3 * self.patch_size**2, vision.mm_embed_dim
        _check_positions(vision.mm_posemb_size)
        self.pixel_norm = LayerNorm(tower.at("patch_ln1"), values, 1e-5)
        self.dense = layers.ReplicatedLinear(tower, ["patch_dense"], values, size)
        self.patch_norm = LayerNorm(tower.at("patch_ln2"), size, 1e-5)
        self.positions = Parameter(tower.name("pos_embedding"), vision.mm_posemb_size, 2, size)
        self.position_norm = LayerNorm(tower.at("pos_norm"), size, 1e-5)
        outer = build.at("model.embed_vision")
        is_nested = tower.prefix == outer.prefix
        self.projector = _Projector(
            config, outer.at("multimodal_embedder") if is_nested else outer, size
        )

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.positions.fill(self.positions.read(weights))

    def __call__(self, pixels: Tensor) -> Layerwise:
        yield from ()
        rows, columns = layers.patch_coordinates(pixels, self.patch_size, 1).T
        x, table = self.pixel_norm(_to_patches(pixels, self.patch_size, 1)).x, self.positions.data
        x = self.patch_norm(self.dense(x)).x
        return self.projector(self.position_norm(x, table[columns, 0] + table[rows, 1]).x)


class _Projector(Module):
    """A norm without a weight, and a linear layer to the decoder's hidden size."""

    def __init__(self, config: Any, build: BuildContext, size: int) -> None:
        eps, outputs = config.vision_config.rms_norm_eps, config.text_config.hidden_size
        self.norm = RMSNorm(build.at("embedding_pre_projection_norm"), size, eps, weight_name=None)
        self.linear = layers.ReplicatedLinear(
            build, ["embedding_projection"], size, outputs, bias=False
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(self.norm.apply(x))


def _describe(config: Any) -> pb.VisionInfo:
    if (vision := config.vision_config) is None:
        raise UnsupportedError("config.json has no vision_config")
    check_positive(patch_size=vision.patch_size, pooling_kernel_size=vision.pooling_kernel_size)
    return pb.VisionInfo(
        token_pixels=vision.patch_size * vision.pooling_kernel_size,
        frame_token_ids=[config.boi_token_id, config.eoi_token_id],
        attends_both_ways=config.text_config.use_bidirectional_attention == "vision",
    )


def _check_positions(side_tokens: int) -> None:
    if side_tokens < _MAX_SIDE_TOKENS:
        raise UnsupportedError("its vision tower has too few position embeddings for a long image")


def _to_patches(pixels: Tensor, patch_size: int, merge_size: int) -> Tensor:
    """To [patches, a patch's values], with the colours of each pixel adjacent."""
    patches = layers.to_patches(pixels, patch_size, merge_size).flatten(0, 2)
    return patches.reshape(len(patches), 3, -1).mT.flatten(1)
