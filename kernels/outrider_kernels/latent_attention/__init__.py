"""Multi-head latent attention (MLA) over a paged latent cache, and the choice of its back end."""

from outrider_kernels.attention import BackendUnavailableError
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import (
    FusedLatentAttention,
    LatentAttentionBackend,
    LatentAttentionImpl,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
    LimitedInGraphs,
)
from outrider_kernels.latent_attention.cpu import CpuLatentBackend
from outrider_kernels.latent_attention.reference import ReferenceBackend

__all__ = [
    "FusedLatentAttention",
    "LatentAttentionBackend",
    "LatentAttentionImpl",
    "LatentAttentionSpec",
    "LatentInputs",
    "LatentWeights",
    "LimitedInGraphs",
    "choose_latent_backend",
]

_FLASHINFER_SIZES = (512, 64)  # of the latent, and of the shared key


def choose_latent_backend(
    spec: LatentAttentionSpec, forced: str | None = None, fast_paths: FastPaths = frozenset()
) -> tuple[LatentAttentionBackend, str]:
    """The back end to use, and the reason. Raises `BackendUnavailableError` if none will do."""
    if spec.device.type != "cuda" and forced not in (None, "paged"):
        raise BackendUnavailableError(f"{forced} needs a CUDA device")
    if spec.device.type != "cuda" or forced == "paged":
        return _paged(spec, fast_paths), "asked for" if forced else "the default without CUDA"
    from outrider_kernels.latent_attention.flashdecoding import LatentFlashDecodingBackend

    triton = LatentFlashDecodingBackend(spec, fast_paths)
    if forced == "flashdecoding":
        return triton, "asked for"
    if forced is None and {FastPath.FA3, FastPath.TRITON_DECODE} <= fast_paths:
        return triton, "the default on Hopper"
    if (spec.kv_lora_rank, spec.rope_dim) != _FLASHINFER_SIZES:
        return triton, f"flashinfer has no latent of {spec.kv_lora_rank} + {spec.rope_dim}"
    try:
        return _flashinfer(spec, fast_paths), "asked for" if forced else "the default on CUDA"
    except BackendUnavailableError as error:
        if forced:
            raise
        return triton, str(error)


def _flashinfer(spec: LatentAttentionSpec, fast_paths: FastPaths) -> LatentAttentionBackend:
    try:
        from outrider_kernels.latent_attention.flashinfer import LatentFlashInferBackend
    except ImportError as error:
        raise BackendUnavailableError(f"flashinfer cannot be imported: {error}") from error
    return LatentFlashInferBackend(spec, fast_paths)


def _paged(spec: LatentAttentionSpec, fast_paths: FastPaths) -> LatentAttentionBackend:
    if spec.device.type == "cpu" and (library := library_for(fast_paths)):
        return CpuLatentBackend(spec, fast_paths, library)
    if spec.invariant:
        raise BackendUnavailableError(
            "its rounding depends on the batch, so it is not deterministic"
        )
    return ReferenceBackend(spec, fast_paths)
