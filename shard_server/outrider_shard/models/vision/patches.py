"""From pixels to the sequence that a tower's layers work on.

The patches of one token are neighbours in it, and so are the tokens of one window.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention.base import Ints
from outrider_kernels.transfer import upload
from outrider_shard.models.vision.parts import TowerLoader, multiply
from outrider_shard.models.vision.spec import TowerSpec


class Run(NamedTuple):
    """So many groups of one length in a row. Attention stays within a group."""

    groups: int
    length: int


class Arrangement(NamedTuple):
    tiles: Sequence[Run]
    windows: Sequence[Run]
    turns: Tensor | None = None  # RoPE's, as complex numbers: [patches, 1, head_dim / 2]
    token_places: Tensor | None = None  # in the sequence, if the tokens are not in reading order


class Patches:
    def __init__(self, loader: TowerLoader) -> None:
        spec, names = loader.spec, loader.spec.names
        self._spec = spec
        frames = [spec.patch_frames] if spec.patch_frames else []
        square = (spec.patch_pixels, spec.patch_pixels)
        weight = loader.read(f"{names.patches}.weight", spec.width, 3, *frames, *square)
        bias = loader.read(f"{names.patches}.bias", spec.width) if spec.patch_bias else None
        self._product = loader.product((weight.sum(2) if frames else weight).flatten(1), bias)
        self._norm = loader.load_norm(names.first_norm) if names.first_norm else None
        self._positions = self._class_token = None
        if spec.tile_pixels:
            side, first = spec.tile_pixels // spec.patch_pixels, bool(names.class_token)
            stored = loader.read(f"{names.positions}.weight", first + side**2, spec.width)
            self._positions = self._by_token(stored[first:].view(1, side, side, -1))[0]
            if names.class_token:
                self._class_token = loader.read(names.class_token, spec.width) + stored[0]

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Arrangement]:
        """[tiles, 3, height, width] to [patches of all tiles, the tower's width]."""
        spec, side = self._spec, self._spec.patch_pixels
        grid = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        patches = self._by_token(grid)
        if self._positions is None:
            return self._in_windows(patches[0], *(n // spec.token_patches for n in grid.shape[1:3]))
        x = multiply(self._product, patches.flatten(0, 2)).view(*patches.shape[:3], -1)
        x = x.add_(self._positions).flatten(1, 2)
        if self._class_token is not None:
            x = torch.cat([self._class_token.expand(len(x), 1, -1), x], 1)
        runs, x = [Run(*x.shape[:2])], x.flatten(0, 1)
        return self._norm(x) if self._norm else x, Arrangement(runs, runs)

    def _by_token(self, grid: Tensor) -> Tensor:
        """[tiles, rows, columns, ...] to [tiles, tokens, a token's patches, all the rest]."""
        side, (tiles, rows, columns, *_) = self._spec.token_patches, grid.shape
        squares: Tensor = grid.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        return squares.reshape(tiles, rows * columns // side**2, side**2, -1)

    def _in_windows(self, patches: Tensor, rows: int, columns: int) -> tuple[Tensor, Arrangement]:
        spec, device = self._spec, patches.device
        order, windows = window_order(spec, rows, columns)
        tokens, places = upload(np.stack([order, order.argsort()]), device)
        side = spec.token_patches
        within = torch.arange(side**2, device=device)
        ys = (tokens // columns * side)[:, None] + within // side
        xs = (tokens % columns * side)[:, None] + within % side
        count = spec.width // spec.heads // 4
        frequencies = 1 / spec.rope_theta ** (torch.arange(count, device=device) / count)
        angles = (torch.stack([ys, xs], 2)[..., None] * frequencies).view(-1, 1, 2 * count)
        turns = torch.complex(angles.cos(), angles.sin())
        x = multiply(self._product, patches[tokens].flatten(0, 1))
        return x, Arrangement([Run(1, len(x))], windows, turns, places)


def window_order(spec: TowerSpec, rows: int, columns: int) -> tuple[Ints, list[Run]]:
    """A grid's tokens, window by window.

    Those at the edges are smaller. Windows of one size stay together, so that attention takes at
    most four calls, and no mask.
    """
    side = spec.window_tokens or max(rows, columns)
    grid, order, runs = np.arange(rows * columns).reshape(rows, columns), [], []
    for band in np.split(grid, [rows // side * side]):
        for part in np.split(band, [columns // side * side], 1):
            if part.size:
                height, width = (min(side, n) for n in part.shape)
                windows = part.reshape(-1, height, part.shape[1] // width, width).swapaxes(1, 2)
                order.append(windows.ravel())
                size = height * width
                runs.append(Run(part.size // size, size * spec.token_patches**2))
    return np.concatenate(order), runs
