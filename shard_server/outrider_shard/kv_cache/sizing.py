"""How the memory for caches is shared out among the cache groups."""

import math
from collections.abc import Sequence

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.cache_spec import FULL, SIDE, pages_for
from outrider_shard.models.model import LoadedModel, ModelTraits

_MODEST_BYTES = 2 << 30
_LEAST_STATES = 3  # a row's own, the one that it resumes from, and one to leave behind
_SAVED_STATES = 256  # beside two for each row


def page_bytes(model: LoadedModel) -> list[int]:
    """For each group. All of a draft model's layers use the full group's pages."""
    sizes = [0] * len(model.traits.cache_groups)
    for cache in model.decoder.caches:
        sizes[cache.group] += math.prod(cache.shape(1)) * cache.dtype.itemsize
    sizes[FULL] += sum(page_bytes(model.draft)) if model.draft else 0
    return sizes


def modest_bytes(traits: ModelTraits, sizes: Sequence[int], asked: pb.WarmupRequest) -> int:
    """For a host: it has other uses for its memory, but the longest row should fit."""
    pages = pages_for(asked.max_cache_tokens or asked.max_total_tokens)
    if traits.has_state:
        return max(_MODEST_BYTES, 2 * pages * sizes[FULL], 2 * _LEAST_STATES * sizes[SIDE])
    pages += 2 * (_least_window_pages(traits.window, asked) if traits.window else 0)
    return max(_MODEST_BYTES, math.ceil(pages * _bytes_by_full_page(traits, sizes, asked)))


def share_out(
    budget: int, traits: ModelTraits, sizes: Sequence[int], asked: pb.WarmupRequest
) -> list[int]:
    """Page counts with which any row that fits the full group can run. Under 1 if none do."""
    most = pages_for(asked.max_cache_tokens or 2**32)
    sizes = [max(size, 1) for size in sizes]  # a model, or a stage, may have no layer of a group
    if traits.has_state:
        states = min(budget // 2 // sizes[SIDE], 2 * asked.max_rows + _SAVED_STATES)
        full = min((budget - states * sizes[SIDE]) // sizes[FULL], most)
        return [full, states if states >= _LEAST_STATES else 0]
    full = min(int(budget / _bytes_by_full_page(traits, sizes, asked)), most)
    if traits.window is None:
        return [full]
    # The longest row may claim up to half of the budget. More would starve the short ones.
    least = _least_window_pages(traits.window, asked)
    claimable = min(budget // 2, budget - least * sizes[SIDE]) // sizes[FULL]
    full = max(full, min(pages_for(asked.max_total_tokens), claimable, most))
    side = min((budget - full * sizes[FULL]) // sizes[SIDE], full)
    return [full if side >= least else side, side]


def host_counts(budget: int, counts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """In the proportion of the device's `counts`."""
    on_device = sum(count * size for count, size in zip(counts, sizes, strict=True))
    return [budget * count // on_device for count in counts]


def _least_window_pages(window: int, asked: pb.WarmupRequest) -> int:
    """A row also holds the page that it writes, and those of steps that have not settled. An image
    may have to be written whole.
    """
    return pages_for(window + asked.max_image_tokens) + 3


def _bytes_by_full_page(
    traits: ModelTraits, sizes: Sequence[int], asked: pb.WarmupRequest
) -> float:
    """Rows that are shorter than the window need as many side pages as full ones."""
    if traits.window is None:
        return sizes[FULL]
    return sizes[FULL] + sizes[SIDE] * min(max(traits.window / asked.max_total_tokens, 0.5), 1)
