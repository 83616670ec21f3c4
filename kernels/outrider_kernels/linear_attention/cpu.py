"""The gated delta rule on an x86 CPU."""

from typing import get_args

from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.cpu import Library, type_code
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.norm_rope.reference import GateActivation


class CpuDeltaRule:
    """The kernel reads positions as it runs, so a recording can replay it."""

    def __init__(self, spec: DeltaRuleSpec, library: Library) -> None:
        self._spec = spec
        self._library = library

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        batch = self._sequences
        type_code(cache[0], *weights.tensors)
        self._library.call(
            "delta_rule",
            *(type_code(out, projected[:1], beta_dt[:1]), projected, beta_dt),
            *(projected.stride(0), beta_dt.stride(0), *self._spec.sizes),
            *weights.tensors,
            *(float(weights.eps), get_args(GateActivation).index(weights.gate_activation)),
            *(cache, len(cache), cache.stride(0), cache.stride(1), out),
            *(batch.page_table, batch.page_table.stride(0), batch.computed_tokens),
            *(batch.rows, batch.query_starts, len(batch.kv_counts)),
        )
