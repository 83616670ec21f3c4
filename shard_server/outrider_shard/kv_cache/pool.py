"""The KV cache's tensors on the device."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.kv_cache.overlay import StateOverlay
from outrider_shard.layers.cache_spec import CacheSpec, LayerCache

_MOVED_BYTES = 32 << 20  # at once, through a buffer


class KVCachePool:
    """Allocates each layer's cache.

    A group's layers of one dtype lie in one block, so that one kernel copies a page of them all.
    With `run_pages`, the state layers lie within the attention layers' blocks.
    """

    def __init__(
        self,
        caches: Sequence[LayerCache],
        group_ids: Mapping[CacheSpec, int],
        page_counts: Sequence[int],
        run_pages: int = 0,
    ) -> None:
        overlay = StateOverlay(caches if run_pages else ())
        alike = defaultdict(list)
        for layer, (spec, _, shape, dtype, device) in enumerate(caches):
            if layer in overlay.places:
                continue
            group = group_ids[spec]
            count = page_counts[group] + 1  # a scratch page comes after the router's
            axis = next(i for i, size in enumerate(shape(1)) if size != shape(2)[i])
            alike[group, shape(count), axis, dtype, device].append(layer)
        by_layer: dict[int, Tensor] = {}
        # For each cache group, in bytes: [parts of a page, pages, a part's size].
        self.blocks: list[list[Tensor]] = [[] for _ in page_counts]
        for (group, sizes, axis, dtype, device), layers in alike.items():
            block = torch.empty(len(layers), *sizes, dtype=dtype, device=device)
            by_layer.update(zip(layers, block, strict=True))
            parts = len(layers) * math.prod(sizes[:axis])
            self.blocks[group].append(block.view(torch.uint8).view(parts, sizes[axis], -1))
        for layer, view in overlay.views(by_layer, run_pages).items():
            by_layer[layer] = view
            self.blocks[group_ids[caches[layer].spec]].append(
                view.flatten(1).view(torch.uint8)[None]
            )
        self.layers = [by_layer[layer] for layer in range(len(caches))]


def copy_pages(blocks: Sequence[Sequence[Tensor]], copies: Sequence[pb.PageCopy]) -> None:
    """Copies pages within their cache groups."""
    for copy in copies:
        for block in blocks[copy.group]:
            block[:, copy.target] = block[:, copy.source]


def move_pages(blocks: Sequence[Tensor], moves: pb.PageMoves) -> None:
    """As `copy_pages`, for many pages of one cache group."""
    if not blocks:
        return
    pages = upload(np.array([moves.sources[:], moves.targets[:]], np.int64), blocks[0].device)
    for block in blocks:
        # Wide elements make torch's indexing several times faster.
        wide = block.view(torch.int64) if block.shape[2] % 8 == 0 else block
        for sources, targets in pages.split(max(_MOVED_BYTES // block[:, 0].nbytes, 1), 1):
            wide[:, targets] = wide[:, sources]
