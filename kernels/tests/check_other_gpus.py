"""Compiles the Triton kernels for cards that need not be here, and checks that they would fit.

On Hopper it also checks that no register is overwritten while the tensor cores read it.
`make test-other-gpus` runs it, without the conftest that turns on Triton's interpreter.
"""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from wgmma_hazards import wgmma_hazards

from outrider_kernels.attention import AttentionSpec, FusedRopeAttention, SequenceBatch
from outrider_kernels.attention.cross import CrossAttentionBackend
from outrider_kernels.attention.flashdecoding import FlashDecodingBackend, tiles
from outrider_kernels.attention.flashdecoding.biased import BiasedBackend
from outrider_kernels.fast_paths import FastPath, choose_fast_paths
from outrider_kernels.hyper_connections import MixWeights, Streams
from outrider_kernels.hyper_connections.constrained import ConstrainedWeights
from outrider_kernels.hyper_connections.constrained.fused import FusedConstrainedConnections
from outrider_kernels.hyper_connections.fused import FusedHyperConnections
from outrider_kernels.indexing import FixedLength, HeadState, RowState
from outrider_kernels.indexing import fused as indexing
from outrider_kernels.latent_attention import LatentAttentionSpec, LatentInputs, LatentWeights
from outrider_kernels.latent_attention.flashdecoding import LatentFlashDecodingBackend
from outrider_kernels.linear_attention import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.chunked import ChunkedDeltaRule, can_chunk
from outrider_kernels.linear_attention.decode import DecodeDeltaRule
from outrider_kernels.linear_attention.fused import FusedDeltaRule
from outrider_kernels.linear_attention.verify import VerifyDeltaRule
from outrider_kernels.linear_attention.workspace import VerifyShape, VerifyWorkspace
from outrider_kernels.lora import LoRAShape
from outrider_kernels.lora.fused import TritonLoRASlots
from outrider_kernels.ngram_embedding import GateWeights, NGramSpec, NGramTable
from outrider_kernels.ngram_embedding.fused import FusedNGramEmbedding
from outrider_kernels.ngrams import fused as ngrams
from outrider_kernels.ops import (
    Activation,
    Experts,
    LayerNormWeights,
    QKNorm,
    RMSNormWeights,
    SoftCap,
    TopKRouting,
)
from outrider_kernels.ops.cuda import CudaOps
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.quantized import repack_quantized, round_to_fp4
from outrider_kernels.sampling import SamplingInputs, fused, masks, penalties, search, truncation
from outrider_kernels.sparse_attention import IndexerSpec, IndexerWeights
from outrider_kernels.sparse_attention.compressed import (
    CompressedAttentionSpec,
    CompressorWeights,
    PagedCache,
)
from outrider_kernels.sparse_attention.compressed.fused import FusedCompressedAttention
from outrider_kernels.sparse_attention.fused import FusedSparseAttention
from outrider_kernels.sparse_attention.latent import IndexerInputs, KeyNorm
from outrider_kernels.sparse_attention.latent.fused import FusedSparseLatentAttention
from outrider_kernels.state_space import StateSpaceSpec
from outrider_kernels.state_space.mamba2 import FastMamba2, is_supported
from outrider_kernels.state_space.mamba2.verify import VerifyMamba2
from outrider_kernels.state_space.sequential import SequentialStateSpace
from state_space_cases import Layer

CARDS = {  # the compute capability, and the KiB of shared memory that a block may have
    "T4": ((7, 5), 64),
    "A100": ((8, 0), 163),
    "A10G": ((8, 6), 99),
    "L4": ((8, 9), 99),
    "H100": ((9, 0), 227),
}


@pytest.fixture
def compiled():
    """The kernels that `card` has compiled."""
    return []


@pytest.fixture(params=CARDS)
def card(request, monkeypatch, compiled):
    """Each launch only compiles. Gives the card's fast paths, and a maker of its tensors."""
    (major, minor), shared_kib = CARDS[request.param]
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(tiles, "capability", lambda _: (major, minor))
    run, needs = triton.JITFunction.run, {}

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled.append(kernel)
        needs[kernel.name] = max(kernel.metadata.shared, needs.get(kernel.name, 0))
        if "wgmma.mma_async" in kernel.asm["ptx"]:
            assert not wgmma_hazards(kernel.asm["cubin"]), kernel.name

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    dtype = torch.bfloat16 if major >= 8 else torch.float16
    yield choose_fast_paths((major, minor), 1), lambda *shape: torch.empty(shape, dtype=dtype)
    assert needs
    assert max(needs.values()) <= shared_kib << 10, needs


