"""The SigLIP and CLIP encoders, which several towers share: square tiles, learned positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision import layers
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.weights.readers import Weights


class SiglipEncoder(Module):
    """Gives [tiles, patches, features], with the patches of each token adjacent."""

    has_class_token = False  # before a tile's patches

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        merge_size: int = 1,
        feature_layers: Sequence[int] = (),
    ) -> None:
        """`merge_size` is the side of the square of patches that makes one token.

        Its output is the hidden states after `feature_layers` layers, side by side; without those,
        the last one after the final norm.
        """
        require(config, "num_channels", 3)
        size, patch, tile = config.hidden_size, config.patch_size, config.image_size
        check_positive(patch_size=patch, image_size=tile, merge_size=merge_size)
        if (side := tile // patch) % merge_size:
            raise ValueError("its tiles do not divide into tokens")
        self.info = pb.VisionInfo(
            tile_pixels=tile, tile_tokens=(side // merge_size) ** 2, token_pixels=patch * merge_size
        )
        self._patch_size, self._side, self._merge_size = patch, side, merge_size
        self._feature_layers = feature_layers or [config.num_hidden_layers]
        self.patch_embedding = layers.PatchEmbedding(
            build, "embeddings.patch_embedding", (patch, patch), size, bias=not self.has_class_token
        )
        self.position_embedding = Parameter(
            build.name("embeddings.position_embedding.weight"), self.has_class_token + side**2, size
        )
        indices = range(max(self._feature_layers))
        self.layers = [_block(config, build.at(f"encoder.layers.{index}")) for index in indices]
        self.norm = None if feature_layers else _layer_norm(config, build, "post_layernorm")

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        stored = self.position_embedding.read(weights)[int(self.has_class_token) :]
        grid = stored.view(1, self._side, self._side, -1)
        self.position_embedding.fill(layers.group_by_token(grid, self._merge_size).view_as(stored))

    def embed(self, pixels: Tensor) -> Tensor:
        """[tiles, 3, height, width] to [tiles, patches, hidden_size]."""
        patches = layers.to_patches(pixels, self._patch_size, self._merge_size).flatten(0, 2)
        x: Tensor = self.patch_embedding(patches).unflatten(0, (len(pixels), -1))
        return x.add_(self.position_embedding.data)

    def __call__(self, pixels: Tensor) -> Layerwise:
        x = self.embed(pixels)
        tiles, x, earlier = layers.Segments(*x.shape[:2]), x.flatten(0, 1), {}
        for index, layer in enumerate(self.layers):
            if index in self._feature_layers:
                earlier[index] = x.clone()
            layer(x, [tiles])
            yield
        x = torch.cat([earlier.get(index, x) for index in self._feature_layers], 1)
        return (self.norm(x).x if self.norm else x).view(*tiles, -1)


class CLIPEncoder(SiglipEncoder):
    """Adds a class token, and a norm after the embeddings. It merges no patches."""

    has_class_token = True

    def __init__(self, config: Any, build: BuildContext, feature_layers: Sequence[int]) -> None:
        super().__init__(config, build, 1, feature_layers)
        self.class_token = Parameter(build.name("embeddings.class_embedding"), config.hidden_size)
        self.pre_layernorm = _layer_norm(config, build, "pre_layrnorm")

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        position = self.position_embedding.read(weights, range(1))[0]
        self.class_token.fill(self.class_token.read(weights) + position)

    def embed(self, pixels: Tensor) -> Tensor:
        x = torch.cat([self.class_token.data.expand(len(pixels), 1, -1), super().embed(pixels)], 1)
        return self.pre_layernorm(x.flatten(0, 1)).x.view_as(x)


def _layer_norm(config: Any, build: BuildContext, name: str) -> LayerNorm:
    return LayerNorm(build.at(name), config.hidden_size, config.layer_norm_eps)


def _block(config: Any, build: BuildContext) -> layers.VisionBlock:
    size, heads = config.hidden_size, config.num_attention_heads
    norms = [_layer_norm(config, build, name) for name in ("layer_norm1", "layer_norm2")]
    qkv, activation = ("q_proj", "k_proj", "v_proj"), layers.activation_of(config)
    attention = layers.VisionAttention(build.at("self_attn"), size, heads, qkv, "out_proj")
    mlp = layers.VisionMLP(build.at("mlp"), (size, config.intermediate_size, size), activation)
    return layers.VisionBlock(build, norms, attention, mlp)
