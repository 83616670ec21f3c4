"""Multi-head latent attention (MLA) over a paged latent cache, and the choice of its back end."""

from outrider_kernels.attention import BackendUnavailableError
from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.latent_attention.base import (
    FusedLatentAttention,
    LatentAttentionBackend,
    LatentAttentionImpl,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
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
    "choose_latent_backend",
]


def choose_latent_backend(
    spec: LatentAttentionSpec, forced: str | None = None, fast_paths: FastPaths = frozenset()
) -> tuple[LatentAttentionBackend, str]:
    """The back end to use, and the reason. Raises `BackendUnavailableError` if none will do."""
    if spec.device.type != "cuda" and forced not in (None, "paged"):
        raise BackendUnavailableError(f"{forced} needs a CUDA device")
    return _paged(spec, fast_paths), "asked for" if forced else "the default without CUDA"


def _paged(spec: LatentAttentionSpec, fast_paths: FastPaths) -> LatentAttentionBackend:
    if spec.device.type == "cpu" and (library := library_for(fast_paths)):
        return CpuLatentBackend(spec, fast_paths, library)
    if spec.invariant:
        raise BackendUnavailableError(
            "its rounding depends on the batch, so it is not deterministic"
        )
    return ReferenceBackend(spec, fast_paths)
