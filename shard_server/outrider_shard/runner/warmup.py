"""Warm-up: sizes the KV cache, and runs every kind of step so that no request waits to compile."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import DEFAULT_GRAPH_ROWS, OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.memory import gpu_free_bytes, gpu_spare_bytes, host_spare_bytes
from outrider_shard.device.selection import ranks_per_gpu
from outrider_shard.forward.draft_limits import max_draft_rows, prefill_draft_count
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.kv_cache.offload import STAGING_BYTES
from outrider_shard.kv_cache.overlay import overlays_for
from outrider_shard.kv_cache.sizing import CacheSizer, PoolSizes, host_page_counts, page_bytes
from outrider_shard.layers.cache_spec import PAGE_TOKENS, StateCacheSpec
from outrider_shard.models.model import LoadedModel
from outrider_shard.runner.dummy_encoding import (
    measure_encoder_token_seconds,
    run_encoder,
    run_largest_encoding,
)
from outrider_shard.runner.dummy_steps import (
    CPU_PROFILE_LIMITS,
    GPU_PROFILE_LIMITS,
    dummy_run,
    is_chunking_invariant,
    measure_costs,
    measure_draft_costs,
    run_largest_media,
)
from outrider_shard.runner.model_runner import ModelRunner
from outrider_shard.runner.pipeline_parallel import intermediate_bytes
from outrider_shard.runner.pooling_runner import new_runner
from outrider_shard.runner.warmup_cache import WarmupCache

# Enough to keep the device efficient; more only makes new arrivals wait.
_GPU_PREFILL_TOKENS = 8192
_CPU_PREFILL_TOKENS = 512
# So that a narrow model's step outlasts its launches. With pooling, no stream waits behind it.
_NARROW_POOLING_TOKENS = 16384
# Up to 4, rows cost nothing beside reading the weights. From 17, padding costs more than Python.
_CPU_GRAPH_ROWS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16)
_GRAPH_TOKENS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 832, 896, 1024)
# A hybrid with experts has so many small kernels that even these steps would wait for the host.
_LONG_GRAPH_TOKENS = (1280, 1536, 1664, 1792, 2048, 2304, 2560, 2816, 3072)
# So would a narrow model's on a fast GPU, which computes a layer sooner than the host launches it.
_NARROW_GRAPH_TOKENS = (*_LONG_GRAPH_TOKENS, 3584, 4096)
_MAX_NARROW_HIDDEN_SIZE = 2048
# Between them, these chunks and their scoring, which has a row less, use every tiling.
_COMPILED_CHUNKS = (1, 2, 3, 4, 6, 66, 130)
_ENCODER_CHUNKS = (18,)  # a tiling that only graphs would compile, and an encoder has none
_QUANTIZED_CHUNKS = (18, 34, *range(194, 1090, 64))
_INVARIANT_CHUNKS = (*range(194, 1024, 64), *range(1026, 4200, 256), 8194)

log = logging.getLogger(__name__)


def warm_up(
    model: LoadedModel,
    config: OutriderConfig,
    limits: pb.WarmupRequest,
    cache: WarmupCache | None = None,
) -> tuple[ModelRunner, pb.WarmupResponse]:
    """Builds the model runner for the router's limits, and reports its capacity and step costs.

    Graphs may be left for the runner's `capture_next`.
    """
    with _cache_misses(model) as compiled:
        return _warm_up(model, config, limits, cache or WarmupCache(), compiled)


def _warm_up(
    model: LoadedModel,
    config: OutriderConfig,
    limits: pb.WarmupRequest,
    cache: WarmupCache,
    compiled: list[str],
) -> tuple[ModelRunner, pb.WarmupResponse]:
    on_gpu = model.device.type == "cuda"
    prefill_tokens = limits.max_prefill_tokens or _default_prefill_tokens(model)
    graph_rows = _graph_rows(model, config, limits.max_rows)
    graph_tokens = _graph_tokens(model, prefill_tokens)
    has_grammars = model.ranks.is_last_pp_rank and limits.HasField("grammar_vocabulary")
    grammars = cache.grammars(limits.grammar_vocabulary) if has_grammars else None
    try:
        with phase("compiling or loading kernels"):
            _compile_kernels(model, config)
            # It rests on the card's matrix instructions of all shapes rounding alike.
            if on_gpu and config.kernel.deterministic and not is_chunking_invariant(model):
                raise StartupError("--deterministic cannot be kept on this GPU with this --dtype")
        with phase("sizing the KV pool"):
            pool = _size_pool(model, config, limits, prefill_tokens)
            counts, groups = pool.page_counts, model.traits.cache_groups
            on_host = _count_host_pages(model, config, counts)
        with phase("capturing graphs"):
            sizes = _sizes(limits, pool.scratch_pages)._replace(
                graph_rows=graph_rows,
                graph_tokens=graph_tokens,
                host_page_counts=on_host,
                shared_pool=pool.shared,
                defers_graphs=_can_defer_graphs(model),
            )
            runner = new_runner(model, sizes, grammars)
        if (timed := cache.timings(model, limits)) is None:
            with phase("timing steps"):
                timed = _time_steps(runner, model, limits, counts, prefill_tokens)
        else:
            log.info("the steps' timings are those from before the restart")
        with phase("compiling and capturing the other graphs"):
            while compiled and runner.capture_next():  # or a request might wait for the compiler
                pass
    except torch.OutOfMemoryError:
        raise StartupError(
            "out of GPU memory while warming up; lower --max-batch-prefill-tokens or "
            "--max-concurrent-requests"
        ) from None
    log.info(
        "KV pool: %s; graphs: %d to decode, %d for prompts",
        pool.describe(groups, page_bytes(model)),
        len(graph_rows),
        len(graph_tokens),
    )
    if on_gpu:
        log.info("GPU memory: %.1f GiB are left for steps", gpu_free_bytes() / 2**30)
    response = pb.WarmupResponse(
        page_counts=counts,
        max_prefill_tokens=prefill_tokens,
        costs=timed.costs if timed.HasField("costs") else None,
        draft_costs=timed.draft_costs,
        host_page_counts=on_host,
        shared_pool=pool.shared,
    )
    log.debug("warmed up: %s", " ".join(str(response).split()))
    cache.save(model, limits, response)
    return runner, response


def _time_steps(
    runner: ModelRunner,
    model: LoadedModel,
    limits: pb.WarmupRequest,
    page_counts: list[int],
    prefill_tokens: int,
) -> pb.WarmupResponse:
    """A response with only the costs."""
    on_gpu, groups = model.device.type == "cuda", model.traits.cache_groups
    profile = GPU_PROFILE_LIMITS if on_gpu else CPU_PROFILE_LIMITS
    unpaged = (pb.CacheGroup.KIND_STATE, pb.CacheGroup.KIND_CROSS)  # by the rows' own tokens
    kv_pages = [n * (g.kind not in unpaged) for n, g in zip(page_counts, groups, strict=True)]
    draft_costs = measure_draft_costs(runner, model, limits, kv_pages, profile.passes)
    # Plain PyTorch attention would take too long over a long context, and too much memory.
    costs = None
    if model.backend.supports_graphs:
        window = max(group.window_tokens for group in groups)
        costs = measure_costs(runner, limits, kv_pages, prefill_tokens, window, profile)
        costs.shares_cores = not on_gpu
        if (encoder := model.traits.encoder) is not None:
            longest = model.traits.max_encoder_tokens(limits.max_total_tokens)
            costs.encoder_token_seconds = measure_encoder_token_seconds(
                runner, encoder, longest, prefill_tokens, on_gpu=on_gpu
            )
    return pb.WarmupResponse(costs=costs, draft_costs=draft_costs)


def _sizes(limits: pb.WarmupRequest, page_counts: list[int]) -> BufferSizes:
    rows, tokens = limits.max_rows, limits.max_total_tokens
    return BufferSizes(page_counts, rows, tokens, image_cache_tokens=limits.image_cache_tokens)


def _no_pages(model: LoadedModel) -> list[int]:
    return [0] * len(model.traits.cache_groups)


def _compile_kernels(model: LoadedModel, config: OutriderConfig) -> None:
    """No kernel depends on the router's limits, so tiny buffers will do."""
    chunks = {*_COMPILED_CHUNKS, *_INVARIANT_CHUNKS * config.kernel.deterministic}
    chunks |= {*_QUANTIZED_CHUNKS * bool(model.quantization)}
    chunks |= {*_ENCODER_CHUNKS * (model.traits.encoder is not None)}
    longest = min(max(chunks), model.traits.max_positions)
    runner = new_runner(model, BufferSizes(_no_pages(model), max_rows=2, max_total_tokens=longest))
    dummy_run(runner, [1], 1)
    if model.draft_tokens:  # beside a long chunk, they run outside graphs
        dummy_run(runner, [1], 1, prefill_draft_count(model))
    for tokens in sorted(chunks) if model.device.type == "cuda" else ():
        dummy_run(runner, [min(tokens, longest)], 0)
        if (encoder := model.traits.encoder) is not None and not encoder.audio_tokens:
            run_encoder(runner, encoder, [min(tokens, longest)])


