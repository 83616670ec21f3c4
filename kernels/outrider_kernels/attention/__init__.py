"""Attention over a paged KV cache, and the choice among its back ends."""

from outrider_kernels.attention.base import (
    Attention,
    Backend,
    Geometry,
    RotatingAttention,
    Sequences,
    SharedPrefix,
    UnavailableError,
)
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths

__all__ = [
    "Attention",
    "Backend",
    "Geometry",
    "RotatingAttention",
    "Sequences",
    "SharedPrefix",
    "UnavailableError",
    "choose_backend",
]

_FLASHINFER_HEAD_DIMS = (64, 128, 256)


def choose_backend(
    geometry: Geometry, forced: str | None = None, fast_paths: FastPaths = frozenset()
) -> tuple[Backend, str]:
    """The back end to use, and the reason. Raises `UnavailableError` if none will do."""
    if forced in (None, "flashinfer") and (lack := _left_to_our_kernels(geometry)):
        return _create("flashdecoding", geometry, fast_paths), lack
    if forced is not None:
        return _create(forced, geometry, fast_paths), "asked for"
    if geometry.device.type != "cuda":
        return _create("paged", geometry, fast_paths), "the default without CUDA"
    try:
        return _create("flashinfer", geometry, fast_paths), "the default on CUDA"
    except UnavailableError as error:
        return _create("flashdecoding", geometry, fast_paths), str(error)


def _left_to_our_kernels(geometry: Geometry) -> str | None:
    if geometry.device.type != "cuda":
        return None
    if geometry.head_dim not in _FLASHINFER_HEAD_DIMS:
        return f"flashinfer has no head size {geometry.head_dim}"
    if geometry.window or geometry.softcap:
        return "flashinfer would compile for minutes more, for a window or a soft cap"
    if geometry.fp8_cache:
        return "flashinfer would compile for minutes more, for an FP8 cache"
    return None


def _create(name: str, geometry: Geometry, fast_paths: FastPaths) -> Backend:
    if name == "paged" and (library := library_for(fast_paths)):
        from outrider_kernels.attention.cpu import CpuBackend

        return CpuBackend(geometry, fast_paths, library)
    if name == "paged" and geometry.invariant:
        raise UnavailableError("its rounding depends on the batch, so it is not deterministic")
    if name == "paged":
        from outrider_kernels.attention.paged import PagedBackend

        return PagedBackend(geometry, fast_paths)
    if geometry.device.type != "cuda":
        raise UnavailableError(f"{name} needs a CUDA device")
    if name == "flashdecoding":
        from outrider_kernels.attention.flashdecoding import FlashDecodingBackend

        return FlashDecodingBackend(geometry, fast_paths)
    try:
        from outrider_kernels.attention.flashinfer import FlashInferBackend
    except ImportError as error:
        raise UnavailableError(f"flashinfer cannot be imported: {error}") from error
    return FlashInferBackend(geometry, fast_paths)