@pytest.mark.parametrize("heads", [(32, 8, 128), (14, 2, 64), (8, 4, 256), (16, 2, 256)])
@pytest.mark.parametrize("settings", [{}, {"invariant": True}, {"window": 100, "softcap": 50.0}])
def test_attention(card, heads, settings):
    fast_paths, empty = card
    query_heads, kv_heads, dim = heads
    spec = AttentionSpec(*heads, 16, 8, 0.1, empty().dtype, torch.device("cpu"), **settings)
    backend = FlashDecodingBackend(spec, fast_paths)
    index, ones = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    qkv, cache = empty(1, query_heads + 2 * kv_heads, dim), empty(2, 1, 16, kv_heads, dim)
    rotation = (empty(1, dim).float(), QKNorm(empty(dim), empty(dim), 1e-6))
    queries = CudaOps(fast_paths).rope_and_cache(qkv, cache, index, *rotation)
    CudaOps(fast_paths).rope_and_cache(qkv[:, query_heads:], cache, index, *rotation)  # no queries
    with_drafts = [backend.decode(1, queries) for queries in (5, 16)]
    sequences = SequenceBatch(index.int()[None], index, index[:1], index, ones, 16 * ones)
    (with_image := backend.prefill()).plan(replace(sequences, last_seen=index))
    with_image.run(queries, cache, queries.contiguous())
    for attention in (backend.prefill(), backend.decode(), backend.decode(1), *with_drafts):
        attention.plan(sequences)
        if isinstance(attention, FusedRopeAttention):
            for gates in (None, queries.flatten(1)):
                attention.rope_and_run(qkv, *rotation, cache, queries.contiguous(), gates)
        else:
            attention.run(queries, cache, queries.contiguous())


@pytest.mark.parametrize(
    ("heads", "settings"),
    [
        ((16, 2, 512), {}),
        ((16, 2, 512), {"invariant": True}),
        ((64, 8, 64), {"has_sinks": True}),
        ((64, 8, 64), {"has_sinks": True, "window": 128, "invariant": True}),
        ((16, 8, 256), {"window": 1024, "chunked": True}),
    ],
)
def test_attention_with_wide_heads_sinks_or_chunks(card, heads, settings):
    fast_paths, empty = card
    query_heads, kv_heads, dim = heads
    spec = AttentionSpec(*heads, 16, 512, 0.1, empty().dtype, torch.device("cpu"), **settings)
    backend = FlashDecodingBackend(spec, fast_paths)
    index, ones = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    queries, cache = empty(1, query_heads, dim), empty(2, 1, 16, kv_heads, dim)
    sinks = empty(query_heads).float() if spec.has_sinks else None
    fused_rope, *others = (backend.decode(*size) for size in ((1, 1), (64, 1), (1, 4)))
    for attention in (fused_rope, *others, backend.prefill()):
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, 16 * ones))
        attention.run(queries, cache, queries, sinks)
    if spec.invariant:  # it does not fuse RoPE
        return
    rotation = (empty(1, dim).float(), QKNorm(empty(dim), empty(dim), 1e-6, norms_values=True))
    fused_rope.rope_and_run(
        empty(1, query_heads + kv_heads, dim), *rotation, cache, queries, None, sinks
    )


@pytest.mark.parametrize("card", ["L4", "H100"], indirect=True)
@pytest.mark.parametrize("heads", [(16, 2, 64), (32, 8, 128), (8, 2, 256), (8, 1, 512)])
def test_invariant_attention_sums_adjacent_terms_of_an_fp8_cache(card, compiled, heads):
    fast_paths, empty = card
    spec = AttentionSpec(*heads, 16, 512, 0.1, empty().dtype, torch.device("cpu"), invariant=True)
    spec = replace(spec, fp8_cache=torch.float8_e4m3fn)
    backend = FlashDecodingBackend(spec, fast_paths)
    index, ones = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    queries, cache = empty(1, heads[0], heads[2]), empty(2, 1, 16, *heads[1:]).to(spec.fp8_cache)
    for attention in (backend.prefill(), backend.decode(8), backend.decode(1, 4)):
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, 16 * ones))
        attention.run(queries, cache, queries)
    # A thread that holds more than two adjacent terms deals them out to several instructions.
    widths = re.findall(r"kWidth = (\d+)", "".join(kernel.asm["ttgir"] for kernel in compiled))
    assert set(widths) == {"2"}