@contextmanager
def _cache_misses(model: LoadedModel) -> Iterator[list[str]]:
    if model.device.type != "cuda":
        yield []
        return
    from outrider_kernels.compiles import cache_misses, on_first_use

    on_first_use(None)
    with cache_misses() as names:
        yield names


def warn_of_compiles(model: LoadedModel) -> None:
    """Call it once every graph is captured."""
    if model.device.type == "cuda":
        from outrider_kernels.compiles import on_first_use

        on_first_use(partial(log.warning, "a step waited for a kernel that the warm-up missed: %s"))


def _can_defer_graphs(model: LoadedModel) -> bool:
    # Ranks must capture together, a drafter sets itself up after the model's graphs, and a CPU's
    # recording would take in the kernel calls of other threads.
    is_plain = model.ranks.world_size == 1 and not model.draft_tokens and model.tier == Tier.NATIVE
    return is_plain and model.device.type == "cuda"


def _default_prefill_tokens(model: LoadedModel) -> int:
    if model.device.type != "cuda" or model.traits.has_own_cache:
        return _CPU_PREFILL_TOKENS
    return _NARROW_POOLING_TOKENS if model.pooler and _outruns_host(model) else _GPU_PREFILL_TOKENS


def _graph_rows(model: LoadedModel, config: OutriderConfig, max_rows: int) -> set[int]:
    if model.pooler or not (model.backend.supports_graphs and model.ranks.supports_graphs):
        return set()
    default_sizes = DEFAULT_GRAPH_ROWS if model.device.type == "cuda" else _CPU_GRAPH_ROWS
    return {min(size, max_rows) for size in config.kernel.cuda_graphs or default_sizes if size}


