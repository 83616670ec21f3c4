"""Prefill attention for Hopper, after FlashAttention-3, in Triton's Gluon dialect.

One program stays on each SM, with a producer warp group and two or three consumers. Triton's
interpreter cannot run it.
"""

from typing import Any, NamedTuple

from outrider_kernels.attention.base import AttentionSpec
from outrider_kernels.attention.flashdecoding.prefill import Prefill
from outrider_kernels.attention.flashdecoding.prefill.hopper.kernel import attend_prefill_hopper
from outrider_kernels.attention.flashdecoding.tiles import AttentionTiling, wide_tiling


class HopperTiling(NamedTuple):
    """The Hopper kernel's launch configuration."""

    block_m: int  # query rows: 64 for each consumer
    block_n: int  # keys
    q_stages: int
    kv_stages: int
    turns: bool = True  # whether the consumers start their products in a fixed order


def hopper_tiling(spec: AttentionSpec) -> HopperTiling:
    """The best measured on an H100. Heads of 128 and more fill its shared memory."""
    if spec.invariant:  # the other kernels' tiles of keys, which also leaves room for the total
        keys = wide_tiling(spec).block_n
        return (
            HopperTiling(192, keys, 3, 6) if spec.head_dim <= 64 else HopperTiling(128, keys, 2, 4)
        )
    if spec.head_dim <= 64:
        is_short = spec.window is not None and spec.window <= 256
        return HopperTiling(192, 64, 3, 6, False) if is_short else HopperTiling(192, 128, 2, 3)
    if spec.head_dim <= 128:
        return HopperTiling(128, 128, 2, 2)
    return HopperTiling(128, 64 if spec.head_dim <= 256 else 32, 1, 2)


class HopperPrefill(Prefill):
    """Causal attention, for the specs that `suits_hopper_kernel` accepts."""

    def __init__(
        self,
        spec: AttentionSpec,
        graph_tokens: int | None,
        tiling: HopperTiling,
        value_dim: int | None = None,
    ) -> None:
        blocks = AttentionTiling(tiling.block_m, tiling.block_n, 4, 1)
        super().__init__(spec, graph_tokens, blocks, value_dim)
        self._options |= {
            "Q_STAGES": tiling.q_stages,
            "KV_STAGES": tiling.kv_stages,
            "TURNS": tiling.turns,
            "maxnreg": 168 if tiling.block_m == 128 else 128,  # all of an SM's registers
        }

    def _attend(self, *arguments: Any) -> None:
        attend_prefill_hopper[(self._programs,)](*arguments, self._geometry, **self._options)
