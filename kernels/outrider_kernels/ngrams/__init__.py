"""N-gram (prompt lookup) drafts for speculative decoding, computed on the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ngrams import reference
from outrider_kernels.ngrams.reference import NgramLookup

ReplaceLongMatches = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]


def ngram_lookup_for(device: torch.device, fast_paths: FastPaths) -> NgramLookup:
    """The device's version of `reference.ngram_lookup`."""
    if device.type == "cuda":
        from outrider_kernels.ngrams import fused

        return fused.ngram_lookup
    library = library_for(fast_paths)
    return reference.ngram_lookup if library is None else partial(_cpu_lookup, library)


def replace_long_matches_for(device: torch.device, fast_paths: FastPaths) -> ReplaceLongMatches:
    """The device's version of `reference.replace_long_matches`."""
    if device.type == "cuda":
        from outrider_kernels.ngrams import fused

        return fused.replace_long_matches
    return partial(reference.replace_long_matches, lookup=ngram_lookup_for(device, fast_paths))


def _cpu_lookup(
    library: Library, history: Tensor, lasts: Tensor, rows: Tensor, count: int
) -> Tensor:
    out = rows.new_empty(len(rows), count)
    longest = reference.MAX_NGRAM
    library.call("ngram_lookup", history, *history.shape, lasts, rows, longest, out, *out.shape)
    return out
