"""The token limits: from the flags where given, otherwise from the model and the memory."""

from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import USUAL_REQUESTS, OutriderConfig
from outrider_runtime.errors import StartupError

_FULL, _PRIVATE = pb.CacheGroup.KIND_FULL, pb.CacheGroup.KIND_PRIVATE
_MAX_PRIVATE_ROWS = 32  # they run one by one, and what each keeps beside its tokens is not known
# A shard keeps a buffer of 4 bytes a token for every row, as long as the longest request.
_MAX_DEFAULT_TOKENS = 2**20
_MAX_BUFFER_TOKENS = 2**30


@dataclass(frozen=True)
class EncoderLimits:
    """Of an encoder-decoder with a cross-attention group. Most are as in `pb.EncoderInfo`."""

    max_decoder_tokens: int
    decoder_start_ids: tuple[int, ...]
    audio_samples: int = 0
    audio_tokens: int = 0


@dataclass(frozen=True)
class Limits:
    """The limits that requests are validated against, as `/info` reports them."""

    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    vocab_size: int
    is_encoder_decoder: bool = False
    encoder: EncoderLimits | None = None


def caches_prefixes(config: OutriderConfig, info: pb.InfoResponse) -> bool:
    is_shareable = all(g.kind != _PRIVATE for g in info.cache_groups)
    return config.cache.prefix_caching and is_shareable and not info.pooling.is_encoder


def warmup_request(
    config: OutriderConfig, info: pb.InfoResponse, tokenizer_max_length: int
) -> pb.WarmupRequest:
    kinds, sizes = [g.kind for g in info.cache_groups], {g.page_tokens for g in info.cache_groups}
    if len(sizes) != 1 or kinds[0] not in (_FULL, _PRIVATE) or not all(kinds):
        raise StartupError("the shard needs a kind of cache that this router cannot manage")
    usual = (
        info.max_positions
        if info.is_context_extended
        else min(info.max_positions, tokenizer_max_length)
    )
    if info.HasField("pooling"):
        usual = _longest_input(config, info, usual)
    total = config.scheduler.max_total_tokens or min(usual, _MAX_DEFAULT_TOKENS)
    if total > info.max_positions:
        raise StartupError(
            f"--max-total-tokens {total} exceeds the model's context of {info.max_positions}"
        )
    # Drafts may go past a request's end. Without room for that, it would shorten the others' too.
    draft_room = info.draft_tokens if config.scheduler.max_total_tokens else 0
    default_rows = _MAX_PRIVATE_ROWS if _PRIVATE in kinds else 2**31
    if total > _MAX_DEFAULT_TOKENS:
        default_rows = min(default_rows, max(_MAX_BUFFER_TOKENS // total, 1))
    rows = config.scheduler.max_batch_size or default_rows
    # More rows cost memory. But with few, a replica should be able to stand in for all.
    share = max(-(-config.request_cap // config.parallel.num_replicas), USUAL_REQUESTS)
    return pb.WarmupRequest(
        max_rows=min(rows, share, config.request_cap),
        max_total_tokens=min(total + draft_room, info.max_positions),
        max_prefill_tokens=config.scheduler.max_batch_prefill_tokens,
        max_cache_tokens=config.cache.max_batch_total_tokens,
    )


def _longest_input(config: OutriderConfig, info: pb.InfoResponse, usual: int) -> int:
    """Of a pooling model. A flag may raise it above what its files say."""
    if (given := config.scheduler.max_input_tokens or 0) > info.max_positions:
        raise StartupError(
            f"--max-input-tokens {given} exceeds the model's context of {info.max_positions}"
        )
    stated = 0 if info.is_context_extended else min(info.pooling.max_tokens, info.max_positions)
    return given or stated or usual


def final_limits(
    config: OutriderConfig,
    info: pb.InfoResponse,
    request: pb.WarmupRequest,
    response: pb.WarmupResponse,
) -> Limits:
    capacity = response.page_counts[0] * info.cache_groups[0].page_tokens
    if info.pooling.is_encoder:  # it has no cache, and a step holds at least one whole input
        capacity = max(response.max_prefill_tokens, request.max_total_tokens)
    if config.scheduler.max_total_tokens and config.scheduler.max_total_tokens > capacity:
        raise StartupError(
            f"--max-total-tokens {config.scheduler.max_total_tokens} exceeds the {capacity} tokens "
            "that the KV cache holds"
        )
    total = config.scheduler.max_total_tokens or min(request.max_total_tokens, capacity)
    min_new_tokens = 0 if info.HasField("pooling") else 1
    max_input, encoder = total - min_new_tokens, None
    if info.HasField("encoder"):
        given = info.encoder
        encoder = EncoderLimits(
            total, tuple(given.decoder_start_ids), given.audio_samples, given.audio_tokens
        )
        if not (given.audio_samples or config.scheduler.max_total_tokens):
            max_input, total = total, 2 * total  # the text and the output each have the context
            if (config.scheduler.max_input_tokens or 0) > max_input:
                raise StartupError(
                    f"--max-input-tokens {config.scheduler.max_input_tokens} exceeds "
                    f"the encoder's limit of {max_input} tokens"
                )
    if (config.scheduler.max_input_tokens or 0) + min_new_tokens > total:
        raise StartupError(
            f"--max-input-tokens {config.scheduler.max_input_tokens} must be below "
            f"the limit of {total} tokens in total"
        )
    return Limits(
        max_concurrent_requests=config.request_cap,
        max_input_tokens=config.scheduler.max_input_tokens or max_input,
        max_total_tokens=total,
        max_batch_prefill_tokens=response.max_prefill_tokens,
        max_batch_total_tokens=capacity,
        vocab_size=info.vocab_size,
        is_encoder_decoder=info.is_encoder_decoder,
        encoder=encoder,
    )
