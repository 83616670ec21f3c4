"""The delta rule's decode kernel, whose update log prefills and checkpoints must get right."""

import numpy as np
import pytest
import torch

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.linear_attention import CONV_KERNEL_SIZE, DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.reference import TorchDeltaRule

chunked = pytest.importorskip("outrider_kernels.linear_attention.chunked")
decode = pytest.importorskip("outrider_kernels.linear_attention.decode")
fused = pytest.importorskip("outrider_kernels.linear_attention.fused")

PAGE_TOKENS = 16
SLOTS = [
    [3, 1],
    [2, 2],
    [3, 0],
]  # by row and page; the last row resumes from the first's checkpoint
TOKENS = 20


class Sequences:
    """Random inputs for three rows, and a cache of NaN whose slots lie apart."""

    def __init__(self, spec, device, gate="silu", dt_bias=-3.0):
        torch.manual_seed(0)
        channels, self.width = sum(spec.channels), spec.channels[2]
        tensors = (
            torch.randn(CONV_KERNEL_SIZE, channels) / 2,
            torch.rand(spec.values) + 1,
            torch.full([spec.values * spec.decays], dt_bias),
            torch.randn(spec.value_dim),
        )
        self.weights = DeltaRuleWeights(*(tensor.to(device) for tensor in tensors), 1e-3, gate)
        self.projected = torch.randn(3, TOKENS, channels + self.width).to(device)
        self.beta_dt = torch.randn(3, TOKENS, spec.values * (1 + spec.decays)).to(device)
        slots, *shape = spec.cache_shape(4)
        self.cache = torch.full([slots, 2, *shape], torch.nan, device=device)[:, 1]

    def run(self, rule, *chunks):
        """Each chunk is a row, its first position and its end."""
        rows, starts, ends = np.array(chunks).T.copy()
        computed, counts = np.zeros(3, np.int64), ends - starts
        computed[rows] = starts
        # Room for a graph's padding.
        tensors = (torch.tensor(SLOTS).int(), computed, [*rows, 0, 0], [0, *counts.cumsum()])
        on_device = [torch.as_tensor(tensor).to(self.cache.device) for tensor in tensors]
        rule.plan(
            SequenceBatch(*on_device[:2], on_device[2][: len(rows)], on_device[3], counts, ends)
        )
        inputs = [
            torch.cat([tensor[row, start:end] for row, start, end in chunks])
            for tensor in (self.projected, self.beta_dt)
        ]
        out = inputs[0].new_full((counts.sum(), self.width), torch.nan)
        rule.run(*inputs, self.weights, self.cache, out)
        return out.cpu()


def assert_steps_match(spec, device, steps, prefill=fused.FusedDeltaRule, **settings):
    """Steps of single tokens go to the decode kernel, as in a graph for two rows."""
    ours, exact = Sequences(spec, device, **settings), Sequences(spec, "cpu", **settings)
    decoder = decode.DecodeDeltaRule(spec, PAGE_TOKENS, device, 2)
    prefiller = prefill(spec, PAGE_TOKENS, device, None)
    for chunks in steps:
        rule = decoder if all(end == start + 1 for _, start, end in chunks) else prefiller
        expected = exact.run(TorchDeltaRule(spec, PAGE_TOKENS), *chunks)
        torch.testing.assert_close(ours.run(rule, *chunks), expected, rtol=1e-4, atol=1e-4)


def decodes(row, start, end):
    return [[(row, position, position + 1)] for position in range(start, end)]


def test_decoding_from_the_start_matches_across_a_checkpoint(device):
    steps = [*decodes(0, 0, 18), *decodes(2, 16, 18)]
    assert_steps_match(DeltaRuleSpec(1, 1, 24, 20), device, steps)


@pytest.mark.parametrize(
    "steps",
    [
        [[(0, 0, 14)], *decodes(0, 14, 17), [(2, 16, 18)]],
        [[(0, 0, 18)], *decodes(2, 16, 18), *decodes(0, 18, 19)],
        [[(0, 0, 13)], *decodes(0, 13, 14), [(0, 14, 18)], [(2, 16, 18)]],
    ],
    ids=["decoded", "prefilled", "prefilled over a log"],
)
def test_another_row_resumes_from_a_checkpoint(device, steps):
    assert_steps_match(DeltaRuleSpec(1, 1, 16, 16), device, steps, chunked.ChunkedDeltaRule)


def test_prefill_and_decode_take_turns_at_any_position(device):
    steps = [[(1, 0, 2)], *decodes(1, 2, 4), [(1, 4, 6)], *decodes(1, 6, 10)]
    assert_steps_match(DeltaRuleSpec(1, 1, 16, 32), device, steps, gate="sigmoid")


def test_rows_at_different_positions_share_a_step(device):
    steps = [[(0, 0, 2)], *([(1, at, at + 1), (0, at + 2, at + 3)] for at in range(2))]
    assert_steps_match(DeltaRuleSpec(2, 4, 128, 128), device, steps)


def test_a_decay_that_underflows_forgets_the_state(device):
    assert_steps_match(DeltaRuleSpec(1, 1, 16, 16), device, decodes(0, 0, 5), dt_bias=200.0)


@pytest.mark.slow
@pytest.mark.parametrize("prefill", [fused.FusedDeltaRule, chunked.ChunkedDeltaRule])
def test_each_channel_may_have_its_own_decay(device, prefill):
    steps = [*decodes(0, 0, 2), [(0, 2, 14)], *decodes(0, 14, 18), [(2, 16, 18)], [(0, 18, 20)]]
    assert_steps_match(DeltaRuleSpec(2, 2, 24, 20, True), device, steps, prefill, gate="sigmoid")
