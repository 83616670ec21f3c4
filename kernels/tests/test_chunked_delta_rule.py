"""The chunked delta rule against the token-by-token reference, with NaN in unwritten slots."""

import numpy as np
import pytest
import torch

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.linear_attention import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.reference import TorchDeltaRule

chunked = pytest.importorskip("outrider_kernels.linear_attention.chunked")

CPU = torch.device("cpu")
SMALL = DeltaRuleSpec(1, 2, 24, 20)
# By row and page. The first has checkpoints inside a chunk, twice in one, and at a chunk's end.
SLOTS = [[3, 1, 6, 6, 7, 7, 7, 7, 7, 8], [5, 2, 2, 2, 2, 2, 2, 2, 2, 2]]
LENGTH = 160


def random_inputs(heads):
    torch.manual_seed(0)
    channels = sum(heads.channels)
    weights = DeltaRuleWeights(
        torch.randn(4, channels) / 2,
        torch.rand(heads.values) * 2,
        torch.linspace(-9, 0, heads.values * heads.decays),
        torch.randn(heads.value_dim),
        1e-3,
    )
    width = channels + heads.channels[2] + heads.values * (1 + heads.decays)
    return weights, torch.randn(2, LENGTH, width).half()


def run_steps(rule, heads, weights, inputs, steps, padding=0):
    """Takes two sequences to each pair of lengths in `steps`. Gives their outputs and states."""
    device, width = inputs.device, heads.channels[2]
    weights = DeltaRuleWeights(*(tensor.to(device) for tensor in weights.tensors), *weights[4:])
    cache = torch.full(heads.cache_shape(9), torch.nan, device=device)
    outputs, computed = inputs.new_zeros(2, LENGTH, width), np.zeros(2, np.int64)
    for ends in map(np.array, steps):
        counts, positions = ends - computed, np.arange(LENGTH)
        starts = padding + np.array([0, *counts.cumsum()])
        tensors = (torch.tensor(SLOTS).int(), computed, [0, 1], starts)
        rule.plan(SequenceBatch(*(torch.as_tensor(t).to(device) for t in tensors), counts, ends))
        is_new = torch.from_numpy((computed[:, None] <= positions) & (positions < ends[:, None]))
        x = torch.nn.functional.pad(inputs[is_new], (0, 0, padding, padding), value=torch.nan)
        out = x.new_full((len(x), width), 7.0)
        rule.run(*x.tensor_split([sum(heads.channels) + width], 1), weights, cache, out)
        assert (out[:padding] == 7).all()
        assert (out[starts[-1] :] == 7).all()
        outputs[is_new], computed = out[padding : starts[-1]], ends
    return outputs.cpu().float(), cache[..., : heads.state_floats].cpu()


def check(heads, weights, inputs, steps, dtype, device, graph_tokens=None):
    exact = run_steps(TorchDeltaRule(heads, 16), heads, weights, inputs.float(), steps[-1:])
    rule = chunked.ChunkedDeltaRule(heads, 16, device, graph_tokens)
    found = run_steps(rule, heads, weights, inputs.to(device, dtype), steps, 3 * bool(graph_tokens))
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dtype"), [(SMALL, torch.float32), (DeltaRuleSpec(2, 2, 128, 128), torch.float16)]
)
def test_outputs_and_checkpoints_match_the_reference(heads, dtype, device):
    check(heads, *random_inputs(heads), [(150, 18)], dtype, device)


def test_it_resumes_anywhere_among_a_graphs_other_tokens(device):
    weights, inputs = random_inputs(SMALL)
    steps = [(1, 0), (15, 2), (17, 2), (85, 5)]
    weights = weights._replace(gate_activation="sigmoid")
    check(SMALL, weights, inputs, steps, torch.float32, device, graph_tokens=128)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_repeated_keys_with_beta_near_one_and_no_or_total_decay(dtype, device):
    weights, inputs = random_inputs(SMALL)
    inputs[..., :48] = inputs[:, :1, :48]
    inputs[..., -4:-2], inputs[..., -2:] = 9, -20
    inputs[:, 5::40, -1] = 3000
    check(SMALL, weights, inputs, [(0, 130)], dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dtype", "steps"),
    [
        (DeltaRuleSpec(2, 2, 24, 20, True), torch.float32, [(1, 0), (15, 2), (150, 5)]),
        (DeltaRuleSpec(1, 1, 128, 128, True), torch.float16, [(150, 18)]),
    ],
)
def test_each_channel_may_have_its_own_decay(heads, dtype, steps, device):
    """Some channels forget everything at each token, beside others that forget nothing."""
    weights, inputs = random_inputs(heads)
    inputs[..., -1], inputs[:, 5::40, -2], inputs[..., -3] = 300, 3000, -20
    check(heads, weights, inputs, steps, dtype, device)
