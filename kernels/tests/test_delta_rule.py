"""The gated delta rule's kernels against its reference, with NaN in every unwritten slot."""

from functools import partial

import numpy as np
import pytest
import torch

from instruction_sets import require
from outrider_kernels.attention import SequenceBatch
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.linear_attention import (
    CONV_KERNEL_SIZE,
    DeltaRuleSpec,
    DeltaRuleWeights,
    delta_rule_for,
)
from outrider_kernels.linear_attention.reference import TorchDeltaRule

CPU = torch.device("cpu")
SLOTS = [[3, 3, 1], [5, 2, 4]]  # by row and page


@pytest.fixture(params=["triton", *INSTRUCTION_SETS])
def kernel(request, device, three_threads):
    """What makes one for given heads, and its device."""
    if request.param == "triton":
        fused = pytest.importorskip("outrider_kernels.linear_attention.fused")
        return lambda heads: fused.FusedDeltaRule(heads, 16, device, 3), device
    fast_paths = frozenset({require(request.param)})
    return partial(delta_rule_for, page_tokens=16, device=CPU, fast_paths=fast_paths), CPU


def run_steps(rule, heads, dtype, device, steps, gate="silu"):
    """Takes two sequences to each pair of lengths in `steps`. Gives their outputs and the cache."""
    torch.manual_seed(0)
    channels, width = sum(heads.channels), heads.channels[2]
    tensors = (
        torch.randn(CONV_KERNEL_SIZE, channels) / 2,
        torch.rand(heads.values) * 2,
        torch.linspace(-9, 1, heads.values),
        torch.randn(heads.value_dim),
    )
    parameters = DeltaRuleWeights(*(tensor.to(device) for tensor in tensors), 1e-3, gate)
    projected = torch.randn(2, 48, channels + width + 2 * heads.values).half().to(device, dtype)
    # The slots lie apart, as in a pool that they share with KV pages.
    cache = torch.full(heads.cache_shape(12), torch.nan, device=device)[::2]
    outputs, computed = projected.new_zeros(2, 48, width), np.zeros(2, np.int64)
    for ends in map(np.array, steps):
        counts = ends - computed
        tensors = (torch.tensor(SLOTS).int(), computed, [0, 1], [0, *counts.cumsum()])
        rule.plan(SequenceBatch(*(torch.as_tensor(t).to(device) for t in tensors), counts, ends))
        is_new = (computed[:, None] <= np.arange(48)) & (np.arange(48) < ends[:, None])
        is_new = torch.from_numpy(is_new).to(device)
        out = projected.new_full((counts.sum(), width), torch.nan)
        inputs = projected[is_new].split([channels + width, 2 * heads.values], 1)
        rule.run(*inputs, parameters, cache, out)
        outputs[is_new], computed = out, ends
    return outputs.cpu().float(), cache[..., : heads.state_floats].cpu()


@pytest.mark.parametrize("heads", [DeltaRuleSpec(1, 2, 24, 20), DeltaRuleSpec(2, 2, 128, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_it_matches_the_reference_and_chunks_change_no_bit(kernel, heads, dtype):
    create, device = kernel
    exact, states = run_steps(TorchDeltaRule(heads, 16), heads, torch.float32, CPU, [(35, 18)])
    whole, cache = run_steps(create(heads), heads, dtype, device, [(35, 18)])
    torch.testing.assert_close(whole, exact, rtol=max(torch.finfo(dtype).eps, 1e-4), atol=1e-4)
    torch.testing.assert_close(cache, states, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert cache[[0, 4]].isnan().all()

    chunked, _ = run_steps(
        create(heads), heads, dtype, device, [(1, 2), (32, 16), (33, 17), (35, 18)]
    )
    assert torch.equal(chunked, whole)


@pytest.mark.parametrize("name", [None, *INSTRUCTION_SETS])
def test_a_cpu_matches_with_odd_sizes_and_a_sigmoid_gate(name):
    """With no instruction set, PyTorch runs it in chunks."""
    heads, fast_paths = DeltaRuleSpec(2, 4, 9, 85), frozenset({require(name)} if name else ())
    inputs = (heads, torch.float32, CPU)
    exact = run_steps(TorchDeltaRule(heads, 16), *inputs, [(40, 35)], "sigmoid")
    rule = delta_rule_for(heads, 16, CPU, fast_paths)
    ours = run_steps(rule, *inputs, [(3, 1), (4, 16), (40, 35)], "sigmoid")
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_the_invariant_fallback_gives_the_same_bits_in_any_chunks():
    heads = DeltaRuleSpec(1, 2, 24, 20)
    rule = delta_rule_for(heads, 16, CPU, frozenset(), invariant=True)
    whole, chunked = (
        run_steps(rule, heads, torch.float32, CPU, steps)[0]
        for steps in ([(35, 18)], [(1, 2), (20, 17), (35, 18)])
    )
    assert torch.equal(whole, chunked)