def test_cross_attention(card):
    fast_paths, empty = card
    spec = AttentionSpec(20, 20, 64, 16, 94, 0.125, empty().dtype, torch.device("cpu"))
    backend = CrossAttentionBackend(
        spec, None, fast_paths, lambda spec, _, paths: (FlashDecodingBackend(spec, paths), "")
    )
    index, ones = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    queries, cache = empty(1, 20, 64), empty(2, 1, 16, 20, 64)
    CudaOps(fast_paths).rope_and_cache(empty(1, 40, 64), cache, index, None, None)
    for attention in (backend.prefill(32), *map(backend.decode, (1, 4, 64))):
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, 1500 * ones))
        attention.run(queries, cache, queries)


def test_ops_and_sampling(card):
    fast_paths, empty = card
    ops, norm = CudaOps(fast_paths), RMSNormWeights(empty(2048), 1e-6)
    for rows in (1, 2, 4, 8):
        wide = ops.linear(empty(rows, 2048), norm, empty(4096, 2048), None, gated=True)
        ops.linear_add(empty(rows, 2048), wide, empty(2048, 2048), None, 1.0)
    CudaOps(fast_paths, invariant=True).logits(empty(300, 2048), norm, empty(4096, 2048))
    logits, index = empty(1, 128_256).float(), torch.zeros(1, dtype=torch.int64)
    fused.sample(logits, SamplingInputs(index.float(), index, index))
    search.cutoff(logits, logits, logits[:, :1])
    ngrams.ngram_lookup(index.int()[None], index, index, 4)


@pytest.mark.parametrize("feature_size", [0, 4096])
def test_the_index_arithmetic_of_drafts(card, feature_size):
    _, empty = card
    index, features = torch.zeros(1, dtype=torch.int64), empty(1, feature_size)
    state, head = RowState(index, index), HeadState(empty(2, 3, feature_size), index)
    table, drafts = index.int()[None], index[None]
    indexing.slots(PagedTokens(table, index, index, 16))
    indexing.draft_inputs(state, head, index, 2)
    indexing.tokens_to_verify(state, index, drafts)
    indexing.previous_features(head, features, index, index)
    indexing.keep_features(head, features, index, index)
    for fixed in (None, FixedLength(index.double(), index.double(), index.bool())):
        indexing.accept(state, index, index, drafts, (index, index.float()), fixed)
    ngrams.replace_long_matches(table, index, index, index, drafts, drafts)


