"""The KV cache's tensors on the device."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.device.memory import untouched_zeros
from outrider_shard.kv_cache.overlay import StateOverlay, overlays_for
from outrider_shard.layers.cache_spec import CacheSpec, LayerCache

_MOVED_BYTES = 32 << 20  # at once, through a buffer


class KVCachePool:
    """Allocates each layer's cache.

    A group's layers of one dtype lie in one block, so that one kernel copies a page of them all.
    In a `shared` pool, the window and state layers lie within the full layers' blocks.
    """

    def __init__(
        self,
        caches: Sequence[LayerCache],
        group_ids: Mapping[CacheSpec, int],
        page_counts: Sequence[int],
        shared: pb.SharedPool | None = None,
        *,
        zeroed: bool = False,
    ) -> None:
        allocate = untouched_zeros if zeroed else torch.empty
        overlays = overlays_for(caches, group_ids) if shared else {}
        run_pages = shared.groups[0].stride if shared else 0
        alike = defaultdict(list)
        for layer, (spec, _, shape, dtype, _) in enumerate(caches):
            if group_ids[spec] not in overlays:
                alike[spec, shape(1), dtype].append(layer)
        self._caches, self._group_ids = caches, group_ids
        self._by_layer: dict[int, Tensor] = {}
        # For each cache group, in bytes: [parts of a page, pages, a part's size].
        self.blocks: list[list[Tensor]] = [[] for _ in page_counts]
        for layers in alike.values():
            spec, _, shape, dtype, device = caches[layers[0]]
            # A scratch page comes after the router's.
            sizes = (len(layers), *shape(page_counts[group_ids[spec]] + 1))
            margin = math.prod(shape(run_pages))  # for `WindowOverlay.blocks`
            memory = allocate(math.prod(sizes) + margin, dtype=dtype, device=device)
            self._add(layers, memory[: math.prod(sizes)].view(sizes))
        for group, overlay in overlays.items():
            if isinstance(overlay, StateOverlay):
                views = overlay.views(self._by_layer, run_pages)
                self._by_layer |= views
                self.blocks[group] = [v.flatten(1).view(torch.uint8)[None] for v in views.values()]
            elif shared and overlay.layers:
                pages = len(shared.groups[group].first_pages)
                for layers, block in overlay.blocks(self._by_layer[overlay.hosts[0]], pages):
                    self._add(layers, block)
        self.layers = [self._by_layer[layer] for layer in range(len(caches))]

    def _add(self, layers: list[int], block: Tensor) -> None:
        """`block` stacks the caches of these layers, which are alike."""
        spec, _, shape, _, _ = self._caches[layers[0]]
        axis = 1 + next(i for i, size in enumerate(shape(1)) if size != shape(2)[i])
        self._by_layer.update(zip(layers, block, strict=True))
        by_page = block.view(torch.uint8).view(math.prod(block.shape[:axis]), block.shape[axis], -1)
        self.blocks[self._group_ids[spec]].append(by_page)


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
