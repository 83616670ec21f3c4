"""Which models get prefill graphs for long steps."""

import pytest
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner.warmup import _graph_tokens


@pytest.mark.parametrize(
    ("name", "longest"),
    [("tiny-mixtral", 1024), ("tiny-qwen3.5", 1024), ("tiny-qwen3.5-moe", 2048)],
)
def test_only_a_hybrid_with_experts_has_them_up_to_the_prefill_limit(checkpoint, name, longest):
    model = load_model(checkpoint(name), OutriderConfig.of(), ParallelState(), torch.device("cpu"))
    model.backend.fast_paths |= {FastPath.PROMPT_GRAPHS}
    assert max(_graph_tokens(model, prefill_tokens=2100)) == longest
