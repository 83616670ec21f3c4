"""The Triton kernels of state-space layers against their equations, with NaN in unwritten slots."""

import pytest
import torch

from outrider_kernels.state_space import StateSpaceSpec
from state_space_cases import PAGE_TOKENS, Layer, Rows

mamba2 = pytest.importorskip("outrider_kernels.state_space.mamba2")
sequential = pytest.importorskip("outrider_kernels.state_space.sequential")

SMALL = StateSpaceSpec.mamba2(2, 10, 1, 21)
SEQUENTIAL = {
    "mamba2": (StateSpaceSpec.mamba2(4, 10, 2, 21), 2),
    "mamba": (StateSpaceSpec.mamba(70, 16),),
    "short conv": (StateSpaceSpec.short_conv(520),),
}


def decodes(row, start, end):
    return [[(row, position, position + 1)] for position in range(start, end)]


def run_steps(kind, layer, dtype, slots, steps, graph_size=None):
    """A step is a decode if each of its rows has one token."""
    rows, results = Rows(layer, dtype, slots), []
    pdl = layer.device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
    prefill = kind(layer.spec, PAGE_TOKENS, layer.device, graph_size)
    decode = kind(layer.spec, PAGE_TOKENS, layer.device, 2, decode=True, pdl=pdl)
    for step in steps:
        if all(end - start == 1 for _, start, end in step):
            results.append(rows.step(decode, step, padding=2 - len(step)))
        else:
            results.append(rows.step(prefill, step, padding=1, first=2))
    return map(torch.cat, zip(*results, strict=True))


def assert_close_in_float16(actual, expected):
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 4e-3, errors


@pytest.mark.slow
@pytest.mark.parametrize("name", SEQUENTIAL)
def test_the_sequential_kernels_match_whatever_the_chunks(name, device):
    spec, *settings = SEQUENTIAL[name]
    made_for = (sequential.SequentialStateSpace, Layer(spec, device, *settings), torch.float32)
    slots = [[3, 1], [3, 0]]
    whole, expected = run_steps(*made_for, slots, [[(0, 0, 19)]])
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    steps = [[(0, 0, 1)], [(0, 1, 15), (1, 0, 0)], [(0, 15, 17)], [(0, 17, 18), (1, 16, 17)]]
    pieces, _ = run_steps(*made_for, slots, [*steps, [(1, 17, 19)]])
    assert torch.equal(pieces, whole[[*range(18), 16, 17, 18]])


def test_mamba2_goes_between_prefill_and_decode_and_resumes_from_a_logged_checkpoint(device):
    steps = [[(0, 0, 11)], *decodes(0, 11, 13), [(0, 13, 15)], *decodes(0, 15, 18)]
    steps += [[(1, 16, 20), (0, 18, 21)], [(0, 21, 22), (2, 16, 17)], *decodes(2, 17, 18)]
    slots = [[3, 1], [3, 0], [3, 2]]
    assert_close_in_float16(
        *run_steps(mamba2.FastMamba2, Layer(SMALL, device), torch.float16, slots, steps)
    )


@pytest.mark.slow
def test_mamba2_saves_checkpoints_within_chunks_in_a_graph(device):
    slots = [[3, 3, 1, 1, 1, 4, 4, 4, 4], [3, 3, 1, 1, 1, 0, 0, 0, 0], [3, 3, 2, 2, 2, 2, 2, 2, 2]]
    steps = [[(0, 0, 5), (0, 0, 0)], [(0, 5, 140), (0, 0, 0)], [(1, 80, 83), (2, 32, 99)]]
    layer = Layer(SMALL, device, 0)
    assert_close_in_float16(*run_steps(mamba2.FastMamba2, layer, torch.float16, slots, steps, 192))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(4, 64, 2, 128), (1, 80, 1, 256)])
def test_mamba2_decodes_from_the_start_with_real_heads(sizes, device):
    layer = Layer(StateSpaceSpec.mamba2(*sizes), device, sizes[2])
    steps = [*decodes(0, 0, 10), [(0, 10, 79)], *decodes(0, 79, 82)]
    slots = [[1, 1, 1, 1, 1, 0]]
    assert_close_in_float16(*run_steps(mamba2.FastMamba2, layer, torch.float16, slots, steps))


@pytest.mark.slow
def test_mamba2_with_decays_that_round_to_zero(device):
    layer = Layer(SMALL, device)
    layer.weights.scan.decay_rates.fill_(1e4)
    steps = [[(0, 0, 6)], *decodes(0, 6, 9), [(0, 9, 12)]]
    assert_close_in_float16(*run_steps(mamba2.FastMamba2, layer, torch.float16, [[0]], steps))


@pytest.mark.gpu
def test_mamba2_with_many_warps_over_many_steps(device):
    """Two rows decode, at times within the third one's prefill. The interpreter hides races."""
    steps = [[(0, 0, 333), (1, 0, 5)]]
    for at in range(100):
        rows = [(0, 333 + at, 334 + at), (1, 5 + at, 6 + at)]
        steps.append([*rows, (2, 20 * at, 20 * at + 200)] if at % 10 == 0 else rows)
    slots = [[3 * (page // 7) + row for page in range(125)] for row in range(3)]
    layer = Layer(StateSpaceSpec.mamba2(16, 64, 2, 128), device, 2)
    assert_close_in_float16(*run_steps(mamba2.FastMamba2, layer, torch.float16, slots, steps))
