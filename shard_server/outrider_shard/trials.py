"""Steps that no request asked for: to compile kernels, and to measure memory and time."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.context import PAGE_TOKENS
from outrider_shard.models.loading import pages_for
from outrider_shard.runner import Runner

_COSTLY_SAMPLING = pb.Sampling(
    temperature=1,
    top_p=0.5,
    typical_p=0.5,
    presence_penalty=1,
    dry=pb.Dry(multiplier=1, base=2, allowed_length=1),
    top_logprobs=1,
)


class Extent(NamedTuple):
    """How large the timed steps are at most."""

    rows: int = 32
    chunk: int = 2048
    row_context: int = 2048
    context: int = 32768
    passes: int = 4


GPU_EXTENT = Extent()
CPU_EXTENT = Extent(rows=2, chunk=24, row_context=2048, context=2048, passes=1)


def run_costly(runner: Runner, chunks: Sequence[int], decoding: int) -> None:
    """Its rows are given no pages, so they all use the scratch page."""
    lengths = [*chunks, *[1] * decoding]
    step = pb.Step(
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
    runner.launch(step).wait()
    runner.reset()


def measure_costs(
    runner: Runner,
    asked: pb.WarmupRequest,
    page_count: int,
    prefill_tokens: int,
    most: Extent = GPU_EXTENT,
) -> pb.StepCosts:
    """From a decode and a prefill, each with no context and with a long one."""

    def seconds(step: pb.Step, rows: int, context: int, fresh: int) -> float:
        runner.launch(_rows_with_context(rows, context, fresh, page_count)).wait()
        start = time.perf_counter()
        runner.launch(step).wait()
        elapsed = time.perf_counter() - start
        runner.reset()
        return elapsed

    def decode(rows: int, context: int, shared_pages: int = 0) -> float:
        step = pb.Step(decode=pb.Decode(rows=range(rows), repeats=passes - 1))
        if shared_pages:  # untrue of these rows' pages, which does not change the time
            step.decode.shared_prefixes.add(places=range(rows), page_count=shared_pages)
        return min(seconds(step, rows, context, 1) for _ in range(2)) / passes

    def prefill(context: int) -> float:
        step = pb.Step(prefill=pb.Prefill(rows=[0], token_counts=[chunk]))
        return min(seconds(step, 1, context, chunk) for _ in range(2))

    longest = asked.max_total_tokens
    passes, rows = min(most.passes, longest // 2), min(most.rows, asked.max_rows)
    chunk = min(most.chunk, prefill_tokens, longest // 2)
    row_context, context = min(most.row_context, longest // 2), min(most.context, longest - chunk)
    bare_rows, bare_prefill = decode(rows, 0), prefill(0)
    own, shared = (
        max(decode(rows, row_context, pages) - bare_rows, 0) / (rows * row_context)
        for pages in (0, row_context // PAGE_TOKENS)
    )
    return pb.StepCosts(
        pass_seconds=decode(1, 0),
        decode_key_seconds=own,
        shared_key_seconds=shared,
        prefill_token_seconds=bare_prefill / chunk,
        prefill_key_seconds=max(prefill(context) - bare_prefill, 0) / (chunk * context),
    )


def _rows_with_context(rows: int, context: int, fresh: int, page_count: int) -> pb.Step:
    """Their pages hold whatever is there, but they are real: one page would stay in L2."""
    length = context + fresh
    owners, indices = np.indices((rows, pages_for(length))).reshape(2, -1).tolist()
    pages = (np.arange(len(owners)) % page_count).tolist()
    return pb.Step(
        new_rows=[
            pb.NewRow(row=row, token_ids=[0] * length, prompt_tokens=length, cached_tokens=context)
            for row in range(rows)
        ],
        new_pages=[pb.NewPages(rows=owners, indices=indices, pages=pages)],
    )
