"""Verifying drafts on a recurrent state and committing some, against decoding token by token."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.linear_attention import (
    DeltaRuleSpec,
    DeltaRuleWeights,
    VerifyShape,
    VerifyWorkspace,
    delta_rule_for,
    verifying_delta_rule_for,
)
from outrider_kernels.linear_attention.replay import ReplayedDeltaRule
from outrider_kernels.state_space import StateSpaceSpec, state_space_for, verifying_state_space_for
from outrider_kernels.state_space.replay import ReplayedStateSpace
from state_space_cases import PAGE_TOKENS, Layer

CPU = torch.device("cpu")
SPECS = {
    "delta rule": DeltaRuleSpec(1, 2, 24, 20),
    "decays by channel": DeltaRuleSpec(1, 1, 24, 20, True),
    "mamba2": StateSpaceSpec.mamba2(2, 10, 1, 21),
    "mamba": StateSpaceSpec.mamba(20, 8),
    "short conv": StateSpaceSpec.short_conv(20),
}
PAGES = 4
SLOTS = np.array([0, 1, 1, 2])  # of a row, by page: checkpoints stay at 16 and at 48 tokens


class DeltaRuleLayer:
    def __init__(self, spec, device):
        torch.manual_seed(0)
        tensors = (
            torch.randn(4, sum(spec.channels)) / 2,
            torch.rand(spec.values) + 1,
            torch.linspace(-4, -2, spec.values * spec.decays),
            torch.randn(spec.value_dim),
        )
        self.weights = DeltaRuleWeights(*(one.to(device) for one in tensors), 1e-3)
        self.widths = [sum(spec.channels) + spec.channels[2], spec.values * (1 + spec.decays)]

    def run(self, kernel, projected, cache, out):
        kernel.run(*projected.split(self.widths, 1), self.weights, cache, out)


class Rows:
    """Rows with the same tokens, in layers whose caches start as NaN and have slots far apart.

    Each of the first `count` has a twin, which resumes from its checkpoints. The last row pads.
    """

    def __init__(self, spec, count, device, dtype=torch.float32, layers=2):
        is_delta = isinstance(spec, DeltaRuleSpec)
        self.layer = (DeltaRuleLayer if is_delta else Layer)(spec, device)
        self.width = spec.channels[2] if is_delta else spec.channels
        self.count, self.device = count, device
        shape = (layers, PAGES * PAGE_TOKENS, sum(self.layer.widths))
        self.inputs = torch.randn(shape, generator=torch.manual_seed(1)).to(device, dtype)
        own = 5 * np.arange(count)[:, None]
        table = [*own + SLOTS, *own + np.array([0, 3, 1, 4]), [5 * count] * PAGES]
        self.table = torch.tensor(np.array(table), dtype=torch.int32, device=device)
        slots, *rest = spec.cache_shape(5 * count + 1)
        self.caches = [
            torch.full((slots, 2 + layer, *rest), torch.nan, device=device)[:, 1]
            for layer in range(layers)
        ]
        self.computed = np.zeros(2 * count + 1, np.int64)

    def run(self, kernel, rows, counts, kept=None, others=0):
        """Gives each kept token's position and outputs. The `others` are another kernel's."""
        rows, counts = np.array(rows), np.broadcast_to(counts, len(rows))
        kept = counts if kept is None else np.array(kept)
        arrays = (self.computed.copy(), np.pad(rows, (0, others)), np.r_[0, counts.cumsum()])
        tensors = [torch.as_tensor(one).to(self.device) for one in arrays]
        kernel.plan(SequenceBatch(self.table, *tensors, counts, self.computed[rows] + counts))
        offsets = np.concatenate([np.arange(count) for count in counts])
        positions, is_kept = (
            self.computed[rows].repeat(counts) + offsets,
            offsets < kept.repeat(counts),
        )
        # A rejected draft is some other token.
        inputs = self.inputs[:, np.pad(np.where(is_kept, positions, offsets), (0, others))]
        out = inputs.new_full((*inputs.shape[:2], self.width), 7.0)
        for layer in zip(inputs, self.caches, out, strict=True):
            self.layer.run(kernel, *layer)
        assert (out[:, len(positions) :] == 7).all()
        if hasattr(kernel, "commit"):
            kernel.commit(torch.as_tensor(kept).to(self.device))
        self.computed[rows] += kept
        return positions[is_kept], out[:, np.flatnonzero(is_kept)].float().cpu()


def speculate(rows, prefill, decode, verify, queries, cases, *, graph=False):
    """Each case is a row's position, and how many tokens it keeps in each of the passes from there.

    Rows decode a token before and after, and then their twins resume from their checkpoints.
    """
    starts, passes = np.array([one[0] for one in cases]), np.array([one[1:] for one in cases]).T
    own = np.arange(len(cases))
    if starts.max() > 1:
        rows.run(prefill, own[starts > 1], starts[starts > 1] - 1)
    results = [rows.run(decode, own, 1)]
    for kept in passes:
        padded = (np.r_[own, 2 * rows.count], queries, np.r_[kept, 0])
        results.append(rows.run(verify, *padded, others=queries + 3 if graph else 0))
    results.append(rows.run(decode, own, 1))
    for checkpoint in (16, 48):
        twins = rows.count + own[(starts <= checkpoint) & (rows.computed[own] > checkpoint)]
        rows.computed[twins] = checkpoint
        results += [rows.run(decode, twins, 1)] if len(twins) else []
    positions, outputs = zip(*results, strict=True)
    return np.concatenate(positions), torch.cat(outputs, 1)


def decoded(rows, decode, tokens):
    return torch.cat([rows.run(decode, [0], 1)[1] for _ in range(tokens)], 1)


def cpu_kernels(spec, fast_paths, queries, dtype, *, invariant=True):
    is_delta = isinstance(spec, DeltaRuleSpec)
    plain = delta_rule_for if is_delta else state_space_for
    verifying = verifying_delta_rule_for if is_delta else verifying_state_space_for
    kernel = plain(spec, PAGE_TOKENS, CPU, fast_paths, invariant=invariant)
    made_for = (VerifyShape(PAGE_TOKENS, queries), VerifyWorkspace(2, dtype, CPU), fast_paths)
    return kernel, kernel, verifying(spec, *made_for, invariant=invariant)


def assert_close_to_reference(spec, positions, outputs, dtype=torch.float32, device=CPU):
    rows = Rows(spec, 1, device, dtype, len(outputs))
    rows.inputs = rows.inputs.float()
    reference = cpu_kernels(spec, frozenset(), 2, torch.float32)[0]
    expected = decoded(rows, reference, positions.max() + 1)[:, positions]
    errors = (outputs - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < (1e-4 if dtype == torch.float32 else 4e-3), errors


@pytest.mark.parametrize("name", ["delta rule", "mamba2", "mamba", "short conv"])
@pytest.mark.parametrize("queries", [4, 16])
def test_the_cpu_kernels_give_the_same_bits_for_every_count_and_position(
    name, queries, instructions
):
    spec, dtype = SPECS[name], torch.bfloat16
    kernels = cpu_kernels(spec, frozenset({instructions}), queries, dtype)
    cases = list(product(range(1, 49 - queries), range(1, queries + 1, 1 + queries // 8), [3]))
    positions, outputs = speculate(Rows(spec, len(cases), CPU, dtype), *kernels, queries, cases)
    expected = decoded(Rows(spec, 1, CPU, dtype), kernels[0], 60)
    assert torch.equal(outputs, expected[:, positions])


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("invariant", [False, True])
def test_pytorch_matches(name, invariant):
    spec, cases = SPECS[name], [(1, 1, 4), (13, 3, 1), (14, 4, 2), (16, 2, 3), (15, 1, 1)]
    kernels = cpu_kernels(spec, frozenset(), 4, torch.float32, invariant=invariant)
    positions, outputs = speculate(Rows(spec, len(cases), CPU), *kernels, 4, cases)
    assert_close_to_reference(spec, positions, outputs)
    if invariant:
        assert torch.equal(outputs, decoded(Rows(spec, 1, CPU), kernels[0], 24)[:, positions])


def triton_kernels(spec, device, dtype, queries, graph_rows, *, invariant, layers=2):
    """As on a GPU."""
    pytest.importorskip("triton")
    from outrider_kernels.linear_attention.decode import DecodeDeltaRule
    from outrider_kernels.linear_attention.fused import FusedDeltaRule
    from outrider_kernels.linear_attention.verify import VerifyDeltaRule
    from outrider_kernels.state_space.mamba2 import FastMamba2
    from outrider_kernels.state_space.mamba2.verify import VerifyMamba2
    from outrider_kernels.state_space.sequential import SequentialStateSpace

    pdl = device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
    made_for = (
        VerifyShape(PAGE_TOKENS, queries, graph_rows),
        VerifyWorkspace(layers, dtype, device),
    )
    replayed = (spec.cache_shape, spec.input_size, *made_for)
    if isinstance(spec, StateSpaceSpec) and not invariant:
        fast = partial(FastMamba2, spec, PAGE_TOKENS, device, None)
        return fast(), fast(decode=True, pdl=pdl), VerifyMamba2(spec, *made_for, pdl=pdl)
    if isinstance(spec, StateSpaceSpec):
        create = partial(SequentialStateSpace, spec, PAGE_TOKENS, device)
        return create(None), create(None, decode=True), ReplayedStateSpace(create, *replayed)
    fused = partial(FusedDeltaRule, spec, PAGE_TOKENS, device, None)
    if invariant:
        return fused(), fused(), ReplayedDeltaRule(lambda _: fused(), *replayed)
    decode = DecodeDeltaRule(spec, PAGE_TOKENS, device, None, pdl=pdl)
    return fused(), decode, VerifyDeltaRule(spec, *made_for, pdl=pdl)


def assert_triton_matches(spec, device, dtype, queries, cases, *, invariant=False, layers=1):
    made_for = (spec, device, dtype, queries, len(cases) + 2)
    kernels = triton_kernels(*made_for, invariant=invariant, layers=layers)
    rows = Rows(spec, len(cases), device, dtype, layers)
    positions, outputs = speculate(rows, *kernels, queries, cases, graph=True)
    if invariant:
        expected = decoded(Rows(spec, 1, device, dtype, layers), kernels[1], positions.max() + 1)
        assert torch.equal(outputs, expected[:, positions])
    else:
        assert_close_to_reference(spec, positions, outputs, dtype, device)


def test_the_delta_rule_appends_to_its_log_in_two_layers(device):
    spec = DeltaRuleSpec(1, 1, 16, 16)
    assert_triton_matches(spec, device, torch.float32, 3, [(1, 1, 3)], layers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("delta rule", torch.float32),
        ("decays by channel", torch.float16),
        ("mamba2", torch.float16),
    ],
)
def test_triton_commits_across_logs_and_checkpoints(name, dtype, device):
    cases = [(5, 3, 2), (6, 3, 1), (14, 4, 1), (14, 2, 2)]
    assert_triton_matches(SPECS[name], device, dtype, 4, cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", [DeltaRuleSpec(1, 1, 80, 128), StateSpaceSpec.mamba2(1, 80, 1, 16)]
)
def test_triton_commits_more_tokens_than_a_log_holds(spec, device):
    assert_triton_matches(spec, device, torch.float16, 16, [(1, 1, 16)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delta rule", "mamba2", "mamba", "short conv"])
def test_invariant_triton_kernels_give_the_same_bits(name, device):
    assert_triton_matches(SPECS[name], device, torch.float16, 3, [(14, 3, 1)], invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True], ids=["fast", "invariant"])
@pytest.mark.parametrize(
    "spec",
    [
        DeltaRuleSpec(2, 4, 128, 128),
        DeltaRuleSpec(2, 2, 128, 128, True),
        StateSpaceSpec.mamba2(8, 64, 2, 128),
    ],
    ids=["qwen3.5", "kimi", "nemotron"],
)
def test_real_heads_match_for_every_count_and_position(spec, invariant, device):
    """The interpreter hides races."""
    cases = list(product(range(1, 40), range(1, 11), [3]))
    assert_triton_matches(spec, device, torch.float16, 10, cases, invariant=invariant, layers=2)
