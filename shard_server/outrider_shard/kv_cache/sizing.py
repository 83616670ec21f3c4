"""Divides the KV cache's memory among the cache groups.

Full groups all get the same page count, since the router gives them the same page ids.
"""

import math
from collections.abc import Sequence

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.cache_spec import StateCacheSpec, keeps_every_token, pages_for
from outrider_shard.models.model import LoadedModel, ModelTraits

_CPU_BUDGET_BYTES = 2 << 30
_MIN_STATES = 3  # a row's running state, the one that it resumes from, and one to cache
_CACHED_STATES = 256  # beside two for each row


def page_bytes(model: LoadedModel) -> list[int]:
    """A page's size on this rank, for each group. A draft model's layers count in group 0."""
    sizes, group_ids = [0] * len(model.traits.cache_groups), model.traits.cache_group_ids
    for cache in model.decoder.caches:
        sizes[group_ids[cache.spec]] += math.prod(cache.shape(1)) * cache.dtype.itemsize
    sizes[0] += sum(page_bytes(model.draft)) if model.draft else 0
    return sizes


class CacheSizer:
    """Turns a budget in bytes into a page count for each group, whose pages have `sizes`."""

    def __init__(self, traits: ModelTraits, sizes: Sequence[int], limits: pb.WarmupRequest) -> None:
        self._limits = limits
        self._groups = groups = traits.cache_groups
        # A model, or a pipeline stage, may have no layer of a group.
        sized = [(group, max(size, 1)) for group, size in zip(groups, sizes, strict=True)]
        self._full_bytes = sum(size for group, size in sized if keeps_every_token(group))
        self._state_bytes = sum(size for group, size in sized if group.kind == group.KIND_STATE)
        self._windows = [(g.window_tokens, size) for g, size in sized if g.window_tokens]
        self._window_bytes = sum(self._weighted(*window) for window in self._windows)
        # Without paged layers, no memory would limit group 0.
        only_states = all(isinstance(spec, StateCacheSpec) for spec in traits.cache_specs)
        most = limits.max_rows * limits.max_total_tokens if only_states else 2**32
        self._max_pages = pages_for(limits.max_cache_tokens or most)

    def cpu_budget(self) -> int:
        """A host has other uses for its memory, but the longest row should fit."""
        pages = pages_for(self._limits.max_cache_tokens or self._limits.max_total_tokens)
        pages += 2 * max((self._min_pages(window) for window, _ in self._windows), default=0)
        needed = math.ceil(pages * (self._full_bytes + self._window_bytes))
        if self._state_bytes:
            needed = 2 * max(needed, _MIN_STATES * self._state_bytes)
        return max(_CPU_BUDGET_BYTES, needed)

    def page_counts(self, budget: int) -> list[int]:
        """Counts with which any row that fits group 0 can run. Some are under 1 if none can."""
        most_states = 2 * self._limits.max_rows + _CACHED_STATES
        states = min(budget // 2 // (self._state_bytes or 1), most_states)
        full, windows = self._paged_counts(budget - states * self._state_bytes)
        states = states if states >= _MIN_STATES else 0
        return [
            full if keeps_every_token(group) else windows.pop(0) if group.window_tokens else states
            for group in self._groups
        ]

    def _paged_counts(self, budget: int) -> tuple[int, list[int]]:
        """The count of every full group, and that of each sliding window."""
        full = int(budget / (self._full_bytes + self._window_bytes))
        reserved = sum(self._min_pages(window) * size for window, size in self._windows)
        # The longest row may claim up to half of the budget. More would starve the short ones.
        claimable = min(budget // 2, budget - reserved) // self._full_bytes
        full = max(full, min(pages_for(self._limits.max_total_tokens), claimable))
        full = min(full, self._max_pages)
        left = budget - full * self._full_bytes
        if self._windows and left < reserved:  # so rows must be short enough to be kept whole
            full = min(left // sum(size for _, size in self._windows), full)
            return full, [full] * len(self._windows)
        counts = []
        for window, size in self._windows:
            share = int((left - reserved) * (self._weighted(window, size) / self._window_bytes))
            counts.append(min(self._min_pages(window) + share // size, full))
        return full, counts

    def _min_pages(self, window: int) -> int:
        """Beside its window, a row holds the page that it writes and those of steps in flight.
        An image may have to be written whole.
        """
        return pages_for(window + self._limits.max_image_tokens) + 3

    def _weighted(self, window: int, size: int) -> float:
        """A window's bytes for each full page. Rows shorter than it need as many pages of both."""
        return size * min(max(window / self._limits.max_total_tokens, 0.5), 1)


def host_page_counts(budget: int, counts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """For the host cache, in the proportion of the device's `counts`."""
    on_device = sum(count * size for count, size in zip(counts, sizes, strict=True))
    return [budget * count // (on_device or budget) for count in counts]
