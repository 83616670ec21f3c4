"""How large a batch may be, given how the last ones have fared."""

import logging
from collections.abc import Sequence

from outrider_proto import generate_pb2 as pb

_SOON_STEPS = 128
_FIRST_PATIENCE_STEPS = 1024
_LEAST_PREFILL_TOKENS = 64

log = logging.getLogger(__name__)


class BatchLimits:
    """A batch that fails again soon is halved: its size may be the cause, as when memory is short.

    It doubles again after a while, and that while doubles each time.
    """

    def __init__(self, max_rows: int, max_prefill_tokens: int) -> None:
        self._most = (max_rows, max_prefill_tokens)
        self.reset()

    def reset(self) -> None:
        self.rows, self.prefill_tokens = self._most
        self._patience = _FIRST_PATIENCE_STEPS
        self._steps = _SOON_STEPS  # since the last failure or doubling

    def note_success(self) -> None:
        self._steps += 1
        if self._steps >= self._patience and (self.rows, self.prefill_tokens) != self._most:
            self.rows = min(2 * self.rows, self._most[0])
            self.prefill_tokens = min(2 * self.prefill_tokens, self._most[1])
            self._steps = 0

    def note_failure(self, steps: Sequence[pb.Step]) -> None:
        """Of steps that held several requests."""
        if self._steps < _SOON_STEPS:
            self.rows = max(max(len(s.prefill.rows) + len(s.decode.rows) for s in steps) // 2, 1)
            if tokens := max(sum(step.prefill.token_counts) for step in steps):
                halved = max(tokens // 2, _LEAST_PREFILL_TOKENS)
                self.prefill_tokens = min(self.prefill_tokens, halved)
            self._patience *= 2
            log.warning(
                "batches keep failing; for now a step takes %d requests and %d prompt tokens",
                self.rows,
                self.prefill_tokens,
            )
        self._steps = 0
