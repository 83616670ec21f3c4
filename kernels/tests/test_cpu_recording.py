"""Capture and replay of the CPU kernels."""

import gc

import pytest
import torch

from outrider_kernels.cpu import choose_instructions, library_for
from outrider_kernels.cpu.recording import GraphMemoryPool, record
from outrider_kernels.ops.cpu import CpuOps

library = library_for(frozenset({choose_instructions()[0]}))
pytestmark = pytest.mark.skipif(library is None, reason="there are no CPU kernels")


@pytest.fixture
def layers(three_threads):
    """Kernels, with torch's ops between them."""
    torch.manual_seed(0)
    ops = CpuOps(library)
    weights = [ops.pack(torch.randn(40, 40) / 6) for _ in range(20)]

    def layers(x):
        x = x * 2
        for i, weight in enumerate(weights):
            y = ops.linear(x, None, weight, None, gated=False)
            y = torch.nn.functional.layer_norm(y, (40,)) if i % 5 == 0 else y
            x = ops.linear_add(x, y, weight, None, 0.1)
        return x[1:]

    return layers


def test_a_replay_follows_its_inputs(layers):
    x = torch.zeros(3, 40)
    replay, output = record(library, GraphMemoryPool(), lambda: layers(x))
    for _ in range(3):
        x.normal_()
        replay()
        assert torch.equal(output, layers(x))


def test_only_a_replay_changes_other_tensors():
    count = torch.zeros(1)
    replay, output = record(library, GraphMemoryPool(), lambda: count.add_(1) * 10)
    assert count == 0
    replay()
    replay()
    assert (count, output) == (2, 20)


def test_a_later_recording_may_read_an_earlier_ones_output(layers):
    x, pool = torch.randn(4, 40), GraphMemoryPool()
    first, middle = record(library, pool, lambda: layers(x))
    second, output = record(library, pool, lambda: layers(middle))
    first()
    second()
    assert torch.equal(middle, layers(x))
    assert torch.equal(output, layers(layers(x)))


def test_a_recording_keeps_what_its_kernels_read():
    ops, inputs = CpuOps(library), [torch.ones(2, 40)]
    weight = ops.pack(torch.ones(3, 40))
    replay, output = record(
        library, GraphMemoryPool(), lambda: ops.logits(inputs.pop(), None, weight)
    )
    gc.collect()
    _in_its_place = [torch.zeros(2, 40) for _ in range(50)]
    replay()
    assert output.tolist() == [[40] * 3] * 2


def test_a_tensor_may_change_its_shape_in_place():
    x = torch.ones(3)
    replay, output = record(library, GraphMemoryPool(), lambda: (x + 1).unsqueeze_(1) * x)
    replay()
    assert output.tolist() == [[2] * 3] * 3


def test_what_a_replay_left_in_the_pool_does_not_upset_a_later_recording():
    pool, index, table = GraphMemoryPool(), torch.tensor([1]), torch.tensor([5, 6])
    record(library, pool, lambda: (index + 99) * 1)[0]()
    replay, output = record(library, pool, lambda: table[index * 1])
    replay()
    assert output.tolist() == [6]


@pytest.mark.parametrize("read", ["item", "tolist", "numpy"])
def test_a_function_that_reads_a_value_is_refused_and_later_calls_run(layers, read):
    x = torch.ones(3, 40)
    expected = layers(x)
    with pytest.raises(RuntimeError, match="reads a tensor's value"):
        record(library, GraphMemoryPool(), lambda: x * float(getattr(x.sum(), read)()))
    assert torch.equal(layers(x), expected)


def test_the_pool_reuses_memory_only_when_its_views_are_gone():
    pool, like = GraphMemoryPool(), torch.empty(5, 7)
    view = pool.allocate(like)[0]
    address = view.data_ptr()
    assert (other := pool.allocate(like)).data_ptr() != address
    del view
    assert pool.allocate(like).data_ptr() == address != other.data_ptr()
