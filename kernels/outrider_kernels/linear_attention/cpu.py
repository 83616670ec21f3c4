"""The gated delta rule on an x86 CPU. It reads positions as it runs."""

from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.cpu import Library, type_code
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights


class CpuDeltaRule:
    def __init__(self, heads: DeltaRuleSpec, library: Library) -> None:
        self._heads = heads
        self._library = library

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(
        self, projected: Tensor, parameters: DeltaRuleWeights, cache: Tensor, out: Tensor
    ) -> None:
        given = self._sequences
        type_code(cache, *parameters[:-1])
        self._library.call(
            "delta_rule",
            *(type_code(projected, out), projected, *self._heads, *parameters[:-1]),
            *(float(parameters.eps), cache, len(cache), out),
            *(given.page_table, given.page_table.stride(0), given.computed_tokens),
            *(given.rows, given.query_starts, len(given.kv_counts)),
        )
