"""Divides the KV cache's memory among the cache groups.

Full groups all get the same page count, since the router gives them the same page ids.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_shard.kv_cache.hidden_states import hidden_state_page_bytes
from outrider_shard.kv_cache.overlay import StateOverlay, WindowOverlay, WindowPacking
from outrider_shard.layers.cache_spec import (
    CROSS_GROUP,
    CompressedCacheSpec,
    StateCacheSpec,
    keeps_every_token,
    pages_for,
)
from outrider_shard.models.model import LoadedModel, ModelTraits

_CPU_BUDGET_BYTES = 2 << 30
_MIN_STATES = 3  # a row's running state, the one that it resumes from, and one to cache
_CACHED_STATES = 256  # beside two for each row
_RUN_STATES = 2
# Pages of a model without attention take no memory here, but the router keeps their ids and tokens.
_MOST_EMPTY_PAGES = pages_for(1 << 23)
_CACHED_INPUTS = 64  # of an encoder-decoder, beside one for each row
_MOST_RUNS = 1024  # smaller ones would waste little less, and change hands more often


class PoolSizes(NamedTuple):
    """The KV cache's sizes, which are the same on all ranks."""

    page_counts: list[int]  # the most that the router can have of each group
    scratch_pages: list[int]  # each group's last page
    shared: pb.SharedPool | None = None

    def describe(self, groups: Sequence[pb.CacheGroup], sizes: Sequence[int]) -> str:
        """For the log. `sizes` are as in `CacheSizer`."""
        parts, total = [f"{self.page_counts[0] * groups[0].page_tokens} tokens"], 0
        for index, group in enumerate(groups):
            if keeps_every_token(group) or not self.shared:
                total += (self.scratch_pages[index] + 1) * sizes[index]
            if group.kind == group.KIND_STATE:
                parts.append(f"{self.page_counts[index]} recurrent states")
            elif group.kind == group.KIND_CROSS:
                parts.append(f"{self.page_counts[index] * group.page_tokens} of the encoder")
            elif group.window_tokens:
                parts.append(f"{self.page_counts[index] * group.page_tokens} in sliding windows")
        return f"{(' or ' if self.shared else ' and ').join(parts)} ({total / 2**30:.1f} GiB)"


