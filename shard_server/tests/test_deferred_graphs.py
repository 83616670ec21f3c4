"""A graph that is captured among running requests changes none of their results."""

from contextlib import nullcontext

import pytest
import torch

from driving import random_prompts
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.forward.decode_graphs import DecodeGraphs
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner import warmup

SIZES = (1, 2, 3, 4, 6)
SAMPLINGS = (None, pb.Sampling(temperature=1, top_p=0.9, presence_penalty=1, seed=3))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("tiny-llama", "float32"),
        pytest.param("tiny-qwen3.5", "float32", marks=pytest.mark.slow),
        pytest.param("gpu-qwen3", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_deferred_graphs_give_the_same_bits(serve, checkpoint, monkeypatch, name, dtype):
    captured, capture = [], DecodeGraphs._capture
    monkeypatch.setattr(
        DecodeGraphs, "_capture", lambda *call: captured.append(call[1]) or capture(*call)
    )

    def run(*, defers, between_steps=False):
        captured.clear()
        driver = serve(checkpoint(name), dtype=dtype, graph_rows=SIZES, defers_graphs=defers)
        at_start, outputs = list(captured), []
        for index, prompt in enumerate(random_prompts([5, 20, 7, 30])):
            outputs.append(driver.add(prompt, 12, SAMPLINGS[index % 2]).sink)
            for _ in range(3):
                driver.top_up(2)
                if between_steps:
                    driver.runner.capture_next()
                driver.update()
        driver.finish_all()
        return [(one.token_ids, one.logprobs) for one in outputs], at_start, list(captured)

    expected, at_start, _ = run(defers=False)
    assert at_start == [6, 4, 3, 2, 1]
    assert run(defers=True) == (expected, [6, 1], [6, 1, 2, 3, 4])
    results, _, in_the_end = run(defers=True, between_steps=True)
    assert (results, sorted(in_the_end)) == (expected, list(SIZES))


@pytest.mark.parametrize(("compiled", "left"), [([], 2), (["a kernel"], 0)])
def test_a_warm_up_that_had_to_compile_defers_none(checkpoint, monkeypatch, compiled, left):
    monkeypatch.setattr(warmup, "_can_defer_graphs", lambda _: True)
    monkeypatch.setattr(warmup, "_cache_misses", lambda _: nullcontext(compiled))
    config = OutriderConfig.of(dtype="float32", cuda_graphs=SIZES)
    model = load_model(checkpoint("tiny-llama"), config, ParallelState(), torch.device("cpu"))
    runner, _ = warmup.warm_up(model, config, pb.WarmupRequest(max_rows=6, max_total_tokens=64))
    assert sum(iter(runner.capture_next, False)) == left  # the timed steps have needed a size
