"""Notices an output that has fallen into a loop: vLLM's `repetition_detection`."""

from collections import deque
from typing import NamedTuple


class RepetitionLimit(NamedTuple):
    """The output ends once a pattern of so many tokens has come so many times in a row."""

    min_size: int
    max_size: int
    min_count: int


class RepetitionDetector:
    """Follows one output. A token costs one comparison for each pattern size."""

    def __init__(self, limit: RepetitionLimit) -> None:
        self._limit = limit
        self._recent: deque[int] = deque(maxlen=limit.max_size)  # the newest first
        # For each size, how many tokens in a row have equalled the one that far before them.
        self._runs = [0] * (limit.max_size + 1)

    def add(self, token_id: int) -> bool:
        """Whether the limit is reached with this token."""
        limit, runs, reached = self._limit, self._runs, False
        for size, earlier in enumerate(self._recent, 1):
            if earlier != token_id:
                runs[size] = 0
            elif size >= limit.min_size:
                runs[size] += 1
                reached |= runs[size] >= size * (limit.min_count - 1)
        self._recent.appendleft(token_id)
        return reached
