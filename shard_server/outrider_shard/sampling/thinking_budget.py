"""The thinking budget: forces the end of a row's reasoning once that is long enough."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledLines
from outrider_shard.sampling.host_tokens import Context

_MAX_TOKENS_BEFORE_START = 2  # white space

_Pattern = list[frozenset[int]]


class _Reasoning:
    """Follows one row's output through its reasoning."""

    def __init__(self, new: pb.NewRow) -> None:
        budget = new.sampling.thinking_budget
        self._start, *self._ends = (
            [frozenset(one.ids) for one in pattern.positions]
            for pattern in (budget.start, *budget.ends)
        )
        self._forced = list(budget.forced_ids)
        longest = max(len(self._start), len(self._forced), *map(len, self._ends))
        self._recent = deque[int](maxlen=longest)
        self._tokens_to_start = len(self._start) + _MAX_TOKENS_BEFORE_START if self._start else 0
        self._tokens_left = budget.max_tokens
        self._is_over = False
        self._seen_tokens = 0

    def forced_after(self, context: Context) -> int | None:
        """Catches up with the output, and follows the drafts on a copy."""
        if self._is_over:
            return None
        for token in context.output[self._seen_tokens :]:
            self._append(token)
        self._seen_tokens = len(context.output)
        ahead = self
        if context.drafts:
            ahead = copy(self)
            ahead._recent = self._recent.copy()
            for token in context.drafts:
                ahead._append(token)
        return ahead._forced_token()

    def _append(self, token: int) -> None:
        if self._is_over:
            return
        was_forced = token == self._forced_token()
        self._recent.append(token)
        if self._tokens_to_start:
            self._tokens_to_start -= 1
            if self._has_written(self._start):
                self._tokens_to_start = 0
            elif not self._tokens_to_start:
                self._is_over = True  # it answers without reasoning
        elif was_forced:
            self._is_over = self._forced_so_far() == len(self._forced)
        else:
            self._tokens_left -= 1
            self._is_over = any(map(self._has_written, self._ends))

    def _forced_token(self) -> int | None:
        if self._is_over or self._tokens_to_start or self._tokens_left > 0:
            return None
        return self._forced[self._forced_so_far()]

    def _forced_so_far(self) -> int:
        """The model may have begun the end by itself."""
        recent, forced = list(self._recent), self._forced
        return max((n for n in range(1, len(forced) + 1) if recent[-n:] == forced[:n]), default=0)

    def _has_written(self, pattern: _Pattern) -> bool:
        skipped = len(self._recent) - len(pattern)
        tail = islice(self._recent, max(skipped, 0), None)
        return skipped >= 0 and all(token in ids for token, ids in zip(tail, pattern, strict=True))


class ThinkingBudget(LogitsProcessor[_Reasoning]):
    """Runs after the grammar, and waits while that forbids the end, as inside a character."""

    reads_host_tokens = True

    def new_state(self, new: pb.NewRow) -> _Reasoning | None:
        return _Reasoning(new) if new.sampling.HasField("thinking_budget") else None

    def __call__(self, logits: Tensor, states: Sequence[_Reasoning], lines: SampledLines) -> Tensor:
        forced = [
            (line, token)
            for line, (state, context) in enumerate(zip(states, lines.contexts(), strict=True))
            if (token := state.forced_after(context)) is not None
        ]
        if forced:
            indices, token_ids = upload(np.array(forced, np.int64), lines.device).split(1, dim=1)
            free = logits[indices[:, 0]]
            only_the_end = torch.full_like(free, -torch.inf).scatter_(1, token_ids, 0.0)
            logits[indices[:, 0]] = free.where(free.gather(1, token_ids).isneginf(), only_the_end)
        return logits
