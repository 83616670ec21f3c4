"""The rows that fill a CUDA graph up to its size must not touch any request's pages."""

import pytest
import torch

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.batch.input_batch import InputBatch
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner.model_runner import ModelRunner

FIRST_STEP = pb.Step(
    new_rows=[pb.NewRow(row=0, token_ids=[5, 6, 7], prompt_tokens=3)],
    new_pages=[pb.NewPages(rows=[0], indices=[0], pages=[2])],
    prefill=pb.Prefill(rows=[0], token_counts=[3]),
)


def test_the_padding_row_points_at_the_scratch_page(device):
    input_batch = InputBatch(max_rows=1, max_row_pages=4, scratch_pages=[9], device=device)
    input_batch.apply(FIRST_STEP)
    slots = input_batch.last_sampled(
        torch.tensor([0, input_batch.padding_row], device=device)
    ).slots(0)
    assert (slots // PAGE_TOKENS).tolist() == [2, 9]


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["flashinfer", "flashdecoding"])
def test_a_padded_graph_writes_only_its_rows_slots_and_the_scratch_page(
    checkpoint, device, attention
):
    model = load_model(
        checkpoint("gpu-llama"), OutriderConfig.of(attention=attention), ParallelState(), device
    )
    runner = ModelRunner(model, BufferSizes([4], max_rows=8, max_total_tokens=64, graph_rows=[8]))
    for cache in runner.caches:
        cache.fill_(torch.nan)
    runner.launch(FIRST_STEP)
    result = runner.launch(pb.Step(decode=pb.Decode(rows=[0]))).wait()
    assert result.logprobs[0] < 0
    for cache in runner.caches:
        written = cache[0, :, :, 0, 0].isfinite().nonzero().tolist()
        assert written == [[2, 0], [2, 1], [2, 2], [2, 3], [4, 0]]
