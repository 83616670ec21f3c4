"""Attention over a paged KV cache, and the choice among its back ends."""

from outrider_kernels.attention.base import (
    AttentionBackend,
    AttentionImpl,
    AttentionSpec,
    BackendUnavailableError,
    FusedRopeAttention,
    SequenceBatch,
    SharedPrefix,
)
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths

__all__ = [
    "AttentionBackend",
    "AttentionImpl",
    "AttentionSpec",
    "BackendUnavailableError",
    "FusedRopeAttention",
    "SequenceBatch",
    "SharedPrefix",
    "choose_backend",
]

_FLASHINFER_HEAD_DIMS = (64, 128, 256)


def choose_backend(
    spec: AttentionSpec, forced: str | None = None, fast_paths: FastPaths = frozenset()
) -> tuple[AttentionBackend, str]:
    """The back end to use, and the reason. Raises `BackendUnavailableError` if none will do."""
    if forced in (None, "flashinfer") and (reason := _why_not_flashinfer(spec)):
        return _create("flashdecoding", spec, fast_paths), reason
    if forced is not None:
        return _create(forced, spec, fast_paths), "asked for"
    if spec.device.type != "cuda":
        return _create("paged", spec, fast_paths), "the default without CUDA"
    if {FastPath.FA3, FastPath.TRITON_DECODE} <= fast_paths:
        return _create("flashdecoding", spec, fast_paths), "the default on Hopper"
    try:
        return _create("flashinfer", spec, fast_paths), "the default on CUDA"
    except BackendUnavailableError as error:
        return _create("flashdecoding", spec, fast_paths), str(error)


def _why_not_flashinfer(spec: AttentionSpec) -> str | None:
    """Why flashdecoding should serve this spec instead, if it should."""
    if spec.device.type != "cuda":
        return None
    if spec.has_relative_bias:
        return "flashinfer has no bias by relative position"
    if spec.head_dim not in _FLASHINFER_HEAD_DIMS:
        return f"flashinfer has no head size {spec.head_dim}"
    if spec.window or spec.softcap:
        return "flashinfer would compile for minutes more, for a window or a soft cap"
    if spec.fp8_cache:
        return "flashinfer would compile for minutes more, for an FP8 cache"
    return None


def _create(name: str, spec: AttentionSpec, fast_paths: FastPaths) -> AttentionBackend:
    if name == "paged" and (library := library_for(fast_paths)):
        from outrider_kernels.attention.cpu import CpuBackend

        return CpuBackend(spec, fast_paths, library)
    if name == "paged" and spec.invariant:
        raise BackendUnavailableError(
            "its rounding depends on the batch, so it is not deterministic"
        )
    if name == "paged":
        from outrider_kernels.attention.paged import PagedBackend

        return PagedBackend(spec, fast_paths)
    if spec.device.type != "cuda":
        raise BackendUnavailableError(f"{name} needs a CUDA device")
    if spec.has_relative_bias:
        from outrider_kernels.attention.flashdecoding.biased import BiasedBackend

        return BiasedBackend(spec, fast_paths)
    if name == "flashdecoding":
        from outrider_kernels.attention.flashdecoding import FlashDecodingBackend

        return FlashDecodingBackend(spec, fast_paths)
    try:
        from outrider_kernels.attention.flashinfer import FlashInferBackend
    except ImportError as error:
        raise BackendUnavailableError(f"flashinfer cannot be imported: {error}") from error
    return FlashInferBackend(spec, fast_paths)
