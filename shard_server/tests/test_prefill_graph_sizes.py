"""Which models get prefill graphs for long steps."""

import pytest
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner import warmup


@pytest.mark.parametrize(
    ("name", "longest"),
    [("tiny-mixtral", 1024), ("tiny-qwen3.5", 1024), ("tiny-qwen3.5-moe", 2048)],
)
def test_a_hybrid_with_experts_has_them_up_to_the_prefill_limit(checkpoint, name, longest):
    model = load_model(checkpoint(name), OutriderConfig.of(), ParallelState(), torch.device("cpu"))
    model.backend.fast_paths |= {FastPath.PROMPT_GRAPHS}
    assert max(warmup._graph_tokens(model, prefill_tokens=2100)) == longest


@pytest.mark.parametrize(("hidden_size", "longest"), [(2048, 4096), (4096, 1024), (None, 1024)])
def test_a_narrow_model_has_them_on_a_fast_gpu(checkpoint, monkeypatch, hidden_size, longest):
    monkeypatch.setattr(warmup, "_is_hopper_or_newer", lambda _: True)
    folder = checkpoint("tiny-llama")
    model = load_model(folder, OutriderConfig.of(), ParallelState(), torch.device("cpu"))
    model.backend.fast_paths |= {FastPath.PROMPT_GRAPHS}
    assert max(warmup._graph_tokens(model, prefill_tokens=8192)) == 4096
    model.decoder.traits = model.traits._replace(hidden_size=hidden_size)
    assert max(warmup._graph_tokens(model, prefill_tokens=8192)) == longest


def test_an_encoder_decoder_has_none(checkpoint, monkeypatch):
    monkeypatch.setattr(warmup, "_is_hopper_or_newer", lambda _: True)
    folder = checkpoint("tiny-whisper")
    model = load_model(folder, OutriderConfig.of(), ParallelState(), torch.device("cpu"))
    model.backend.fast_paths |= {FastPath.PROMPT_GRAPHS}
    assert max(warmup._graph_tokens(model, prefill_tokens=8192)) == 1024
