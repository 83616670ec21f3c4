"""The KV cache's tensors on the device."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.cache_spec import CacheSpec, LayerCache


class KVCachePool:
    """Allocates each layer's cache.

    A group's layers of one dtype lie in one block, so that one kernel copies a page of them all.
    """

    def __init__(
        self,
        caches: Sequence[LayerCache],
        group_ids: Mapping[CacheSpec, int],
        page_counts: Sequence[int],
    ) -> None:
        alike = defaultdict(list)
        for layer, (spec, _, shape, dtype, device) in enumerate(caches):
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
        self.layers = [by_layer[layer] for layer in range(len(caches))]


def copy_pages(blocks: Sequence[Sequence[Tensor]], copies: Sequence[pb.PageCopy]) -> None:
    """Copies pages within their cache groups."""
    for copy in copies:
        for block in blocks[copy.group]:
            block[:, copy.target] = block[:, copy.source]
