"""Lays recurrent states and sliding windows over the full-attention layers' memory.

Such a layer's cache is its keys and then its values, each in runs of pages. The router gives a run,
in the keys and the values of all those layers, to one cache group at a time (`pb.SharedPool`).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_shard.layers.cache_spec import (
    AttentionCacheSpec,
    CacheSpec,
    LayerCache,
    StateCacheSpec,
)

_ALIGNMENT_BYTES = 256


class StateOverlay:
    """The place of each of this rank's layers in a state group.

    A run of keys, or of values, has room for one slot of a few state layers. So a run holds two
    slots, one in the keys and one in the values, and a layer is a view with a run between slots.
    """

    def __init__(self, caches: Sequence[LayerCache], spec: CacheSpec) -> None:
        self._caches = caches
        halves = {
            layer: cache.page_bytes // 2
            for layer, cache in enumerate(caches)
            if _has_keys_and_values(cache)
        }
        states = [i for i, cache in enumerate(caches) if cache.spec == spec]
        self.is_possible = bool(halves) or not states
        used = dict.fromkeys(halves, 0)
        self.places: dict[int, tuple[int, int]] = {}  # an attention layer, and bytes into its runs
        for state in sorted(states, key=lambda i: -caches[i].page_bytes) if halves else ():
            size = -(-caches[state].page_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            _, layer = min(((used[i] + size) / half, i) for i, half in halves.items())
            self.places[state] = layer, used[layer]
            used[layer] += size
        # No state covers a run's last page, so the scratch page and the scratch state are apart.
        self.min_run_pages = 1 + max((-(-used[i] // half) for i, half in halves.items()), default=0)

    def views(self, layers: Mapping[int, Tensor], run_pages: int) -> dict[int, Tensor]:
        """The state layers' caches, within those of the attention `layers`."""
        views = {}
        for state, (layer, offset) in self.places.items():
            cache, slots = self._caches[state], 2 * layers[layer].shape[1] // run_pages
            runs = layers[layer].view(torch.uint8).view(slots, -1)
            own = runs[:, offset : offset + cache.page_bytes]
            views[state] = own.view(cache.dtype).view(cache.shape(slots))
        return views


class WindowPacking(NamedTuple):
    """How a sliding-window group's pages lie in a run. It is the same on all ranks."""

    page_ratio: Fraction  # a page of one of its layers to one of a full layer, in bytes
    layers_per_host: int

    @property
    def unit_pages(self) -> int:
        """A run of a multiple of so many full pages divides evenly."""
        return (self.page_ratio * self.layers_per_host).numerator

    def stride(self, run_pages: int) -> int:
        return int(run_pages / self.page_ratio)

    def pages(self, run_pages: int) -> int:
        return self.stride(run_pages) // self.layers_per_host


class WindowOverlay:
    """The place of each of this rank's layers in a sliding-window group.

    A few of them divide each run of one full layer, their host. Each is a contiguous view of the
    whole host, shifted to its own part of a run, and the group's page ids skip the other parts.
    So the kernels see an ordinary cache.
    """

    def __init__(self, caches: Sequence[LayerCache], spec: CacheSpec) -> None:
        self._caches = caches
        self.layers = [i for i, cache in enumerate(caches) if cache.spec == spec]
        alike = defaultdict(list)
        for layer, cache in enumerate(caches):
            if _has_keys_and_values(cache):
                alike[cache.spec, cache.shape(1), cache.dtype].append(layer)
        self.hosts = max(alike.values(), key=len, default=[])  # they lie in one block

    def packing(self, min_of_ranks: Callable[[int], int]) -> WindowPacking | None:
        """None unless every rank with such layers has hosts, and pages in one proportion."""
        kinds = {(self._caches[i].shape(1), self._caches[i].dtype) for i in self.layers}
        own = [0, 0, 0]
        if is_possible := len(kinds) == 1 and bool(self.hosts):
            sizes = (self._caches[layers[0]].page_bytes for layers in (self.layers, self.hosts))
            own = [*Fraction(*sizes).as_integer_ratio(), -(-len(self.layers) // len(self.hosts))]
        *ratio, layers_per_host = (-min_of_ranks(-value) for value in own)
        agrees = not self.layers or (is_possible and own[0] > 0 and own[:2] == ratio)
        if not (min_of_ranks(int(agrees)) and layers_per_host):
            return None
        return WindowPacking(Fraction(*ratio), layers_per_host)

    def blocks(self, first_host: Tensor, pages: int) -> Iterator[tuple[list[int], Tensor]]:
        """Layers with their caches, stacked, if a run has so many `pages` of each.

        Ids that are never used reach less than a run beyond the last host.
        """
        cache, memory = self._caches[self.layers[0]], first_host.view(torch.uint8)
        shape = cache.shape(memory.nbytes // cache.page_bytes)
        for part, start in enumerate(range(0, len(self.layers), len(self.hosts))):
            layers = self.layers[start : start + len(self.hosts)]
            offset = int(memory.storage_offset()) + part * pages * cache.page_bytes // 2
            shifted = memory.as_strided((len(layers), memory.nbytes), (memory.nbytes, 1), offset)
            yield layers, shifted.view(cache.dtype).view(len(layers), *shape)


def overlays_for(
    caches: Sequence[LayerCache], group_ids: Mapping[CacheSpec, int]
) -> dict[int, StateOverlay | WindowOverlay]:
    """For each cache group that does not keep every token, in order."""
    overlays: dict[int, StateOverlay | WindowOverlay] = {}
    for spec, group in sorted(group_ids.items(), key=lambda item: item[1]):
        if isinstance(spec, StateCacheSpec):
            overlays[group] = StateOverlay(caches, spec)
        elif isinstance(spec, AttentionCacheSpec) and spec.window:
            overlays[group] = WindowOverlay(caches, spec)
    return overlays


def _has_keys_and_values(cache: LayerCache) -> bool:
    if not isinstance(cache.spec, AttentionCacheSpec) or cache.spec.window:
        return False
    return cache.shape(3)[:2] == (2, 3) and math.prod(cache.shape(1)) > 0
