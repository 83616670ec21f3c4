"""A pooling encoder's warm-up: it has no cache to size, only kernels to compile and graphs."""

import logging

import numpy as np
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.models.model import LoadedModel
from outrider_shard.runner.encoder_runner import EncoderRunner

# A larger step gains nothing but makes new arrivals wait. On a CPU it also leaves the cache.
_GPU_STEP_TOKENS = 16384
_CPU_STEP_TOKENS = 1024
# Beyond these, a fast GPU takes longer over a small encoder's kernels than the host to launch them.
_GRAPH_TOKENS = (
    16,
    32,
    64,
    128,
    256,
    384,
    512,
    768,
    *range(1024, 4096, 512),
    *range(4096, 8193, 1024),
)
_COMPILED_TOKENS = (1, 2, 3, 4, 6, 18, 34, 66, 130, 258)

log = logging.getLogger(__name__)


def warm_up_encoder(
    model: LoadedModel, limits: pb.WarmupRequest
) -> tuple[EncoderRunner, pb.WarmupResponse]:
    assert model.pooler
    on_gpu, longest = model.device.type == "cuda", limits.max_total_tokens
    step_tokens = limits.max_prefill_tokens or (_GPU_STEP_TOKENS if on_gpu else _CPU_STEP_TOKENS)
    has_graphs = on_gpu and FastPath.PROMPT_GRAPHS in model.backend.fast_paths
    graph_tokens = [size for size in _GRAPH_TOKENS if has_graphs and size <= step_tokens]
    token_id = model.pooler.info.required_token_id
    try:
        with phase("compiling kernels"):
            model.pooler.warm_up(model.device)
            runner = EncoderRunner(model)
            for tokens in _COMPILED_TOKENS if on_gpu else (1,):
                _dummy_run(runner, tokens, longest, token_id)
        with phase("capturing graphs"):
            runner = EncoderRunner(model, graph_tokens)
        # The largest steps. Triton also compiles for whether a count is a multiple of 16.
        largest = max(step_tokens, longest)
        for tokens in (largest, largest - 1) if on_gpu else ():
            for length in (longest, min(longest, 17)):
                _dummy_run(runner, max(tokens, 1), length, token_id)
    except torch.OutOfMemoryError:
        raise StartupError(
            "out of GPU memory while warming up; lower --max-batch-prefill-tokens or "
            "--max-input-tokens"
        ) from None
    log.info("a step has up to %d tokens; graphs: %d", step_tokens, len(graph_tokens))
    return runner, pb.WarmupResponse(page_counts=[0], max_prefill_tokens=step_tokens)


def _dummy_run(runner: EncoderRunner, tokens: int, longest: int, token_id: int) -> None:
    lengths = np.diff([*range(0, tokens, longest), tokens]).astype("<i4")
    sequences = pb.Sequences(
        token_ids=np.full(tokens, token_id, "<i4").tobytes(),
        lengths=lengths.tobytes(),
        unpooled_tokens=bytes(lengths.nbytes),
    )
    runner.launch(pb.Step(sequences=sequences)).wait()
