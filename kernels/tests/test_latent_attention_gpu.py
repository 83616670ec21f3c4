"""The GPU back ends of latent attention against the expanded equations.

Pages are scattered, and every unwritten slot holds NaN.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.latent_attention import (
    FusedLatentAttention,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
    choose_latent_backend,
    reference,
)
from outrider_kernels.norm_rope.reference import RMSNormWeights

pytest.importorskip("triton")

from outrider_kernels.latent_attention.flashdecoding import LatentFlashDecodingBackend, expanded

TINY = (3, 40, 24, 8, 20)  # heads, rank, nope, rope, value
GLM, DEEPSEEK = (20, 512, 192, 64, 256), (16, 512, 128, 64, 128)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def spec_of(sizes, dtype, device, pages=32):
    return LatentAttentionSpec(*sizes, 16, pages, (sizes[2] + sizes[3]) ** -0.5, dtype, device)


class Step:
    """Random inputs for sequences of (cached tokens, queries), and the right results.

    `shared` has, for some of the sequences, which of their pages are those of the first.
    """

    def __init__(self, spec, lengths, rotates=True, shared=None):
        torch.manual_seed(0)
        self.spec, rank = spec, spec.kv_lora_rank
        cached, self.counts = np.array(lengths).T
        self.kv_counts, tokens = cached + self.counts, int(self.counts.sum())
        with torch.device(spec.device):
            self.rows = torch.randperm(len(lengths) + 1)[1:]
            table = torch.randperm((len(lengths) + 1) * spec.max_row_pages)
            self.table = table.view(-1, spec.max_row_pages).int()
            for sequence, pages in (shared or {}).items():
                self.table[self.rows[sequence], pages] = self.table[self.rows[0], pages]
            self.computed = torch.zeros(len(self.table), dtype=torch.int64)
            self.computed[self.rows] = torch.tensor(cached)
            self.cache = torch.full(spec.cache_shape(len(table)), torch.nan, dtype=spec.dtype)
            slots = []
            for row, past, end in zip(self.rows, cached, self.kv_counts, strict=True):
                at = torch.arange(end)
                slots.append(self.table[row, at // 16].long() * 16 + at % 16)
                self.cache.flatten(0, 1)[slots[-1][:past]] = self._random(past, spec.cache_dim)
            kv_b = self._random(spec.heads, spec.nope_dim + spec.value_dim, rank) * rank**-0.5
            self.weights = LatentWeights(RMSNormWeights(1 + self._random(rank) / 4, 1e-5), kv_b)
            angles = 6 * torch.rand(tokens, spec.rope_dim // 2)
            self.inputs = LatentInputs(
                2 * self._random(tokens, spec.heads + 1, spec.nope_dim + spec.rope_dim),
                3 * self._random(tokens, spec.cache_dim + 16),
                torch.cat([angles.cos(), angles.sin()], 1) if rotates else None,
                torch.cat([one[past:] for one, past in zip(slots, cached, strict=True)]),
            )
            inputs, self.written = self.fresh_inputs(), self.cache.clone()
            reference.rope_and_cache(inputs, self.weights, self.written)
            queries = inputs.queries.split(self.counts.tolist())
            self.expected = torch.cat(list(map(self._attend, queries, slots)))

    def fresh_inputs(self, tokens=slice(None)):
        queries, latents, cos_sin, slots = self.inputs
        strided = (queries.clone()[tokens, 1:], latents.clone()[tokens, 16:])
        return LatentInputs(*strided, None if cos_sin is None else cos_sin[tokens], slots[tokens])

    def sequences(self, chosen=slice(None)):
        starts = np.array([0, *self.counts.cumsum()])[chosen.start :]
        located = (self.table, self.computed, self.rows[chosen], self.rows.new_tensor(starts))
        return SequenceBatch(*located, self.counts[chosen], self.kv_counts[chosen])

    def run(self, *planned, fused=False):
        inputs, cache = self.fresh_inputs(), self.cache.clone()
        out = torch.full_like(self.expected, torch.nan, dtype=self.spec.dtype)
        if fused:
            planned[0].rope_and_run(inputs, self.weights, cache, out)
        else:
            planned[0].rope_and_cache(inputs, self.weights, cache)
            for attention in planned:
                attention.run(inputs.queries, self.weights, cache, out)
        tolerance = TOLERANCES[self.spec.dtype]
        close = {"atol": tolerance, "rtol": tolerance}
        torch.testing.assert_close(cache, self.written, equal_nan=True, **close)
        torch.testing.assert_close(out.float(), self.expected, **close)
        return out

    def check(self, attention):
        attention.plan(self.sequences())
        if isinstance(attention, FusedLatentAttention):
            self.run(attention, fused=True)
        return self.run(attention)

    def _random(self, *shape):
        return torch.randn(*shape).to(self.spec.dtype)

    def _attend(self, queries, slots):
        spec, at = self.spec, torch.arange(len(slots))
        latents, shared = (
            self.written.flatten(0, 1)[slots].float().split([spec.kv_lora_rank, spec.rope_dim], 1)
        )
        hidden = at > at[len(slots) - len(queries) :, None]
        heads = []
        for of_head, kv_b in zip(queries.float().unbind(1), self.weights.kv_b.float(), strict=True):
            keys, values = (latents @ kv_b.T).split([spec.nope_dim, spec.value_dim], 1)
            scores = of_head @ torch.cat([keys, shared], 1).T * spec.scale
            heads.append(scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values)
        return torch.stack(heads, 1)


@pytest.fixture
def tiny(device, fast_paths):
    spec = spec_of(TINY, torch.float32, device)
    return spec, LatentFlashDecodingBackend(spec, fast_paths)


@pytest.mark.parametrize(
    ("graph_rows", "queries", "cached"),
    [
        (1, 1, [200]),
        pytest.param(None, 1, [0, 300, 17], marks=pytest.mark.slow),
        pytest.param(2, 3, [126, 200], marks=pytest.mark.slow),
        pytest.param(2, 8, [60, 3], marks=pytest.mark.slow),
        pytest.param(1, 9, [60], marks=pytest.mark.slow),
    ],
)
def test_decode(tiny, graph_rows, queries, cached):
    spec, backend = tiny
    Step(spec, [(past, queries) for past in cached]).check(backend.decode(graph_rows, queries))


def test_a_prefill_expands_some_sequences_and_absorbs_others(tiny):
    spec, backend = tiny
    step = Step(spec, [(70, 2), (0, 9)], rotates=False)
    assert expanded.worth_expanding(step.counts, step.kv_counts).tolist() == [False, True]
    step.check(backend.prefill())


@pytest.mark.slow
@pytest.mark.parametrize("graph_tokens", [None, 400])
def test_a_prefill_that_overflows_the_expanded_buffer(tiny, monkeypatch, graph_tokens):
    monkeypatch.setattr(expanded, "_buffer_tiles", lambda _: 2)
    spec, backend = tiny
    attention = backend.prefill(graph_tokens)
    Step(spec, [(0, 5), (200, 70), (70, 70), (0, 3)]).check(attention)
    Step(spec, [(0, 3), (20, 1), (0, 2), (9, 1)]).check(attention)


@pytest.mark.parametrize(
    ("lengths", "suits"),
    [
        ([(0, 5), (58, 70)], True),
        ([(0, 5), (59, 70)], False),
        ([(200, 100)], False),
        ([(0, 256), (9000, 3)], True),
    ],
)
def test_a_graph_suits_chunks_that_it_has_room_to_expand(tiny, monkeypatch, lengths, suits):
    monkeypatch.setattr(expanded, "_buffer_tiles", lambda _: 2)
    (spec, backend), (cached, counts) = tiny, np.array(lengths).T
    assert backend.suits_graph(counts, cached + counts) == suits
    for never_expands in (replace(spec, invariant=True), replace(spec, sparse=True)):
        assert LatentFlashDecodingBackend(never_expands).suits_graph(counts, cached + counts)


@pytest.mark.gpu
def test_a_graph_expands_several_long_contexts(device, fast_paths):
    spec = spec_of(GLM, torch.bfloat16, device, pages=640)
    attention = LatentFlashDecodingBackend(spec, fast_paths).prefill(2048)
    lengths = [(10_000, 240), (9472, 768), (9472, 768), (9900, 250)]
    for shared in (None, {1: slice(256), 3: slice(300)}):
        Step(spec, lengths, shared=shared).check(attention)


@pytest.mark.slow
def test_only_whole_tiles_on_the_same_pages_are_expanded_once(tiny, monkeypatch):
    monkeypatch.setattr(expanded, "_BREAK_EVEN_QUERIES", 0)
    spec, backend = tiny
    attention = backend.prefill(8)
    lengths = [(260, 2), (390, 3), (140, 1), (250, 2)]
    shared = {1: slice(16), 2: slice(7), 3: slice(15)}
    for sharing, tile_count in ((shared, 8), (None, 11)):
        Step(spec, lengths, shared=sharing).check(attention)
        assert attention._expanded._passes[0]._tiles[0] == tile_count


@pytest.mark.slow
def test_a_prefill_graph_leaves_each_kernel_its_own_tokens(tiny):
    spec, backend = tiny
    step, decode, prefill = (
        Step(spec, [(90, 1), (5, 1), (40, 3), (0, 6)]),
        *(create(11) for create in (backend.decode, backend.prefill)),
    )
    decode.plan(step.sequences(slice(0, 2)))
    prefill.plan(step.sequences(slice(2, 4)))
    step.run(prefill, decode)


@pytest.mark.slow
def test_a_split_prefill(device, fast_paths):
    spec = spec_of(TINY, torch.float16, device, pages=80)
    Step(spec, [(1200, 2)]).check(LatentFlashDecodingBackend(spec, fast_paths).prefill())


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        pytest.param(TINY, torch.float16, marks=pytest.mark.slow),
        pytest.param(GLM, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_invariant_decode_has_the_bits_of_a_prefill(device, fast_paths, sizes, dtype):
    spec = replace(spec_of(sizes, dtype, device), invariant=True)
    backend, step = LatentFlashDecodingBackend(spec, fast_paths), Step(spec, [(120, 13)])
    whole, decode = step.check(backend.prefill()), backend.decode(1)
    for token in (0, 7, 12):
        step.computed[step.rows] = 120 + token
        one = replace(step.sequences(), query_counts=np.array([1]))
        starts = one.query_starts.clamp(max=1)
        decode.plan(replace(one, query_starts=starts, kv_counts=np.array([121 + token])))
        inputs, out = step.fresh_inputs(), torch.empty_like(whole[:1])
        decode.rope_and_cache(inputs, step.weights, step.cache)
        decode.run(inputs.queries[token : token + 1], step.weights, step.cache, out)
        assert torch.equal(out[0], whole[token])


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "queries"), [(GLM, 3), ((128, *DEEPSEEK[1:]), 1)])
def test_decode_with_heads_in_several_groups(device, fast_paths, sizes, queries):
    spec = spec_of(sizes, torch.bfloat16, device, pages=256)
    attention = LatentFlashDecodingBackend(spec, fast_paths).decode(8, queries)
    Step(spec, [(3000, queries), (62, queries), (0, queries)]).check(attention)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flashdecoding", "flashinfer"])
@pytest.mark.parametrize("sizes", [GLM, DEEPSEEK])
def test_real_heads(device, fast_paths, name, sizes):
    spec = spec_of(sizes, torch.bfloat16, device, pages=256)
    # With no fast path, all of flashinfer's decoding is its own.
    backend, _ = choose_latent_backend(
        spec, name, fast_paths if name != "flashinfer" else frozenset()
    )
    Step(spec, [(3000, 1)]).check(backend.decode(1))
    Step(spec, [(97 * row, 1) for row in range(16)]).check(backend.decode(16))
    Step(spec, [(3000, 5), (40, 2)]).check(backend.prefill())
    Step(spec, [(3000, 200), (0, 300), (2000, 7)]).check(backend.prefill())