def _graph_tokens(model: LoadedModel, prefill_tokens: int) -> tuple[int, ...]:
    if FastPath.PROMPT_GRAPHS not in model.backend.fast_paths:
        return ()
    is_hybrid = any(isinstance(spec, StateCacheSpec) for spec in model.traits.cache_specs)
    longer: tuple[int, ...] = ()
    if is_hybrid and model.traits.has_experts:
        longer = _LONG_GRAPH_TOKENS
    elif _outruns_host(model) and model.traits.encoder is None:  # or else prompts are short
        longer = _NARROW_GRAPH_TOKENS
    return (*_GRAPH_TOKENS, *(size for size in longer if size <= prefill_tokens))


def _outruns_host(model: LoadedModel) -> bool:
    is_narrow = (model.traits.hidden_size or math.inf) <= _MAX_NARROW_HIDDEN_SIZE
    return is_narrow and _is_hopper_or_newer(model.device)


def _is_hopper_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _size_pool(
    model: LoadedModel, config: OutriderConfig, limits: pb.WarmupRequest, prefill_tokens: int
) -> PoolSizes:
    sizer = CacheSizer(model.traits, page_bytes(model), limits)
    if model.draft_tokens:
        verified_rows = min(limits.max_rows, max_draft_rows(model))
        model.backend.reserve_for_drafts(verified_rows, 1 + model.draft_tokens)
    if model.device.type == "cuda":
        largest_step = partial(_run_largest_step, model, limits, prefill_tokens)
        fraction = config.cache.cuda_memory_fraction / ranks_per_gpu(model.ranks.local_world_size)
        buffer_bytes = intermediate_bytes(model, prefill_tokens + limits.max_rows)
        buffer_bytes += 2 * STAGING_BYTES * bool(config.cache.host_cache_gib)
        extra_tokens = max(_graph_tokens(model, prefill_tokens), default=0) - max(_GRAPH_TOKENS)
        spare_bytes = gpu_spare_bytes(fraction, largest_step, max(extra_tokens, 0) / prefill_tokens)
        budget = spare_bytes - _logits_bytes(model, config, limits) - buffer_bytes
    else:
        budget = min(host_spare_bytes(model.ranks.local_world_size), sizer.cpu_budget())
    overlays = overlays_for(model.decoder.caches, model.traits.cache_group_ids)
    pool = sizer.pool_sizes(budget, overlays, model.ranks.all_reduce_min)
    if min(pool.page_counts) < 1:
        raise StartupError(
            f"the model leaves no memory on {model.device} for the KV cache; "
            "check --cuda-memory-fraction, or lower --max-batch-prefill-tokens"
        )
    return pool


