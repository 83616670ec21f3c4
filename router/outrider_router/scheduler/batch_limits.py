"""How large a batch may be: the shards' limits, and lower ones after repeated failures."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb

_SOON_STEPS = 128
_FIRST_BACKOFF_STEPS = 1024
_MIN_PREFILL_TOKENS = 64

log = logging.getLogger(__name__)


class ShardTraits(NamedTuple):
    """What a scheduler must know of its shards, besides their KV cache."""

    max_rows: int
    max_prefill_tokens: int
    max_row_tokens: int  # including draft tokens
    adapter_slots: int = 0
    image_cache_tokens: int = 0
    stage_count: int = 1
    rope_switch: pb.RopeSwitch | None = None
    costs: pb.StepCosts | None = None
    draft_costs: Sequence[pb.DraftCost] = ()
    pools: bool = False  # a row ends with its prompt


class BatchLimits:
    """The current limits on a step. They are halved if it fails again soon: memory may be short.

    They double again after a backoff, which itself doubles with each halving.
    """

    def __init__(self, max_rows: int, max_prefill_tokens: int) -> None:
        self._max = (max_rows, max_prefill_tokens)
        self.reset()

    def reset(self) -> None:
        self.rows, self.prefill_tokens = self._max
        self._backoff = _FIRST_BACKOFF_STEPS
        self._steps = _SOON_STEPS  # since the last failure or doubling

    def note_success(self) -> None:
        self._steps += 1
        if self._steps >= self._backoff and (self.rows, self.prefill_tokens) != self._max:
            self.rows = min(2 * self.rows, self._max[0])
            self.prefill_tokens = min(2 * self.prefill_tokens, self._max[1])
            self._steps = 0

    def note_failure(self, steps: Sequence[pb.Step]) -> None:
        """For failed steps that held several requests."""
        if self._steps < _SOON_STEPS:
            self.rows = max(max(len(s.prefill.rows) + len(s.decode.rows) for s in steps) // 2, 1)
            if tokens := max(sum(step.prefill.token_counts) for step in steps):
                halved = max(tokens // 2, _MIN_PREFILL_TOKENS)
                self.prefill_tokens = min(self.prefill_tokens, halved)
            self._backoff *= 2
            log.warning(
                "batches keep failing; for now a step takes %d requests and %d prompt tokens",
                self.rows,
                self.prefill_tokens,
            )
        self._steps = 0
