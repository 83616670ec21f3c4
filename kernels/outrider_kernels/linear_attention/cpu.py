"""The gated delta rule on an x86 CPU."""

from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.cpu import Library, type_code
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights


class CpuDeltaRule:
    """The kernel reads positions as it runs, so a recording can replay it."""

    def __init__(self, spec: DeltaRuleSpec, library: Library) -> None:
        self._spec = spec
        self._library = library

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, projected: Tensor, weights: DeltaRuleWeights, cache: Tensor, out: Tensor) -> None:
        batch = self._sequences
        type_code(cache, *weights[:-1])
        self._library.call(
            "delta_rule",
            *(type_code(projected, out), projected, *self._spec, *weights[:-1]),
            *(float(weights.eps), cache, len(cache), out),
            *(batch.page_table, batch.page_table.stride(0), batch.computed_tokens),
            *(batch.rows, batch.query_starts, len(batch.kv_counts)),
        )