@pytest.mark.parametrize("vocab_size", [509, 248_320])
def test_penalties_masks_and_truncation(card, vocab_size):
    logits, index = torch.empty(1, vocab_size), torch.zeros(1, dtype=torch.int64)
    penalties.penalize(logits, index, index, index.int()[None], torch.zeros(1, 6))
    masks.apply_masks(logits, index, torch.empty(1, -(-vocab_size // 32), dtype=torch.int32))
    truncation.truncate(logits, index, torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("codes", "group", "has_all_options"),
    [
        (torch.uint8, 128, False),
        (torch.uint8, 64, True),
        (torch.int8, 2048, False),
        (torch.float8_e4m3fn, 128, False),
    ],
)
def test_quantized_gemm(card, codes, group, has_all_options):
    fast_paths, empty = card
    ops, norm = CudaOps(fast_paths), RMSNormWeights(empty(2048), 1e-6)

    def matrix(outputs):
        scales, groups = torch.ones(outputs, 2048 // group), torch.arange(2048) // group
        extras = (
            (scales, torch.ones(16), groups.flip(0)) if has_all_options else (None, None, groups)
        )
        return replace(
            repack_quantized(torch.empty(outputs, 2048, dtype=codes), scales, *extras),
            quantize_activations=True,
        )

    up, down = ops.pack(matrix(4096)), ops.pack(matrix(2048))
    for rows in (1, 2, 64, 200, 1100):
        x = empty(rows, 2048)
        ops.linear_add(x, ops.linear(x, norm, up, None, gated=True), down, None, 1.0)
        stacks = (ops.pack_experts([one] * 2, 2) for one in (up, down))
        ops.fused_moe(
            x,
            x,
            norm,
            lambda x, _: empty(len(x), 2).float(),
            TopKRouting(1, True),
            Experts(*stacks),
        )


@pytest.mark.parametrize(("fp4_format", "dtype"), [("mxfp4", None), ("nvfp4", torch.float16)])
def test_fp4_gemm(card, fp4_format, dtype):
    fast_paths, empty = card
    ops, routing = CudaOps(fast_paths), TopKRouting(1, True)
    up, down = (round_to_fp4(torch.ones(outputs, 1440), fp4_format) for outputs in (2880, 1440))
    experts = Experts(ops.pack_experts([up] * 2, 2), ops.pack_experts([down] * 2, 2))
    for rows in (12, 100, 1100):
        x = empty(rows, 1440).to(dtype)
        inner = ops.linear(x, None, experts.up[0], None, gated=True)
        ops.linear_add(x, inner, experts.down[0], None, 1.0)
        ops.fused_moe(x, x, None, lambda x, _: empty(len(x), 2).float(), routing, experts)


def test_fp4_logits(card):
    fast_paths, empty = card
    ops = CudaOps(fast_paths)
    lm_head = ops.pack(round_to_fp4(torch.ones(16400, 256), "nvfp4"))
    for rows in (1, 8, 64):
        ops.logits(empty(rows, 256), None, lm_head)


@pytest.mark.parametrize(("fp4_format", "rows"), [("mxfp4", 1), ("nvfp4", 4)])
def test_fp4_gemv(card, fp4_format, rows):
    fast_paths, empty = card
    ops, norm, x = CudaOps(fast_paths), RMSNormWeights(empty(704), 1e-6), empty(rows, 704)
    up, down = (round_to_fp4(torch.ones(outputs, 704), fp4_format) for outputs in (1408, 704))
    experts = Experts(ops.pack_experts([up] * 8, 8), ops.pack_experts([down] * 8, 8))
    ops.linear_add(x, ops.linear_geglu(x, norm, experts.up[0], None), experts.down[0], None, 1.0)
    ops.fused_moe(x, x, norm, lambda *_: empty(rows, 8).float(), TopKRouting(2, True), experts)


@pytest.mark.parametrize("fp8", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_lora_and_an_fp8_cache(card, fp8):
    fast_paths, empty = card
    index, ones, cpu = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64), torch.device("cpu")
    slots = TritonLoRASlots(LoRAShape(8, 192, 6144, 4096), empty().dtype, cpu)
    slots.add(empty(2, 6144), empty(2, 4096), None, slots.group(index))
    if tiles.capability(cpu) < ((8, 9) if fp8 == torch.float8_e4m3fn else (8, 0)):
        return
    spec = AttentionSpec(32, 8, 128, 16, 8, 0.1, empty().dtype, cpu, fp8_cache=fp8)
    backend, cache = (FlashDecodingBackend(spec, fast_paths), empty(2, 1, 16, 8, 128).to(fp8))
    queries = CudaOps(fast_paths).rope_and_cache(empty(1, 48, 128), cache, index, None, None)
    for attention in (backend.prefill(), backend.decode(1)):
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, 16 * ones))
        attention.run(queries, cache, queries.contiguous())


def test_geglu_and_capped_logits(card):
    fast_paths, empty = card
    ops, weight = CudaOps(fast_paths), empty(32768, 2816)
    for rows in (1, 50, 256) if "small-batches" in fast_paths else ():  # the others use cuBLAS
        ops.capped_logits(empty(rows, 2816), None, weight, SoftCap(30.0))
    CudaOps(fast_paths, invariant=True).linear_geglu(empty(300, 2816), None, weight, None)


def test_moe_and_the_delta_rule(card):
    fast_paths, empty = card
    ops, norm = CudaOps(fast_paths), RMSNormWeights(empty(2048), 1e-6)
    for rows in (1, 2, 50, 500):
        x, stacks = empty(rows, 2048), (empty(8, 1536, 2048), empty(8, 2048, 768))
        ops.fused_moe(
            x,
            x,
            norm,
            lambda x, _: empty(len(x), 8).float(),
            TopKRouting(2, True),
            Experts(*stacks),
        )
    ops.rms_norm_add(x, [(ops.act_and_mul(x, x, "gelu_tanh"), None)], norm)
    ops.rms_norm_add(x, [(x, norm)] * 2, norm, empty(1), [norm] * 3)
    made_for = (DeltaRuleSpec(16, 32, 128, 128), 16, torch.device("cpu"), None)
    index, ones, floats = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64), empty(1).float()
    pdl = "dependent-launch" in fast_paths
    for rule in (FusedDeltaRule(*made_for), DecodeDeltaRule(*made_for, pdl=pdl)):
        rule.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
        rule.run(x, x, DeltaRuleWeights(*[floats] * 4, 1e-6), empty(1, 32, 16).float(), x)


def test_hyper_connections_and_ngram_embeddings(card):
    fast_paths, empty = card
    ops = FusedHyperConnections(fast_paths)
    weights = MixWeights(empty(4, 2048).float(), empty(260, 8192), empty(8192, 256), 1e-6)
    for rows in (1, 8, 200, 3000):
        ops.mix(Streams(empty(rows, 4, 2048), empty(rows, 2048), empty(rows, 4).float()), weights)
    spec, index = NGramSpec(3, 8, 0, 8192, 4), torch.zeros(2, dtype=torch.int64)
    embedding, floats = FusedNGramEmbedding(spec, empty().dtype, fast_paths), empty(1).float()
    located = empty(*spec.cache_shape(1)).float(), PagedTokens(index.int()[None], index, index, 16)
    for rows, values in ((empty(8, 128), None), (empty(8, 128).byte(), floats)):
        embedding.look_up(index, NGramTable(rows, values, range(8), *[index] * 3), *located)
    gate = GateWeights(*[floats] * 4, 1e-6)
    embedding.add(empty(2, 4, 2048), empty(2, 5, 2048), gate, index, *located)


@pytest.mark.parametrize(("heads", "dim", "invariant"), [(4, 128, False), (16, 256, True)])
def test_sparse_attention(card, heads, dim, invariant):
    fast_paths, empty = card
    spec = AttentionSpec(16, 2, 256, 16, 8, 0.1, empty().dtype, torch.device("cpu"), invariant)
    ops = FusedSparseAttention(spec, IndexerSpec(heads, dim, 64, 4, 512), fast_paths)
    index, angles = torch.zeros(2, dtype=torch.int64), empty(2, 256).float()
    located = empty(1, 20, dim), PagedTokens(index.int()[None], index, index, 16)
    norms = IndexerWeights(empty(dim), empty(dim), 1e-6)
    queries = ops.index(empty(2, heads + 1, dim), norms, angles, angles, *located)
    ops.attend(empty(2, 16, 256), empty(2, 1, 16, 2, 256), queries, *located, 32768)


@pytest.mark.parametrize(("heads", "index_heads"), [(16, 64), (64, 32)])
def test_sparse_latent_attention(card, heads, index_heads):
    fast_paths, empty = card
    sizes = heads, 512, 128, 64, 128, 16, 8
    spec = LatentAttentionSpec(*sizes, 0.1, empty().dtype, torch.device("cpu"))
    ops = FusedSparseLatentAttention(spec, IndexerSpec(index_heads, 128, 64, 1, 2048), fast_paths)
    index, index_cache = torch.zeros(1, dtype=torch.int64), empty(1, 16, 128)
    inputs = IndexerInputs(empty(1, index_heads, 128), empty(1, 128), empty(1, 64).float(), index)
    ops.rope_and_cache(inputs, KeyNorm(empty(128), empty(128), 1e-6), index_cache)
    tokens = PagedTokens(index.int()[None], index, index, 16)
    selected = ops.select(inputs.queries, empty(1, index_heads), index_cache, tokens, 131072)
    weights, out = LatentWeights(None, empty(heads, 256, 512)), empty(1, heads, 128)
    ops.attend(empty(1, heads, 192), weights, empty(1, 16, 576), selected, index, out)


@pytest.mark.parametrize(("heads", "group"), [(16, 0), (16, 4), (64, 4), (64, 128)])
def test_compressed_attention(card, heads, group):
    fast_paths, empty = card
    indexer = IndexerSpec(64, 128, 64, 4, 512) if group == 4 else None
    sizes = heads, 512, 64, 128, group, indexer, 1e-6, 16
    spec = CompressedAttentionSpec(*sizes, empty().dtype, torch.device("cpu"))
    ops, index = FusedCompressedAttention(spec, fast_paths), torch.zeros(1, dtype=torch.int64)
    tokens, angles = PagedTokens(index.int()[None], index, index, 16), empty(1, 512).float()
    queries, window = empty(1, heads, 512), PagedCache(empty(1, 16, 512), tokens)
    ops.rotate(queries, angles, empty(512))
    ops.rotate(queries, angles, inverse=True)
    entries = selected = None
    for dim in {0: (), 4: (128, 512), 128: (512,)}[group]:
        entries = PagedCache(empty(1, spec.page_entries, dim), tokens)
        weights = CompressorWeights(empty(group, dim * (2 if indexer else 1)).float(), empty(dim))
        ops.compress(window, weights, angles, entries)
        if dim == 128:
            selected = ops.select(empty(1, 64, 128), empty(1, 64), entries, 1 << 20)
    ops.attend(queries, empty(heads).float(), window, entries, selected)


def test_constrained_hyper_connections(card):
    _, empty = card
    ops, streams, floats = FusedConstrainedConnections(), empty(2, 4, 7168), empty(24).float()
    weights = ConstrainedWeights(floats, floats, 1e-6, 1e-6, 20)
    ops.expand(streams, *ops.collapse(streams, empty(2, 2, 24).float(), weights))


@pytest.mark.parametrize("in_float32", [False, True])
def test_the_delta_rule_with_a_decay_for_each_channel(card, in_float32):
    fast_paths, empty = card
    spec, cpu = DeltaRuleSpec(32, 32, 128, 128, decays_by_channel=True), torch.device("cpu")
    made_for, pdl = (spec, 16, cpu, None), FastPath.DEPENDENT_LAUNCH in fast_paths
    rules = [FusedDeltaRule(*made_for), DecodeDeltaRule(*made_for, pdl=pdl)]
    index, ones, floats = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64), empty(1).float()
    x = empty(1, 20512).float() if in_float32 else empty(1, 20512)
    for rule in [*rules, *[ChunkedDeltaRule(*made_for)] * can_chunk(spec, cpu)]:
        rule.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
        rule.run(x, x, DeltaRuleWeights(*[floats] * 4, 1e-6), torch.empty(spec.cache_shape(1)), x)


