"""Mamba2's fast Triton kernels: a chunked scan for prefill, and a fused one for decode."""

import torch
import triton
from torch import Tensor

from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.linear_attention.reference import LOG_PERIOD
from outrider_kernels.state_space.mamba2.chunked import find_decays, scan_chunks
from outrider_kernels.state_space.mamba2.decode import decode
from outrider_kernels.state_space.mamba2.state import Layout, tile_shape
from outrider_kernels.state_space.sequential import SequentialStateSpace, aligned
from outrider_kernels.state_space.spec import Mamba2Weights, StateSpaceSpec

_DECAY_HEADS = 8  # of a program
_PREFETCH_PROGRAMS = 128  # each decode program prefetches the matrix of one so much later
_DECODE_WARP_FLOATS = 2048


def is_supported(spec: StateSpaceSpec, device: torch.device) -> bool:
    """Triton uses no tensor cores before Ampere, and larger states do not fit in shared memory."""
    return spec.is_mamba2 and tiles.capability(device) >= (8, 0) and spec.state_size <= 256


class FastMamba2(SequentialStateSpace):
    """Its rounding depends on where a prompt is cut into steps. Float32 stays sequential."""

    def mamba2(self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor) -> None:
        if out.dtype == torch.float32:
            return super().mamba2(projected, weights, cache, out)
        projected = aligned(projected)
        if self._chunks is None:
            self._decode(projected, weights, cache, out)
        else:
            self._prefill(projected, weights, cache, out, self._chunks)
        return self._normalize(out, projected, weights.norm)

    def _decode(
        self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor
    ) -> None:
        assert self._page_tokens % LOG_PERIOD == 0, "a new slot needs the whole matrix"
        spec, (block_p, block_n) = self._spec, tile_shape(self._spec)
        prefetches = self._pdl and spec.head_dim % block_p == 0
        decode[(spec.tiles, self._rows)](
            *(projected, *weights.conv, *weights.scan, out, *self._slots(cache)),
            *(projected.stride(0), Layout.of(spec), block_p, block_n),
            AHEAD=triton.cdiv(_PREFETCH_PROGRAMS, spec.tiles) if prefetches else 0,
            num_warps=max(block_p * block_n // _DECODE_WARP_FLOATS, 1),
            **launch_options(self._pdl),
        )

    def _prefill(
        self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor, chunks: Tensor
    ) -> None:
        spec, (block_p, block_n) = self._spec, tile_shape(self._spec)
        rates, dt_bias, skip, *limits = weights.scan
        _, inputs, dt = projected.split([spec.channels, spec.conv_channels, spec.heads], 1)
        mixed = out.new_empty(inputs.shape)
        decays = out.new_empty(*dt.shape, 2, dtype=torch.float32)
        self.convolve(inputs, weights.conv, cache, mixed)
        find_decays[(triton.cdiv(spec.heads, _DECAY_HEADS), len(chunks))](
            *(chunks, self._sequences.query_starts, dt, rates, dt_bias, *limits, decays),
            *(dt.stride(0), spec.heads, _DECAY_HEADS),
        )
        is_hopper, is_wide = tiles.capability(out.device)[0] == 9, block_n > 128
        scan_chunks[(spec.tiles, self._rows)](
            *(mixed, decays, skip, out, *self._slots(cache), Layout.of(spec), block_p, block_n),
            STAGES=2 + is_hopper - is_wide,
            num_warps=8 if is_wide else 4,
        )
