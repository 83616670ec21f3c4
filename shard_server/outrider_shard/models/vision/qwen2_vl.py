"""The vision towers of Qwen2-VL and Qwen2.5-VL: one tile of any size, with two-dimensional RoPE."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention.base import Ints
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.norm import LayerNorm, Norm, RMSNorm
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision import layers
from outrider_shard.models.vision.base import Layerwise, VisionTower


class Qwen2VLTower(VisionTower):
    """A token is a square of `spatial_merge_size` patches a side, merged by an MLP."""

    prefixes = ("model.visual",)
    first_weight = "patch_embed.proj.weight"
    takes_batches = False
    _size_setting = "embed_dim"
    _norm_class: type[Norm] = LayerNorm
    _window_side: int | None = None  # in tokens

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision, build = config.vision_config, build.at(prefix)
        require(vision, "in_channels", 3)
        size, patch = getattr(vision, self._size_setting), vision.patch_size
        merge, frames = vision.spatial_merge_size, vision.temporal_patch_size
        check_positive(patch_size=patch, spatial_merge_size=merge, temporal_patch_size=frames)
        self.info = pb.VisionInfo(
            token_pixels=patch * merge,
            frame_token_ids=[config.vision_start_token_id, config.vision_end_token_id],
            video_token_id=config.video_token_id,
            tile_frames=frames,
            positions_per_second=getattr(vision, "tokens_per_second", 0),
        )
        self.patch_size, self._merge_size, self._size, self._ops = patch, merge, size, build.ops
        self.patch_embed = layers.PatchEmbedding(
            build, "patch_embed.proj", (frames, patch, patch), size, bias=False
        )
        self.blocks = [
            self._block(vision, index, build.at(f"blocks.{index}")) for index in range(vision.depth)
        ]
        self.merger_norm = self._norm_class(build.at("merger.ln_q"), size, 1e-6)
        sizes = (size * merge**2, size * merge**2, config.text_config.hidden_size)
        self.merger = layers.VisionMLP(build.at("merger.mlp"), sizes, "gelu", ["0"], "2")
        self._frequency_count = size // vision.num_heads // 4  # for each of the two axes
        self._theta = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)

    def __call__(self, pixels: Tensor) -> Layerwise:
        rows, columns = (side // self.info.token_pixels for side in pixels.shape[2:])
        order, windows = self._window_order(rows, columns)
        tokens, reading_order = upload(np.stack([order, order.argsort()]), pixels.device)
        rotations = self._rotations(tokens // columns, tokens % columns)
        x = layers.to_patches(pixels, self.patch_size, self._merge_size)[0, tokens]
        x = self.patch_embed(x.flatten(0, 1))
        for block in self.blocks:
            block(x, windows if block.window_patches else [layers.Segments(1, len(x))], rotations)
            yield
        x = layers.apply_norm(self.merger_norm, x, self._ops)
        return self.merger(x.view(len(tokens), -1))[reading_order]

    def _block(self, vision: Any, index: int, build: BuildContext) -> layers.VisionBlock:
        size, window_patches = self._size, None
        if self._window_side and index not in vision.fullatt_block_indexes:
            window_patches = (self._window_side * self._merge_size) ** 2
        norms = [self._norm_class(build.at(name), size, 1e-6) for name in ("norm1", "norm2")]
        heads, mlp = vision.num_heads, self._mlp(vision, build.at("mlp"))
        attn = layers.VisionAttention(build.at("attn"), size, heads, ["qkv"], "proj", rope=True)
        return layers.VisionBlock(build, norms, attn, mlp, window_patches)

    def _mlp(self, vision: Any, build: BuildContext) -> layers.VisionMLP:
        sizes = (self._size, int(self._size * vision.mlp_ratio), self._size)
        return layers.VisionMLP(build, sizes, layers.activation_of(vision))

    def _rotations(self, rows: Tensor, columns: Tensor) -> Tensor:
        """RoPE for the patches of the tokens at these coordinates."""
        side, count, device = self._merge_size, self._frequency_count, rows.device
        within = torch.arange(side**2, device=device)
        ys, xs = (rows * side)[:, None] + within // side, (columns * side)[:, None] + within % side
        frequencies = 1 / self._theta ** (torch.arange(count, device=device) / count)
        angles = (torch.stack([ys, xs], 2)[..., None] * frequencies).view(-1, 1, 2 * count)
        return torch.complex(angles.cos(), angles.sin())

    def _window_order(self, rows: int, columns: int) -> tuple[Ints, list[layers.Segments]]:
        """A grid's tokens, window by window.

        Those at the edges are smaller. Windows of one size stay together, so that attention takes
        at most four calls, and no mask.
        """
        side = self._window_side or max(rows, columns)
        grid, order, segments = np.arange(rows * columns).reshape(rows, columns), [], []
        for band in np.split(grid, [rows // side * side]):
            for part in np.split(band, [columns // side * side], 1):
                if part.size:
                    height, width = (min(side, n) for n in part.shape)
                    windows = part.reshape(-1, height, part.shape[1] // width, width)
                    order.append(windows.swapaxes(1, 2).ravel())
                    size = height * width
                    segments.append(layers.Segments(part.size // size, size * self._merge_size**2))
        return np.concatenate(order), segments


class Qwen2_5_VLTower(Qwen2VLTower):
    """With RMSNorm, SwiGLU, and window attention in most layers."""

    _size_setting = "hidden_size"
    _norm_class = RMSNorm

    def __init__(self, config: Any, build: BuildContext, prefix: str) -> None:
        vision = config.vision_config
        require(vision, "hidden_act", "silu", "swish")
        self._window_side = vision.window_size // (vision.patch_size * vision.spatial_merge_size)
        check_positive(window_tokens=self._window_side)
        super().__init__(config, build, prefix)

    def _mlp(self, vision: Any, build: BuildContext) -> layers.VisionMLP:
        sizes = (self._size, vision.intermediate_size, self._size)
        return layers.VisionMLP(build, sizes, "swiglu", ["gate_proj", "up_proj"], "down_proj")
