"""The vision tower of Qwen3-VL, which Qwen3.5 and Qwen4 have without deepstack."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision import layers
from outrider_shard.models.vision.base import Layerwise, VisionTower
from outrider_shard.weights.readers import Weights

_EPS = 1e-6
_MLP_NAMES = (["linear_fc1"], "linear_fc2")


class PatchMerger(Module):
    """From a token's patches to its feature. The norm is over `norm_size` values at a time."""

    def __init__(self, build: BuildContext, norm_size: int, size: int, output_size: int) -> None:
        self.norm = LayerNorm(build.at("norm"), norm_size, _EPS)
        self.mlp = layers.VisionMLP(build, (size, size, output_size), "gelu", *_MLP_NAMES)
        self._norm_size, self._size, self._ops = norm_size, size, build.ops

    def __call__(self, x: Tensor) -> Tensor:
        x = layers.apply_norm(self.norm, x.view(-1, self._norm_size), self._ops)
        return self.mlp(x.view(-1, self._size))


class Qwen3_5Tower(VisionTower):
    """A tile of any size, with learned positions stretched to it, and two-dimensional RoPE."""

    prefixes = ("model.visual",)
    first_weight = "patch_embed.proj.weight"

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision, build = config.vision_config, build.at(prefix)
        require(vision, "in_channels", 3)
        size, patch, merge = vision.hidden_size, vision.patch_size, vision.spatial_merge_size
        frames, positions = vision.temporal_patch_size, vision.num_position_embeddings
        check_positive(patch_size=patch, spatial_merge_size=merge, temporal_patch_size=frames)
        check_positive(num_position_embeddings=positions)
        self.info = pb.VisionInfo(
            token_pixels=patch * merge,
            frame_token_ids=[config.vision_start_token_id, config.vision_end_token_id],
            video_token_id=config.video_token_id,
            tile_frames=frames,
        )
        self.patch_size, self._merge_size = patch, merge
        self.patch_embed = layers.PatchEmbedding(
            build, "patch_embed.proj", (frames, patch, patch), size, bias=True
        )
        self.pos_embed = Parameter(build.name("pos_embed.weight"), positions, size)
        self.blocks = [_block(vision, build.at(f"blocks.{i}")) for i in range(vision.depth)]
        merged, output = size * merge**2, config.text_config.hidden_size
        self.merger = PatchMerger(build.at("merger"), size, merged, output)
        self._deepstack_blocks = self.deepstack_blocks(vision)
        self.deepstack_mergers = [
            PatchMerger(build.at(f"deepstack_merger_list.{index}"), merged, merged, output)
            for index in range(len(self._deepstack_blocks))
        ]
        self.features_per_token = 1 + len(self._deepstack_blocks)
        count = size // vision.num_heads // 4  # for each of the two axes
        theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        self._frequencies = 1 / theta ** (torch.arange(count, device=build.device) / count)

    def deepstack_blocks(self, vision: Any) -> list[int]:
        """Those whose outputs go to the decoder's first layers."""
        return []

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        side = isqrt(self.pos_embed.shape[0])
        self.pos_embed.fill(self.pos_embed.read(weights)[: side**2].float().view(1, side, side, -1))

    def __call__(self, pixels: Tensor) -> Layerwise:
        tiles, rows, columns = len(pixels), *(n // self.patch_size for n in pixels.shape[2:])
        x = layers.to_patches(pixels, self.patch_size, self._merge_size)
        x = self.patch_embed(x.flatten(0, 2))
        x.view(tiles, rows * columns, -1).add_(self._positions(rows, columns).to(x.dtype))
        rotations = self._rotations(rows, columns).repeat(tiles, 1, 1)
        deepstack = []
        for index, block in enumerate(self.blocks):
            block(x, [layers.Segments(tiles, rows * columns)], rotations)
            if index in self._deepstack_blocks:
                deepstack.append(self.deepstack_mergers[self._deepstack_blocks.index(index)](x))
            yield
        return torch.cat([self.merger(x), *deepstack], 1)

    def _positions(self, rows: int, columns: int) -> Tensor:  # [patches, hidden_size]
        table = self.pos_embed.data.permute(0, 3, 1, 2)
        grid = functional.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return layers.group_by_token(grid.permute(0, 2, 3, 1), self._merge_size).flatten(0, 2)

    def _rotations(self, rows: int, columns: int) -> Tensor:
        axes = (torch.arange(n, device=self._frequencies.device) for n in (rows, columns))
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), 2)
        coordinates = layers.group_by_token(grid[None], self._merge_size).reshape(-1, 2, 1)
        angles = (coordinates * self._frequencies).view(rows * columns, 1, -1)
        return torch.complex(angles.cos(), angles.sin())


class Qwen3VLTower(Qwen3_5Tower):
    """With deepstack."""

    def deepstack_blocks(self, vision: Any) -> list[int]:
        indexes = list(vision.deepstack_visual_indexes)
        if len(set(indexes) & set(range(vision.depth))) != len(indexes):
            raise ValueError("its deepstack_visual_indexes are not distinct layers of the tower")
        return indexes


def _block(vision: Any, build: BuildContext) -> layers.VisionBlock:
    size, heads = vision.hidden_size, vision.num_heads
    norms = [LayerNorm(build.at(name), size, _EPS) for name in ("norm1", "norm2")]
    attention = layers.VisionAttention(build.at("attn"), size, heads, ["qkv"], "proj", rope=True)
    sizes = (size, vision.intermediate_size, size)
    mlp = layers.VisionMLP(build.at("mlp"), sizes, layers.activation_of(vision), *_MLP_NAMES)
    return layers.VisionBlock(build, norms, attention, mlp)
