"""Sizes the KV pool, and runs every kind of step once so that no request waits for a compile."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import torch

from outrider_proto import generate_pb2 as pb
from outrider_shard.errors import StartupError
from outrider_shard.memory import gpu_spare_bytes, host_spare_bytes
from outrider_shard.models.loading import PAGE_TOKENS, Model, pages_for
from outrider_shard.options import DEFAULT_GRAPH_ROWS, Settings
from outrider_shard.runner import Runner
from outrider_shard.sampling.grammar import Grammars

# Enough to keep the device efficient; more only lengthens the pause that running streams see.
_GPU_PREFILL_TOKENS = 8192
_CPU_PREFILL_TOKENS = 512
_MODEST_HOST_POOL_BYTES = 2 << 30
_COSTLY_SAMPLING = pb.Sampling(
    temperature=1,
    top_p=0.5,
    typical_p=0.5,
    presence_penalty=1,
    dry=pb.Dry(multiplier=1, base=2, allowed_length=1),
    top_logprobs=1,
)

log = logging.getLogger(__name__)


def warm_up(
    model: Model, settings: Settings, asked: pb.WarmupRequest
) -> tuple[Runner, pb.WarmupResponse]:
    on_gpu = model.device.type == "cuda"
    prefill_tokens = asked.max_prefill_tokens or (
        _GPU_PREFILL_TOKENS if on_gpu else _CPU_PREFILL_TOKENS
    )
    graph_rows = _graph_rows(model, settings, asked.max_rows)
    try:
        page_count = _count_pages(model, settings, asked, prefill_tokens)
        runner = Runner(
            model,
            page_count=page_count,
            max_rows=asked.max_rows,
            max_total_tokens=asked.max_total_tokens,
            graph_rows=graph_rows,
            grammars=_grammars(asked),
        )
        for step in (_trial_step([1], 0), _trial_step([], 1)):
            runner.launch(step).wait()
            runner.reset()
    except torch.OutOfMemoryError:
        raise StartupError(
            "out of GPU memory while warming up; lower --max-batch-prefill-tokens or "
            "--max-concurrent-requests"
        ) from None
    log.info(
        "KV pool: %d tokens (%.1f GiB); CUDA graphs: %d",
        page_count * PAGE_TOKENS,
        page_count * _page_bytes(model) / 2**30,
        len(graph_rows),
    )
    return runner, pb.WarmupResponse(page_counts=[page_count], max_prefill_tokens=prefill_tokens)


def _grammars(asked: pb.WarmupRequest) -> Grammars | None:
    return Grammars(asked.grammar_vocabulary) if asked.HasField("grammar_vocabulary") else None


def _graph_rows(model: Model, settings: Settings, max_rows: int) -> set[int]:
    if not model.backend.supports_graphs:
        return set()
    return {min(size, max_rows) for size in settings.cuda_graphs or DEFAULT_GRAPH_ROWS if size}


def _page_bytes(model: Model) -> int:
    return sum(map(math.prod, model.cache_shapes(1))) * model.dtype.itemsize


def _count_pages(
    model: Model, settings: Settings, asked: pb.WarmupRequest, prefill_tokens: int
) -> int:
    page_bytes = _page_bytes(model)
    if model.device.type == "cuda":
        largest_step = partial(_run_largest_step, model, asked, prefill_tokens)
        pages = gpu_spare_bytes(settings.cuda_memory_fraction, largest_step) // page_bytes
    else:
        pages = host_spare_bytes(model.ranks.size) // page_bytes
        if not asked.max_cache_tokens:
            modest = _MODEST_HOST_POOL_BYTES // page_bytes
            pages = min(pages, max(modest, pages_for(asked.max_total_tokens)))
    if asked.max_cache_tokens:
        pages = min(pages, pages_for(asked.max_cache_tokens))
    pages = model.ranks.smallest(pages)
    if pages < 1:
        raise StartupError(
            f"the model leaves no memory on {model.device} for the KV cache; "
            "check --cuda-memory-fraction, or lower --max-batch-prefill-tokens"
        )
    return pages


def _run_largest_step(model: Model, asked: pb.WarmupRequest, prefill_tokens: int) -> None:
    longest = asked.max_total_tokens
    chunks = [min(longest, prefill_tokens - start) for start in range(0, prefill_tokens, longest)]
    chunks = chunks[: asked.max_rows]
    runner = Runner(model, page_count=0, max_rows=asked.max_rows, max_total_tokens=longest)
    runner.launch(_trial_step(chunks, asked.max_rows - len(chunks))).wait()


def _trial_step(chunks: Sequence[int], decoding: int) -> pb.Step:
    """Its rows are given no pages, so they all use the scratch page."""
    lengths = [*chunks, *[1] * decoding]
    return pb.Step(
        new_rows=[
            pb.NewRow(
                row=row,
                token_ids=[0] * length,
                prompt_tokens=length,
                sampling=_COSTLY_SAMPLING,
                score_prompt=row < len(chunks),
            )
            for row, length in enumerate(lengths)
        ],
        prefill=pb.Prefill(rows=range(len(chunks)), token_counts=chunks),
        decode=pb.Decode(rows=range(len(chunks), len(lengths))),
    )