@pytest.mark.parametrize("in_float32", [False, True])
def test_the_chunked_delta_rule(card, in_float32):
    _, empty = card
    spec, cpu = DeltaRuleSpec(16, 32, 128, 128), torch.device("cpu")
    rule = (ChunkedDeltaRule if can_chunk(spec, cpu) else FusedDeltaRule)(spec, 16, cpu, None)
    index, ones, floats = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64), empty(1).float()
    x = empty(1, 12288).float() if in_float32 else empty(1, 12288)
    rule.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
    rule.run(x, x, DeltaRuleWeights(*[floats] * 4, 1e-6), torch.empty(spec.cache_shape(1)), x)


@pytest.mark.parametrize(
    "spec",
    [
        DeltaRuleSpec(16, 32, 128, 128),
        DeltaRuleSpec(32, 32, 128, 128, True),
        StateSpaceSpec.mamba2(64, 64, 8, 128),
        StateSpaceSpec.mamba2(32, 128, 2, 256),
    ],
)
def test_verifying_drafts_on_a_state(card, spec):
    fast_paths, empty = card
    cpu, index, ones = torch.device("cpu"), torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    kind = VerifyDeltaRule if isinstance(spec, DeltaRuleSpec) else VerifyMamba2
    made_for = (spec, VerifyShape(16, 4, 1), VerifyWorkspace(1, empty().dtype, cpu))
    kernel = kind(*made_for, pdl="dependent-launch" in fast_paths)
    kernel.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
    x, cache = empty(4, spec.input_size), torch.empty(spec.cache_shape(1))
    if kind is VerifyDeltaRule:
        kernel.run(x, x, DeltaRuleWeights(*[empty(1).float()] * 4, 1e-6), cache, x)
    else:
        Layer(spec, cpu).run(kernel, x, cache, empty(4, spec.channels))
    kernel.commit(index)


