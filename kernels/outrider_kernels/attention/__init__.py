"""Attention over a paged KV cache, and the choice among its back ends."""

from outrider_kernels.attention.base import (
    AttentionBackend,
    AttentionImpl,
    AttentionSpec,
    FusedRopeAttention,
    SequenceBatch,
    SharedPrefix,
    UnavailableError,
)
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths

__all__ = [
    "AttentionBackend",
    "AttentionImpl",
    "AttentionSpec",
    "FusedRopeAttention",
    "SequenceBatch",
    "SharedPrefix",
    "UnavailableError",
    "choose_backend",
]

_FLASHINFER_HEAD_DIMS = (64, 128, 256)


def choose_backend(
    attention_spec: AttentionSpec, forced: str | None = None, fast_paths: FastPaths = frozenset()
) -> tuple[AttentionBackend, str]:
    """The back end to use, and the reason. Raises `UnavailableError` if none will do."""
    if forced in (None, "flashinfer") and (lack := _left_to_our_kernels(attention_spec)):
        return _create("flashdecoding", attention_spec, fast_paths), lack
    if forced is not None:
        return _create(forced, attention_spec, fast_paths), "asked for"
    if attention_spec.device.type != "cuda":
        return _create("paged", attention_spec, fast_paths), "the default without CUDA"
    try:
        return _create("flashinfer", attention_spec, fast_paths), "the default on CUDA"
    except UnavailableError as error:
        return _create("flashdecoding", attention_spec, fast_paths), str(error)


def _left_to_our_kernels(attention_spec: AttentionSpec) -> str | None:
    if attention_spec.device.type != "cuda":
        return None
    if attention_spec.head_dim not in _FLASHINFER_HEAD_DIMS:
        return f"flashinfer has no head size {attention_spec.head_dim}"
    if attention_spec.window or attention_spec.softcap:
        return "flashinfer would compile for minutes more, for a window or a soft cap"
    if attention_spec.fp8_cache:
        return "flashinfer would compile for minutes more, for an FP8 cache"
    return None


def _create(name: str, attention_spec: AttentionSpec, fast_paths: FastPaths) -> AttentionBackend:
    if name == "paged" and (library := library_for(fast_paths)):
        from outrider_kernels.attention.cpu import CpuBackend

        return CpuBackend(attention_spec, fast_paths, library)
    if name == "paged" and attention_spec.invariant:
        raise UnavailableError("its rounding depends on the batch, so it is not deterministic")
    if name == "paged":
        from outrider_kernels.attention.paged import PagedBackend

        return PagedBackend(attention_spec, fast_paths)
    if attention_spec.device.type != "cuda":
        raise UnavailableError(f"{name} needs a CUDA device")
    if name == "flashdecoding":
        from outrider_kernels.attention.flashdecoding import FlashDecodingBackend

        return FlashDecodingBackend(attention_spec, fast_paths)
    try:
        from outrider_kernels.attention.flashinfer import FlashInferBackend
    except ImportError as error:
        raise UnavailableError(f"flashinfer cannot be imported: {error}") from error
    return FlashInferBackend(attention_spec, fast_paths)
