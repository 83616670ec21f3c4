"""The token limits: from the flags where given, otherwise from the model and the memory."""

from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import StartupError
from outrider_router.options import Settings


@dataclass(frozen=True)
class Limits:
    max_concurrent_requests: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    vocab_size: int


def warmup_request(
    settings: Settings, info: pb.InfoResponse, tokenizer_max_length: int
) -> pb.WarmupRequest:
    total = settings.max_total_tokens or min(info.max_positions, tokenizer_max_length)
    if total > info.max_positions:
        raise StartupError(
            f"--max-total-tokens {total} exceeds the model's context of {info.max_positions}"
        )
    return pb.WarmupRequest(
        max_rows=min(settings.max_batch_size or 2**31, settings.max_concurrent_requests),
        max_total_tokens=total,
        max_prefill_tokens=settings.max_batch_prefill_tokens,
        max_cache_tokens=settings.max_batch_total_tokens,
    )


def final_limits(
    settings: Settings, info: pb.InfoResponse, asked: pb.WarmupRequest, got: pb.WarmupResponse
) -> Limits:
    capacity = got.page_counts[0] * info.cache_groups[0].page_tokens
    if settings.max_total_tokens and settings.max_total_tokens > capacity:
        raise StartupError(
            f"--max-total-tokens {settings.max_total_tokens} exceeds the {capacity} tokens "
            "that the KV cache holds"
        )
    total = min(asked.max_total_tokens, capacity)
    if settings.max_input_tokens and settings.max_input_tokens >= total:
        raise StartupError(
            f"--max-input-tokens {settings.max_input_tokens} must be below "
            f"the limit of {total} tokens in total"
        )
    return Limits(
        max_concurrent_requests=settings.max_concurrent_requests,
        max_input_tokens=settings.max_input_tokens or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=got.max_prefill_tokens,
        max_batch_total_tokens=capacity,
        vocab_size=info.vocab_size,
    )
