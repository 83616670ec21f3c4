"""Latent attention's reference and CPU kernels, against the equations with expanded keys."""

import numpy as np
import pytest
import torch

from instruction_sets import require
from outrider_kernels.attention import SequenceBatch
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.latent_attention import (
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
    choose_latent_backend,
)
from outrider_kernels.ops import RMSNormWeights

# Heads, kv_lora_rank, and the sizes without RoPE, with it, and of the values.
SIZES = {"glm": (4, 512, 192, 64, 256), "odd": (3, 43, 13, 6, 11)}


class Layer:
    """One sequence's random inputs, and a cache of scattered pages that is full of NaN."""

    def __init__(self, instructions, sizes, dtype, tokens, rotates=True):
        torch.manual_seed(0)
        heads, rank, nope, rope, value = SIZES[sizes]
        pages, scale = tokens // 16 + 2, (nope + rope) ** -0.5
        self.spec = LatentAttentionSpec(*SIZES[sizes], 16, pages, scale, dtype, torch.device("cpu"))
        paths = frozenset([require(instructions)] if instructions else [])
        self.backend = choose_latent_backend(self.spec, None, paths)[0]
        assert self.backend.supports_graphs == bool(instructions)
        kv_b = (torch.randn(heads, nope + value, rank) * rank**-0.5).to(dtype)
        norm = RMSNormWeights((1 + torch.randn(rank) / 5).to(dtype), 0.1)
        self.weights = LatentWeights(norm, kv_b)
        self.widths = [heads * (nope + rope), rank + rope]
        self.projected = torch.randn(tokens, sum(self.widths)).to(dtype)
        angles = 6 * torch.rand(tokens, rope // 2)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1) if rotates else None
        self.table = torch.randperm(2 * pages).view(2, -1).int()

    def run(self, counts):
        """Two rows have the same tokens, which they take so many at a time."""
        spec, outputs, start = self.spec, [], 0
        cache = torch.full(spec.cache_shape(self.table.numel()), torch.nan, dtype=spec.dtype)
        for count in counts:
            at = torch.arange(start, start + count).repeat(2)
            rows = torch.tensor([1, 0])
            slots = self.table[rows.repeat_interleave(count), at // 16] * 16 + at % 16
            queries, latents = self.projected[at].split(self.widths, 1)  # strided, as in the model
            cos_sin = None if self.cos_sin is None else self.cos_sin[at]
            inputs = LatentInputs(queries.unflatten(1, (spec.heads, -1)), latents, cos_sin, slots)
            kernel = self.backend.decode(queries=count) if count < 5 else self.backend.prefill()
            on_device = torch.tensor([start] * 2), rows, torch.arange(3) * count
            start += count
            kernel.plan(SequenceBatch(self.table, *on_device, np.full(2, count), np.full(2, start)))
            out = queries.new_full((2 * count, spec.heads, spec.value_dim), torch.nan)
            kernel.rope_and_cache(inputs, self.weights, cache)
            kernel.run(inputs.queries, self.weights, cache, out)
            outputs.append(out.unflatten(0, (2, -1)))
        return torch.cat(outputs, 1)

    def expected(self):
        spec, ((gains, eps), kv_b) = self.spec, self.weights
        queries, latents = self.projected.double().split(self.widths, 1)
        queries = queries.unflatten(1, (spec.heads, -1))
        latents, shared = latents.split([spec.kv_lora_rank, spec.rope_dim], 1)
        latents = latents * (latents.square().mean(1, keepdim=True) + eps).rsqrt() * gains
        expanded = torch.einsum("tr,hor->tho", latents, kv_b.double())
        keys, values = expanded.split([spec.nope_dim, spec.value_dim], 2)
        keys = torch.cat([keys, shared[:, None].expand(-1, spec.heads, -1)], 2)
        for x in (queries, keys) if self.cos_sin is not None else ():
            pairs = torch.complex(*x[..., spec.nope_dim :].chunk(2, 2))
            pairs = pairs * torch.complex(*self.cos_sin[:, None].chunk(2, 2))
            x[..., spec.nope_dim :] = torch.cat([pairs.real, pairs.imag], 2)
        by_head = (x.transpose(0, 1) for x in (queries, keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
        return attended.transpose(0, 1).expand(2, -1, -1, -1)


@pytest.mark.parametrize(("sizes", "rotates"), [("glm", True), ("odd", True), ("odd", False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("instructions", [None, *INSTRUCTION_SETS])
def test_prefill_over_a_prefix_drafts_and_decode_match(instructions, dtype, sizes, rotates):
    counts = [1, 15, 1, 3, 9] if sizes == "glm" else [1, 15, 1, 110, 3, 150, 1]
    layer = Layer(instructions, sizes, dtype, sum(counts), rotates)
    # Values are about 1, and are rounded as latents, weights, attended latents and results.
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    found = layer.run(counts).double()
    torch.testing.assert_close(found, layer.expected(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_the_cpu_kernels_give_the_same_bits_for_any_chunks(instructions, dtype):
    layer = Layer(instructions, "odd", dtype, 1100)
    assert layer.run([1100]).equal(layer.run([1, 126, 1, 1, 3, 900, 4, 63, 1]))
