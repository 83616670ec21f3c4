"""Guessing a row's next tokens from its earlier ones, on the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ngrams import reference

Continue = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def ngram_lookup_for(device: torch.device, fast_paths: FastPaths) -> Continue:
    """`reference` documents it."""
    if device.type == "cuda":
        from outrider_kernels.ngrams import fused

        return fused.continuation
    library = library_for(fast_paths)
    return reference.continuation if library is None else partial(_on_a_cpu, library)


def _on_a_cpu(library: Library, history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    out = rows.new_empty(len(rows), count)
    longest = reference.LONGEST_MATCH
    library.call("ngram_lookup", history, *history.shape, lasts, rows, longest, out, *out.shape)
    return out
