"""A mask buffer gives each pass its own masks, however far the host is ahead of the device."""

import numpy as np
import pytest
import torch

from outrider_kernels.sampling import reference
from outrider_shard.forward.graph_capture import CudaGraphRecorder
from outrider_shard.sampling.graph_masks import MaskBuffer


def check_passes(device, max_lines, vocab_size, capture, delay):
    """Every third pass has no masks. The logits have a line more than the buffer."""
    rng, words = np.random.default_rng(0), -(-vocab_size // 32)
    buffer = MaskBuffer(max_lines, words, device)

    def sample():
        buffer(logits := torch.zeros(max_lines + 1, vocab_size, device=device))
        return logits.isfinite()

    sample, passes, results = capture(sample), [], []
    for index in range(12):
        lines = np.sort(rng.permutation(max_lines)[: rng.integers(1, max_lines + 1)])
        masks = torch.from_numpy(rng.integers(-(2**31), 2**31, (len(lines), words), np.int32))
        passes.append((lines, masks) if index % 3 != 2 else (lines[:0], masks))

    def read():
        delay()
        return sample().clone()

    for lines, masks in passes:
        if len(lines):
            staged = masks.pin_memory() if device.type == "cuda" else masks
            results.append(buffer.run_with(lines, staged, read))
        else:
            buffer.clear()
            results.append(read())
    for (lines, masks), result in zip(passes, results, strict=True):
        expected, masked = (torch.zeros(n, vocab_size) for n in (max_lines + 1, len(lines)))
        reference.apply_masks(masked, torch.arange(len(lines)), masks)
        expected[lines] = masked
        assert torch.equal(result.cpu(), expected.isfinite())


def test_each_pass_has_only_its_own_masks():
    check_passes(torch.device("cpu"), 5, 70, lambda sample: sample, lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize("cycles", [0, 20_000_000], ids=["copies are late", "reads are late"])
def test_copies_beside_the_stream_are_neither_early_nor_late(device, cycles):
    def capture(sample):
        graph = CudaGraphRecorder(device).capture(sample)
        return lambda: graph.run(len(graph.output))

    check_passes(device, 64, 151_936, capture, lambda: torch.cuda._sleep(cycles))
