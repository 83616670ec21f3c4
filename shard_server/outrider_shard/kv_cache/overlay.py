"""Lays recurrent states over the KV cache, so that the same memory can hold either.

An attention layer's cache is its keys and then its values, each in runs of pages. A run of keys,
or of values, has room for one slot of a few state layers. So a run holds two slots, one in the keys
of all layers and one in their values, and a state layer is a view with a run between its slots.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from outrider_shard.layers.cache_spec import AttentionCacheSpec, LayerCache, StateCacheSpec

_ALIGNMENT_BYTES = 256


class StateOverlay:
    """The place of each of this rank's state layers."""

    def __init__(self, caches: Sequence[LayerCache]) -> None:
        self._caches = caches
        halves = {
            layer: cache.page_bytes // 2
            for layer, cache in enumerate(caches)
            if _has_keys_and_values(cache)
        }
        states = [i for i, cache in enumerate(caches) if isinstance(cache.spec, StateCacheSpec)]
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


def _has_keys_and_values(cache: LayerCache) -> bool:
    if not isinstance(cache.spec, AttentionCacheSpec) or cache.spec.window:
        return False
    return cache.shape(3)[:2] == (2, 3) and math.prod(cache.shape(1)) > 0
