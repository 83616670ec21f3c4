"""Dummy runs for the warm-up: they compile kernels, and profile memory and time."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_shard.forward.draft_limits import draft_counts, max_draft_rows, prefill_draft_count
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.layers.cache_spec import PAGE_TOKENS, pages_for
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.vision.loading import Vision
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.runner.pooling_runner import new_runner

_WORST_CASE_SAMPLING = pb.Sampling(
    temperature=1,
    top_p=0.5,
    typical_p=0.5,
    presence_penalty=1,
    dry=pb.Dry(multiplier=1, base=2, allowed_length=1),
    top_logprobs=1,
    raw_logprobs=True,
)
_ON_HOST = pb.NewRow(sampling=pb.Sampling(banned_sequences=[pb.TokenIds(ids=[0, 0])]))
_SCORED = pb.NewRow(sampling=pb.Sampling(top_logprobs=1), score_prompt=True)
_DRAFTING_ROWS = (1, 4, 16, 32, 64)


class ProfileLimits(NamedTuple):
    """The largest sizes of the timed steps."""

    rows: int = 32
    chunk: int = 2048
    row_context: int = 2048
    context: int = 32768
    passes: int = 4
    with_shared_prefix: bool = True


GPU_PROFILE_LIMITS = ProfileLimits()
CPU_PROFILE_LIMITS = ProfileLimits(
    rows=2, chunk=24, row_context=2048, context=2048, passes=1, with_shared_prefix=False
)


def dummy_run(runner: ModelRunner, chunks: Sequence[int], decoding: int, drafts: int = 0) -> None:
    """Runs a step with worst-case sampling. Its rows get no pages, so use the scratch page."""
    lengths = [*chunks, *[1] * decoding]
    step = pb.Step(
        new_rows=[
            pb.NewRow(
                row=row,
                token_ids=[0] * length,
                prompt_tokens=length,
                sampling=_WORST_CASE_SAMPLING,
                score_prompt=row < len(chunks),
            )
            for row, length in enumerate(lengths)
        ],
        prefill=pb.Prefill(rows=range(len(chunks)), token_counts=chunks),
        decode=pb.Decode(rows=range(len(chunks), len(lengths)), draft_tokens=drafts),
    )
    runner.launch(step).wait()
    runner.reset()


def run_largest_media(runner: ModelRunner, vision: Vision, limits: pb.WarmupRequest) -> None:
    """Encodes the largest allowed item of each modality, and prefills two tokens with features."""
    for modality, most in sorted(
        {"image": limits.max_image_tokens, **limits.max_item_tokens}.items()
    ):
        if not most:
            continue
        if vision.tower and runner.media:
            item = vision.tower.largest(modality, min(most, limits.max_total_tokens))
            runner.media.warm_up(item, kept_tokens=2)
        row = pb.NewRow(token_ids=[0, 0], media=[pb.MediaSpan(end=2)])
        runner.launch(
            pb.Step(new_rows=[row], prefill=pb.Prefill(rows=[0], token_counts=[2]))
        ).wait()
        runner.reset()


def measure_costs(
    runner: ModelRunner,
    limits: pb.WarmupRequest,
    page_counts: Sequence[int],
    prefill_tokens: int,
    window: int = 0,
    profile: ProfileLimits = GPU_PROFILE_LIMITS,
) -> pb.StepCosts:
    """Fits the step cost model to a decode and a prefill, each with no and a long context.

    `window` is the model's largest sliding window. Past it, a key costs only the other layers.
    """
    seconds = partial(time_step, runner, page_counts)

    def decode(rows: int, context: int, shared_pages: int = 0) -> float:
        step = pb.Step(decode=pb.Decode(rows=range(rows), extra_passes=passes - 1))
        if shared_pages:  # untrue of these rows' pages, which does not change the time
            step.decode.shared_prefixes.add(row_indices=range(rows), page_count=shared_pages)
        return min(seconds(step, rows, context, 1) for _ in range(2)) / passes

    def prefill(context: int, template: pb.NewRow | None = None) -> float:
        step = pb.Step(prefill=pb.Prefill(rows=[0], token_counts=[chunk]))
        return min(seconds(step, 1, context, chunk, template) for _ in range(2))

    longest = limits.max_total_tokens
    passes, rows = (min(profile.passes, longest // 2), min(profile.rows, limits.max_rows))
    chunk = min(profile.chunk, prefill_tokens, longest // 2)
    row_context = min(profile.row_context, longest // 2)
    context = min(profile.context, longest - chunk)
    near, far = 0, row_context
    if window and (whole_windows := 1 - -row_context // window) * window < longest:
        # Both just short of whole windows, where the chunks of chunked attention are full too.
        near, far = max(window - passes, 0), whole_windows * window - passes
    base_decode, base_prefill = decode(rows, 0), prefill(0)

    def row_seconds(context: int, shared_pages: int = 0) -> float:
        return (decode(rows, context, shared_pages) - base_decode) / rows if context else 0

    near_seconds = row_seconds(near)
    key_seconds = shared_key_seconds = max(row_seconds(far) - near_seconds, 0) / (far - near)
    window_seconds = max(near_seconds - near * key_seconds, 0)
    if profile.with_shared_prefix:
        shared_key_seconds = max(row_seconds(far, far // PAGE_TOKENS) - window_seconds, 0) / far
    return pb.StepCosts(
        pass_seconds=decode(1, 0),
        decode_key_seconds=key_seconds,
        shared_key_seconds=shared_key_seconds,
        window_key_seconds=near and window_seconds / near,
        window_tokens=near and window,
        prefill_token_seconds=base_prefill / chunk,
        prefill_key_seconds=max(prefill(context) - base_prefill, 0) / (chunk * context),
        score_token_seconds=max(prefill(0, _SCORED) - base_prefill, 0) / chunk,
    )


def measure_draft_costs(
    runner: ModelRunner,
    model: LoadedModel,
    limits: pb.WarmupRequest,
    page_counts: Sequence[int],
    passes: int,
) -> list[pb.DraftCost]:
    """Times speculative decoding for each number of draft tokens and some batch sizes."""

    def decode(rows: int, count: int, template: pb.NewRow | None = None) -> float:
        step = pb.Step(
            decode=pb.Decode(rows=range(rows), extra_passes=passes - 1, draft_tokens=count)
        )
        return time_step(runner, page_counts, step, rows, 0, 1, template) / passes

    counts = [0, *(c for c in draft_counts(model) if passes * (1 + c) < limits.max_total_tokens)]
    if len(counts) == 1:
        return []
    sizes = sorted({min(n, max_draft_rows(model), limits.max_rows) for n in _DRAFTING_ROWS})
    # Timings are interleaved, and made monotonic in rows and in draft tokens.
    seconds = np.min([[[decode(n, count) for count in counts] for n in sizes] for _ in range(3)], 0)
    seconds = np.maximum.accumulate(np.maximum.accumulate(seconds, 0), 1)
    costs = [
        pb.DraftCost(draft_tokens=count, rows=sizes, seconds=by_size)
        for count, by_size in zip(counts, seconds.T, strict=True)
    ]
    for cost in costs:  # a CPU has no graphs for prompts
        has_graphs = cost.draft_tokens in (0, prefill_draft_count(model))
        cost.beside_prefill = has_graphs or model.device.type != "cuda"
    for cost in costs if model.device.type == "cuda" else ():  # there, the host would not wait
        on_host = min(decode(1, cost.draft_tokens, _ON_HOST) for _ in range(2))
        cost.host_wait_seconds = max(on_host - cost.seconds[0], 0)
    return costs


def is_chunking_invariant(model: LoadedModel) -> bool:
    """Whether a prompt gives the same bits in one chunk as in two and a decoded token."""
    length = min(600, model.traits.max_positions)  # more than one of attention's segments
    page_counts = [pages_for(length) * (g.kind != g.KIND_CROSS) for g in model.traits.cache_groups]
    runner = new_runner(model, BufferSizes(page_counts, max_rows=1, max_total_tokens=length))
    start = _rows_with_context(1, 0, length, page_counts)
    start.new_rows[0].token_ids[:] = np.arange(length) % model.traits.vocab_size

    def chunk(count: int) -> pb.Step:
        return pb.Step(prefill=pb.Prefill(rows=[0], token_counts=[count]))

    first = length // 3
    last = chunk(1) if model.pooler else pb.Step(decode=pb.Decode(rows=[0]))
    in_chunks = [chunk(first), chunk(length - first - 1), last]
    whole, chunked = (
        [runner.launch(step).wait() for step in (start, *steps)][-1]
        for steps in ([chunk(length)], in_chunks)
    )
    return whole.SerializeToString() == chunked.SerializeToString()


def time_step(
    runner: ModelRunner,
    page_counts: Sequence[int],
    step: pb.Step,
    rows: int,
    context: int,
    uncomputed: int,
    template: pb.NewRow | None = None,
) -> float:
    """Times the step on new rows with `context` computed tokens and `uncomputed` more.

    They take their pages from the first `page_counts` of each cache group, or its scratch page if
    that is 0, and their sampling and scoring settings from `template`.
    """
    runner.launch(_rows_with_context(rows, context, uncomputed, page_counts, template)).wait()
    start = time.perf_counter()
    runner.launch(step).wait()
    elapsed = time.perf_counter() - start
    runner.reset()
    return elapsed


def _rows_with_context(
    rows: int,
    context: int,
    uncomputed: int,
    page_counts: Sequence[int],
    template: pb.NewRow | None = None,
) -> pb.Step:
    """The pages hold junk, but are distinct: a single page would stay in the L2 cache."""
    length = context + uncomputed
    row_ids, indices = np.indices((rows, pages_for(length))).reshape(2, -1).tolist()
    new_pages = [
        pb.NewPages(rows=row_ids, indices=indices, pages=(np.arange(len(row_ids)) % count).tolist())
        if count
        else pb.NewPages()
        for count in page_counts
    ]
    return pb.Step(
        new_rows=[
            pb.NewRow(
                row=row,
                token_ids=[0] * length,
                prompt_tokens=length,
                cached_tokens=context,
                sampling=template.sampling if template else None,
                score_prompt=template is not None and template.score_prompt,
            )
            for row in range(rows)
        ],
        new_pages=new_pages,
    )
