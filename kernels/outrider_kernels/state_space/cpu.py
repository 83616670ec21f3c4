"""State-space layers on an x86 CPU."""

from torch import Tensor

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.state_space.base import StateSpace
from outrider_kernels.state_space.spec import ConvWeights, GatedNorm, ScanWeights, StateSpaceSpec


class CpuStateSpace(StateSpace):
    """The kernels read positions as they run, so a recording can replay them.

    They go token by token, so neither the batch nor chunked prefill changes a bit.
    """

    def __init__(self, spec: StateSpaceSpec, library: Library) -> None:
        super().__init__(spec)
        self._library = library

    def convolve(
        self,
        x: Tensor,
        conv: ConvWeights,
        cache: Tensor,
        out: Tensor,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        type_code(cache[0], *conv)
        in_gates, out_gates = gates or (None, None)
        self._library.call(
            "causal_conv",
            *(type_code(out, x[:1]), x, in_gates, out_gates, x.stride(0)),
            *(self._spec.conv_channels, *conv, out),
            *self._slots(cache),
        )

    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gates: Tensor | None,
        weights: ScanWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        spec, inputs = self._spec, [one for one in (x, dt, b, c, gates) if one is not None]
        type_code(cache[0], *weights[:3])
        self._library.call(
            "selective_scan",
            type_code(out, *(one[:1] for one in inputs)),
            *(field for one in inputs for field in (one, one.stride(0))),
            *((None, 0) if gates is None else ()),
            *(*weights[:3], float(weights.dt_min), float(weights.dt_max)),
            *(*spec[:4], spec.conv_floats, spec.is_mamba2, out, *self._slots(cache)),
        )

    def _normalize(self, y: Tensor, gates: Tensor, norm: GatedNorm) -> None:
        self._library.call(
            "gated_rms_norm",
            *(type_code(y, gates[:1]), y, gates, gates.stride(0), len(y), y.shape[1]),
            *(norm.weight, norm.group_size, float(norm.eps)),
        )

    def _slots(self, cache: Tensor) -> tuple[Tensor | int, ...]:
        """The fields of the kernels' `StateSlots`."""
        batch = self._sequences
        return (
            *(cache, len(cache), cache.stride(0), batch.page_table, batch.page_table.stride(0)),
            *(batch.computed_tokens, batch.rows, batch.query_starts, len(batch.kv_counts)),
        )