@pytest.mark.parametrize(
    ("spec", "norm_groups", "invariant"),
    [
        (StateSpaceSpec.mamba2(64, 64, 8, 128), 8, False),
        (StateSpaceSpec.mamba2(64, 64, 8, 128), 1, True),
        (StateSpaceSpec.mamba2(32, 128, 2, 256), 0, False),
        (StateSpaceSpec.mamba(5120, 16), 0, False),
        (StateSpaceSpec.short_conv(2048), 0, False),
    ],
)
def test_state_space_layers(card, spec, norm_groups, invariant):
    _, empty = card
    cpu, index, ones = torch.device("cpu"), torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    kind = FastMamba2 if is_supported(spec, cpu) and not invariant else SequentialStateSpace
    layer, cache = Layer(spec, cpu, norm_groups), torch.empty(spec.cache_shape(1))
    for decode in (False, True):
        pdl = decode and tiles.capability(cpu) >= (9, 0)
        kernel = kind(spec, 16, cpu, None, decode=decode, pdl=pdl)
        kernel.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
        layer.run(kernel, empty(1, sum(layer.widths)), cache, empty(1, spec.channels))


@pytest.mark.parametrize("codes", [None, torch.uint8, torch.float8_e4m3fn])
def test_moe_with_many_experts_and_a_shared_one(card, codes):
    fast_paths, empty = card
    ops, norm, routing = (
        CudaOps(fast_paths),
        RMSNormWeights(empty(512), 1e-6),
        TopKRouting(3, True, True),
    )

    def stack(outputs, inputs):
        if codes is None:
            return empty(513, outputs, inputs)
        scales, groups = torch.ones(outputs, inputs // 128), torch.arange(inputs) // 128
        one = repack_quantized(
            torch.empty(outputs, inputs, dtype=codes), scales, None, None, groups
        )
        return ops.pack_experts([one] * 513, 513)

    stacks = stack(256, 512), stack(512, 128)
    for x in (empty(1, 512), empty(64, 512)):
        ops.fused_moe(
            None, x, norm, lambda x, _: empty(len(x), 528).float(), routing, Experts(*stacks)
        )


@pytest.mark.parametrize("codes", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["relu2", "silu"])
def test_moe_with_grouped_routing_and_experts_on_other_ranks(card, kind, codes):
    fast_paths, empty = card
    ops, norm = CudaOps(fast_paths), RMSNormWeights(empty(512), 1e-6)

    def stack(outputs, inputs):
        one = torch.ones(outputs, inputs, dtype=empty().dtype)
        if codes == "fp8":
            scales, groups = torch.ones(outputs, inputs // 128), torch.arange(inputs) // 128
            one = repack_quantized(one.to(torch.float8_e4m3fn), scales, None, None, groups)
            one = replace(one, quantize_activations=True)
        return ops.pack_experts([round_to_fp4(one, codes) if codes == "nvfp4" else one] * 18, 18)

    routing = TopKRouting(4, True, 2, "sigmoid", False, groups=4, top_groups=2, experts_after=32)
    experts = Experts(stack(256, 512), stack(512, 256), Activation(kind))
    experts = replace(experts, correction_bias=empty(48).float())
    if kind == "silu":
        routing = TopKRouting(4, True, 2, "sqrt_softplus", False, scale=1.5, experts_before=32)
        experts = Experts(experts.up, stack(512, 128), fixed_ids=empty(64, 4).int())
    for x in (empty(1, 512), empty(64, 512)):
        ops.fused_moe(x, x, norm, lambda x, _: empty(len(x), 48).float(), routing, experts)


@pytest.mark.parametrize("kind", ["clamped_swiglu", "gelu_tanh", "silu"])
def test_moe_with_biases_scales_or_weighed_inputs(card, kind):
    fast_paths, empty = card
    ops, norm = CudaOps(fast_paths), RMSNormWeights(empty(512), 1e-6)
    extras, routing = {
        "clamped_swiglu": ((empty(32, 256), empty(32, 512)), TopKRouting(4, True)),
        "gelu_tanh": ((None, None, empty(32).float()), TopKRouting(8, True)),
        "silu": ((), TopKRouting(1, False, True, "sigmoid", False, True)),
    }[kind]
    experts = Experts(empty(32, 256, 512), empty(32, 512, 128), Activation(kind, 1.7, 7.0), *extras)
    for x in (empty(1, 512), empty(64, 512)):
        ops.fused_moe(x, x, norm, lambda x, _: empty(len(x), 32).float(), routing, experts)


@pytest.mark.parametrize("sizes", [(20, 512, 192, 64, 256), (128, 512, 128, 64, 128)])
def test_latent_attention(card, sizes):
    fast_paths, empty = card
    heads, rank, nope, rope, value = sizes
    spec = LatentAttentionSpec(*sizes, 16, 512, 0.1, empty().dtype, torch.device("cpu"))
    backend = LatentFlashDecodingBackend(spec, fast_paths)
    index, ones = torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    weights = LatentWeights(RMSNormWeights(empty(rank), 1e-5), empty(heads, nope + value, rank))
    queries, cache, out = empty(1, heads, nope + rope), empty(1, 16, 576), empty(1, heads, value)
    inputs = LatentInputs(queries, empty(1, 576), empty(1, rope).float(), index)
    for attention in (backend.prefill(64), backend.decode(64), one_row := backend.decode(1)):
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
        attention.rope_and_cache(inputs, weights, cache)
        attention.run(queries, weights, cache, out)
    one_row.rope_and_run(inputs, weights, cache, out)


@pytest.mark.parametrize("invariant", [False, True])
def test_latents_in_unaligned_slots_are_not_read_16_bytes_at_once(card, compiled, invariant):
    """The latent is 144 bytes, and a slot 168."""
    fast_paths, empty = card
    cpu, index, ones = torch.device("cpu"), torch.zeros(2, dtype=torch.int64), np.ones(1, np.int64)
    spec = LatentAttentionSpec(4, 72, 20, 12, 24, 16, 8, 0.1, empty().dtype, cpu, invariant)
    attention = LatentFlashDecodingBackend(spec, fast_paths).decode(1)
    attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
    weights = LatentWeights(None, empty(4, 44, 72))
    attention.run(empty(1, 4, 32), weights, empty(1, 16, 84), empty(1, 4, 24))
    (kernel,) = (one for one in compiled if one.name in ("prefill_latents", "decode_latents"))
    assert not re.findall(r"cp\.async\.cg|ld\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"])


@pytest.mark.parametrize("in_float32", [False, True])
@pytest.mark.parametrize(
    ("heads", "window", "has_bias"),
    [
        ((12, 12, 32), None, False),
        ((12, 12, 64), None, False),
        ((12, 12, 64), 64, False),
        ((12, 12, 64), None, True),
        ((8, 8, 128), None, False),
        ((8, 8, 128), None, True),
        ((3, 1, 256), 256, False),
        ((3, 1, 256), None, False),
    ],
)
def test_encoders(card, heads, window, has_bias, in_float32):
    fast_paths, empty = card
    (query_heads, kv_heads, dim), empty = heads, torch.empty if in_float32 else empty
    ops, index = CudaOps(fast_paths), torch.zeros(2, dtype=torch.int64)
    parts = empty(1, query_heads + 2 * kv_heads, dim).split([query_heads, kv_heads, kv_heads], 1)
    bias = torch.empty(query_heads, 257) if has_bias else None
    ops.rope(parts[0], torch.empty(1, dim), RMSNormWeights(empty(dim), 1e-6))
    x = ops.encoder_attention(*parts, index, 0.1, window, bias)
    ops.layer_norm(ops.act_and_mul(x, x, "gelu"), LayerNormWeights(x[0], x[0], 1e-12), x)
    if has_bias:
        attention = BiasedBackend(AttentionSpec(*heads, 16, 8, 1.0, x.dtype, x.device)).decode(1)
        ones = np.ones(1, np.int64)
        attention.plan(SequenceBatch(index.int()[None], index, index[:1], index, ones, ones))
        attention.run_biased(parts[0], empty(2, 1, 16, kv_heads, dim), x, bias)
