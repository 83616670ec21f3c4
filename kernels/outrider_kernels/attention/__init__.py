"""Attention over a paged KV cache, and the choice among its back ends."""

from outrider_kernels.attention.base import (
    Attention,
    Backend,
    Geometry,
    Sequences,
    UnavailableError,
)

__all__ = ["Attention", "Backend", "Geometry", "Sequences", "UnavailableError", "choose_backend"]


def choose_backend(geometry: Geometry, forced: str | None = None) -> tuple[Backend, str]:
    """The back end to use, and the reason. Raises `UnavailableError` only for a forced one."""
    if forced is not None:
        return _create(forced, geometry), "asked for"
    if geometry.device.type != "cuda":
        return _create("paged", geometry), "the default without CUDA"
    try:
        return _create("flashinfer", geometry), "the default on CUDA"
    except UnavailableError as error:
        return _create("flashdecoding", geometry), str(error)


def _create(name: str, geometry: Geometry) -> Backend:
    if name == "paged":
        from outrider_kernels.attention.paged import PagedBackend

        return PagedBackend(geometry)
    if geometry.device.type != "cuda":
        raise UnavailableError(f"{name} needs a CUDA device")
    if name == "flashdecoding":
        from outrider_kernels.attention.flashdecoding import FlashDecodingBackend

        return FlashDecodingBackend(geometry)
    try:
        from outrider_kernels.attention.flashinfer import FlashInferBackend
    except ImportError as error:
        raise UnavailableError(f"flashinfer cannot be imported: {error}") from error
    return FlashInferBackend(geometry)