def page_bytes(model: LoadedModel) -> list[int]:
    """A page's size on this rank, for each group. A drafter's layers count in group 0."""
    sizes, group_ids = [0] * len(model.traits.cache_groups), model.traits.cache_group_ids
    for cache in model.decoder.caches:
        sizes[group_ids[cache.spec]] += cache.page_bytes
    sizes[0] += sum(page_bytes(model.draft)) if model.draft else 0
    sizes[0] += hidden_state_page_bytes(model)
    if model.draft_head:
        sizes[0] += sum(cache.page_bytes for cache in model.draft_head.head.caches)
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
        self._is_compressed = any(isinstance(s, CompressedCacheSpec) for s in traits.cache_specs)
        self._window_bytes = sum(self._weighted(*window) for window in self._windows)
        self._has_only_states = all(isinstance(spec, StateCacheSpec) for spec in traits.cache_specs)
        self._max_pages = pages_for(limits.max_cache_tokens or 2**32)
        if self._has_only_states and not limits.max_cache_tokens:
            row_pages = pages_for(limits.max_total_tokens)
            self._max_pages = min(limits.max_rows * row_pages, max(_MOST_EMPTY_PAGES, row_pages))
        self._most_states = 2 * limits.max_rows + _CACHED_STATES
        # Of an encoder-decoder's longest input.
        self._input_pages = pages_for(traits.max_encoder_tokens(limits.max_total_tokens))
        self._clip_pages = pages_for(traits.max_encoder_tokens(0))
        self._cross_bytes = sizes[CROSS_GROUP] if self._input_pages else 0

    def cpu_budget(self) -> int:
        """A host has other uses for its memory, but the longest row should fit."""
        pages = pages_for(self._limits.max_cache_tokens or self._limits.max_total_tokens)
        pages += 2 * max((self._min_pages(window) for window, _ in self._windows), default=0)
        needed = math.ceil(pages * (self._full_bytes + self._window_bytes))
        needed += max(pages, self._input_pages) * self._cross_bytes
        if self._state_bytes:
            needed = 2 * max(needed, _MIN_STATES * self._state_bytes)
        return max(_CPU_BUDGET_BYTES, needed)

    def pool_sizes(
        self,
        budget: int,
        overlays: Mapping[int, StateOverlay | WindowOverlay],
        min_of_ranks: Callable[[int], int],
    ) -> PoolSizes:
        """The groups share the memory, if they can and if any could run short."""
        counts = list(map(min_of_ranks, self.page_counts(budget)))
        fixed = PoolSizes(counts, counts)
        if not overlays or counts == list(map(self._most_pages, self._groups)):
            return fixed
        windows, least_pages = {}, 1
        for group, overlay in overlays.items():
            if isinstance(overlay, StateOverlay):
                if not min_of_ranks(int(overlay.is_possible)):
                    return fixed
                least_pages = max(least_pages, -min_of_ranks(-overlay.min_run_pages))
            elif packing := overlay.packing(min_of_ranks):
                windows[group] = packing
            else:
                return fixed
        pages = min_of_ranks(budget // self._full_bytes)
        if len(windows) == len(overlays):
            least_pages = max(min(pages, self._max_pages) // _MOST_RUNS, 1)
        unit = math.lcm(*(packing.unit_pages for packing in windows.values()))
        shared = self._shared_sizes(pages, -(-least_pages // unit) * unit, windows)
        # A run may hold much that windows cannot use, such as the KV of a draft model.
        is_better = all(shared.page_counts[i] >= max(counts[i], 1) for i in (0, *windows))
        return shared if is_better else fixed

    def _shared_sizes(
        self, pages: int, run_pages: int, windows: Mapping[int, WindowPacking]
    ) -> PoolSizes:
        """In the memory of so many full `pages`."""
        per_run, min_runs, most_runs = {0: run_pages}, {0: 1}, -(-self._max_pages // run_pages)
        for index, group in enumerate(self._groups):
            if not keeps_every_token(group):
                size = windows[index].pages(run_pages) if index in windows else _RUN_STATES
                least = self._min_pages(group.window_tokens) if index in windows else _MIN_STATES
                least = min(least, pages_for(self._limits.max_total_tokens) + 2)
                per_run[index], min_runs[index] = size, -(-least // size)
                most_runs += -(-max(self._most_pages(group), least) // size)
        # A run for each window's scratch page follows the router's. The last has the others'.
        runs = min(pages // run_pages - len(windows) - 1, most_runs)
        all_runs, spare_runs = runs + len(windows) + 1, runs - sum(min_runs.values())
        sizes = PoolSizes([], [], shared := pb.SharedPool(run_count=max(runs, 0)))
        for index, group in enumerate(self._groups):
            own = 0 if keeps_every_token(group) else index
            count = (min_runs[own] + spare_runs) * per_run[own] if spare_runs >= 0 else 0
            first_pages: Sequence[int] = range(per_run[own])
            if own == 0:
                count, stride = min(count, self._max_pages), run_pages
                scratch = all_runs * run_pages - 1
            elif index in windows:
                stride = windows[index].stride(run_pages)
                scratch = (runs + list(windows).index(index)) * stride
            else:  # one in the keys, and one in the values
                first_pages, stride, scratch = (0, max(all_runs, 0)), 1, 2 * all_runs - 1
            shared.groups.add(first_pages=first_pages, stride=stride, min_runs=min_runs[own])
            sizes.page_counts.append(count)
            sizes.scratch_pages.append(scratch)
        return sizes

    def _most_pages(self, group: pb.CacheGroup) -> int:
        return self._most_states if group.kind == group.KIND_STATE else self._max_pages

    def page_counts(self, budget: int) -> list[int]:
        """Fixed counts with which any row that fits group 0 can run, or else some under 1."""
        if self._input_pages:
            return self._encoder_decoder_counts(budget)
        for_states = budget // 2
        if self._has_only_states:
            for_states = max(budget - self._max_pages * self._full_bytes, for_states)
        states = min(for_states // (self._state_bytes or 1), self._most_states)
        full, windows = self._paged_counts(budget - states * self._state_bytes)
        states = states if states >= _MIN_STATES else 0
        return [
            full if keeps_every_token(group) else windows.pop(0) if group.window_tokens else states
            for group in self._groups
        ]

    def _encoder_decoder_counts(self, budget: int) -> list[int]:
        """In the proportion of the longest row and input. Either may leave the other more."""
        rows, row_pages = self._limits.max_rows, pages_for(self._limits.max_total_tokens)
        longest = row_pages * self._full_bytes + self._input_pages * self._cross_bytes
        most = min((rows + _CACHED_INPUTS) * self._input_pages, self._max_pages)
        cross = max(min(budget * self._input_pages // longest, most), self._input_pages)
        cross -= cross % (self._clip_pages or 1)  # the rest could hold none
        full = (budget - cross * self._cross_bytes) // self._full_bytes
        return [min(full, (rows + _CACHED_INPUTS) * row_pages, self._max_pages), cross]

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
        least = 0.5
        if self._is_compressed:  # its windows' pages are far larger, and get a third of the memory
            row_bytes = sum(self._min_pages(one) * each for one, each in self._windows)
            least = min(self._full_bytes / 2 * self._min_pages(window) / row_bytes, least)
        return size * min(max(window / self._limits.max_total_tokens, least), 1)


def host_page_counts(
    budget: int, groups: Sequence[pb.CacheGroup], counts: Sequence[int], sizes: Sequence[int]
) -> list[int]:
    """For the host cache, in the proportion of the device's `counts`, but at most half for states.

    On the device they get all that a cap on tokens leaves, but a state is no use without its pages.
    """
    is_state = [group.kind == group.KIND_STATE for group in groups]
    on_device = [count * size for count, size in zip(counts, sizes, strict=True)]
    states = sum(compress(on_device, is_state))
    pages = sum(on_device) - states
    if 0 < pages < states:
        shares = zip(counts, is_state, strict=True)
        return [budget * count // (2 * (states if state else pages)) for count, state in shares]
    scaled = [budget * count // (pages + states or budget) for count in counts]
    if not pages:
        scaled[0] = min(scaled[0], max(counts[0], 4 * _MOST_EMPTY_PAGES))
    return scaled
