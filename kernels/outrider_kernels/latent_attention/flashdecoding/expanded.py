"""Prefill in the expanded form: plain attention over keys and values made from the latents.

They go to one buffer of a fixed size, which all layers and steps share. A step that needs more
takes several passes: each has some of the sequences, or one head of a very long one.
"""

import functools
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec, SequenceBatch
from outrider_kernels.attention.base import Ints
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.attention.flashdecoding.prefill import Prefill, suits_hopper_kernel
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import LatentAttentionSpec, LatentWeights
from outrider_kernels.latent_attention.flashdecoding.projection_kernels import (
    TILE_FIELDS,
    expand_latents,
)
from outrider_kernels.latent_attention.flashdecoding.shapes import shape_of
from outrider_kernels.latent_attention.flashdecoding.shared_tiles import drop_shared_tiles
from outrider_kernels.transfer import StaticBuffer, upload

_TILE_KEYS = 128  # expanded together, into one page of the buffer
_BUFFER_TILES = 96  # with all heads: 240 MiB for GLM-4.7-Flash
_LARGE_BUFFER_TILES = 320  # on GPUs with the memory for it, whose steps take more chunks
_BREAK_EVEN_QUERIES = 64  # the absorbed form takes as long for so many as expanding a key does


def worth_expanding(queries: Ints, kv_counts: Ints) -> npt.NDArray[np.bool_]:
    """By sequence. A new token costs as much to expand as to absorb; a cached one is extra."""
    cached = kv_counts - queries
    scores = queries * (cached + queries // 2)
    return (queries > 0) & (scores >= _BREAK_EVEN_QUERIES * cached)


def fits_one_pass(queries: Ints, kv_counts: Ints, spec: LatentAttentionSpec) -> bool:
    """Whether the buffer holds all that are worth expanding. Ranks agree, whatever their heads."""
    tile_counts = -(-kv_counts[worth_expanding(queries, kv_counts)] // _TILE_KEYS)
    return bool(tile_counts.sum() <= _buffer_tiles(spec))


class ExpandedPrefill:
    """Takes the sequences that are worth expanding. A graph takes only those of one pass."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_tokens: int | None
    ) -> None:
        longest = -(-spec.max_row_pages * spec.page_tokens // _TILE_KEYS)
        head_tiles = max(_buffer_tiles(spec) * spec.heads, longest)
        self._max_tiles = head_tiles // spec.heads
        self._new_pass = functools.partial(_Pass, fast_paths, graph_tokens, head_tiles)
        self._spec = spec
        self._is_graph = graph_tokens is not None
        self._spare = [self._new_pass(spec)]
        self._spare_by_head: list[_Pass] = []
        self._must_compile = True  # in the warm-up

    def plan(self, sequences: SequenceBatch) -> npt.NDArray[np.bool_]:
        """Returns which sequences it takes."""
        tile_counts = -(-sequences.kv_counts // _TILE_KEYS)
        worth = worth_expanding(sequences.query_counts, sequences.kv_counts)
        groups: list[list[int]] = [[]]
        room, long = [self._max_tiles], []
        for sequence in np.flatnonzero(worth).tolist():
            need = int(tile_counts[sequence])
            if need > self._max_tiles:
                long.append(sequence)
                continue
            if need > room[-1] and not self._is_graph:
                groups.append([])
                room.append(self._max_tiles)
            if need <= room[-1]:
                groups[-1].append(sequence)
                room[-1] -= need
        by_head = [] if self._is_graph else [[sequence] for sequence in long]
        if not self._is_graph:
            if self._must_compile:
                by_head.append([])
            elif not groups[0]:
                groups = []

        self._passes = self._planned(self._spare, self._spec, sequences, groups)
        one_head = replace(self._spec, heads=1)
        passes = self._planned(self._spare_by_head, one_head, sequences, by_head)
        starts, counts = sequences.query_counts.cumsum(), sequences.query_counts
        self._by_head = [
            (one, slice(int((starts - counts)[group].sum()), int(starts[group].sum())))
            for one, group in zip(passes, by_head, strict=True)
        ]
        taken = np.zeros_like(worth)
        taken[[sequence for group in (*groups, *by_head) for sequence in group]] = True
        return taken

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        self._must_compile = False
        for one in self._passes:
            one.run(queries, weights.kv_b, cache, out)
        for one, span in self._by_head:
            heads = out.new_empty(self._spec.heads, len(out), self._spec.value_dim)
            for head, result in enumerate(heads):
                one.run(queries[:, head], weights.kv_b[head], cache, result)
            out[span] = heads[:, span].transpose(0, 1)

    def _planned(
        self,
        spare: "list[_Pass]",
        spec: LatentAttentionSpec,
        sequences: SequenceBatch,
        groups: list[list[int]],
    ) -> "list[_Pass]":
        spare.extend(self._new_pass(spec) for _ in groups[len(spare) :])
        for one, group in zip(spare, groups, strict=False):
            one.plan(sequences, group)
        return spare[: len(groups)]


class _Pass:
    """Expands some sequences into pages of the buffer, a shared prefix once, and attends."""

    def __init__(
        self,
        fast_paths: FastPaths,
        graph_tokens: int | None,
        head_tiles: int,
        spec: LatentAttentionSpec,
    ) -> None:
        self._spec, self._shape = spec, shape_of(spec)
        self._is_graph = graph_tokens is not None
        self._static: StaticBuffer | None = None
        self._max_tiles = max_tiles = head_tiles // spec.heads
        sizes = [head_tiles * _TILE_KEYS * dim for dim in (self._shape.QUERY_DIM, spec.value_dim)]
        self._keys, self._values = _buffer(sum(sizes), spec.dtype, spec.device).split(sizes)
        # Row i of this table is the pages of the tiles from i on.
        self._pages = torch.arange(max_tiles, dtype=torch.int32, device=spec.device)[:, None]
        self._tiles = self._pages.new_zeros(1 + TILE_FIELDS * max_tiles, dtype=torch.int64)
        self._attention = _plain_prefill(spec, fast_paths, graph_tokens, max_tiles)
        self._programs = 2 * tiles.multiprocessors(spec.device)
        self._depth = 128 // spec.dtype.itemsize // (1 + (tiles.capability(spec.device)[0] < 8))

    def plan(self, sequences: SequenceBatch, group: list[int]) -> None:
        self._sequences, max_tiles = sequences, self._max_tiles
        ends, queries = sequences.kv_counts[group], sequences.query_counts[group]
        counts = -(-ends // _TILE_KEYS)
        first_tiles, tile_count = counts.cumsum() - counts, int(counts.sum())
        # One copy: each row's computed tokens, the tiles, and each sequence's row.
        rows_at = max_tiles + 1 + TILE_FIELDS * max_tiles
        table = np.zeros(rows_at + len(sequences.kv_counts), np.int64)
        table[first_tiles], table[max_tiles] = ends - queries, tile_count
        first_keys = (np.arange(tile_count) - first_tiles.repeat(counts)) * _TILE_KEYS
        fields = np.column_stack([np.repeat(group, counts), first_keys, ends.repeat(counts)])
        table[max_tiles + 1 :][: fields.size] = fields.ravel()
        table[rows_at:][group] = first_tiles
        if self._is_graph:
            self._static = self._static or StaticBuffer(len(table), torch.int64, self._spec.device)
            self._static.write(table)
        on_device = self._static.tensor if self._static else upload(table, self._spec.device)
        paging = (sequences.page_table, sequences.page_table.stride(0), sequences.rows)
        sizes = (self._spec.page_tokens, _TILE_KEYS, 128)
        drop_shared_tiles[(1,)](on_device[max_tiles:], *paging, self._tiles, self._pages, *sizes)
        taken = np.zeros_like(sequences.query_counts)
        taken[group] = queries
        located = (self._pages, on_device, on_device[rows_at:], sequences.query_starts)
        self._attention.plan(SequenceBatch(*located, taken, sequences.kv_counts))

    def run(self, queries: Tensor, kv_b: Tensor, cache: Tensor, out: Tensor) -> None:
        table, rows = self._sequences.page_table, self._sequences.rows
        expand_latents[(self._programs,)](
            *(self._tiles, cache, table, table.stride(0), rows, kv_b, self._keys, self._values),
            *(self._shape, self._spec.page_tokens, _TILE_KEYS, 128, self._depth),
            num_warps=8,
            num_stages=3,
            maxnreg=128,  # two programs an SM: one stores while the other multiplies
        )
        self._attention.attend(queries, self._keys, self._values, out)


def _plain_prefill(
    spec: LatentAttentionSpec, fast_paths: FastPaths, graph_tokens: int | None, pages: int
) -> Prefill:
    head_dim, value_dim = spec.nope_dim + spec.rope_dim, spec.value_dim
    sizes = (spec.heads, spec.heads, head_dim, _TILE_KEYS, pages)
    plain = AttentionSpec(*sizes, spec.scale, spec.dtype, spec.device)
    is_aligned = value_dim in range(48, head_dim + 1, 16) and spec.cache_dim % 16 == 0
    if FastPath.FA3 not in fast_paths or not (suits_hopper_kernel(plain) and is_aligned):
        return Prefill(plain, graph_tokens, value_dim=value_dim)
    from outrider_kernels.attention.flashdecoding.prefill import hopper

    return hopper.HopperPrefill(plain, graph_tokens, hopper.hopper_tiling(plain), value_dim)


def _buffer_tiles(spec: LatentAttentionSpec) -> int:
    is_large = tiles.capability(spec.device)[0] in (9, 10) and not spec.sparse
    return _LARGE_BUFFER_TILES if is_large else _BUFFER_TILES


@functools.cache
def _buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)