def _logits_bytes(model: LoadedModel, config: OutriderConfig, limits: pb.WarmupRequest) -> int:
    """The memory for float32 logits, beyond what the largest step without drafts takes."""
    rows = max(_graph_rows(model, config, limits.max_rows), default=0)
    verified = min(rows, max_draft_rows(model)) * (1 + model.draft_tokens)
    # Graphs keep theirs, and as much for the processors, or with several ranks for the parts.
    copies = 2 if model.ranks.tp_size == 1 else 3
    lines = copies * rows
    if verified > rows:  # outside graphs there are also raw logprobs
        lines += copies * verified + 3 * (verified - rows)
    return 4 * lines * model.traits.vocab_size


def _count_host_pages(model: LoadedModel, config: OutriderConfig, counts: list[int]) -> list[int]:
    if not config.cache.host_cache_gib:
        return []
    if model.traits.encoder is not None:
        log.warning("--host-cache-gib has no effect on an encoder-decoder")
        return []
    if model.traits.has_own_cache:
        log.warning("--host-cache-gib has no effect: the tier %s caches no prefixes", model.tier)
        return []
    budget = int(config.cache.host_cache_gib * 2**30)
    on_rank = host_page_counts(budget, model.traits.cache_groups, counts, page_bytes(model))
    on_host = list(map(model.ranks.all_reduce_min, on_rank))
    log.info("host cache: %d tokens", on_host[0] * PAGE_TOKENS)
    return on_host


def _run_largest_step(model: LoadedModel, limits: pb.WarmupRequest, prefill_tokens: int) -> None:
    longest = limits.max_total_tokens
    chunks = [min(longest, prefill_tokens - start) for start in range(0, prefill_tokens, longest)]
    chunks = chunks[: limits.max_rows]
    runner = new_runner(model, _sizes(limits, _no_pages(model)))
    dummy_run(runner, chunks, limits.max_rows - len(chunks))
    if model.draft_tokens:
        rows = min(limits.max_rows - len(chunks), max_draft_rows(model))
        dummy_run(runner, chunks, rows, prefill_draft_count(model))
    if model.vision:
        run_largest_media(runner, model.vision, limits)
    if (encoder := model.traits.encoder) is not None:
        longest = model.traits.max_encoder_tokens(longest)
        run_largest_encoding(runner, encoder, longest, prefill_tokens)
