"""A prompt whose media are written out as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outrider_router.errors import InvalidRequestError, PromptTooLongError
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.scheduler.request import MediaItem, MediaSpan


@dataclass(frozen=True)
class MultimodalPrompt:
    """The expanded prompt, with its items in order."""

    prompt: str | TemplatedPrompt
    items: Sequence[MediaItem]
    literal_counts: Sequence[int]  # of the items' tokens in the text itself, around the items
    max_bidirectional_tokens: int = 0  # as in `PromptRules`

    def check_length(self, token_count: int, max_batch_prefill_tokens: int) -> None:
        """A prompt that attends both ways is computed in one step."""
        own = self.max_bidirectional_tokens
        if own and token_count > (limit := min(own, max_batch_prefill_tokens)):
            flag = "" if limit == own else " (--max-batch-prefill-tokens)"
            raise PromptTooLongError(
                f"the prompt has {token_count} tokens, and this model's limit for one with "
                f"images is {limit}{flag}",
                limit,
                token_count,
            )

    def spans(self, token_ids: Sequence[int], truncation_side: str = "left") -> list[MediaSpan]:
        """Of the items that truncation has left. They are counted from the end that it spares."""
        step = -1 if truncation_side == "left" else 1
        places = np.flatnonzero(np.isin(token_ids, [item.token_id for item in self.items]))[::step]
        spans, passed = [], 0
        for item, literal in zip(self.items[::step], self.literal_counts[::step], strict=False):
            positions = places[passed + literal : passed + literal + item.token_count]
            if not len(positions):
                break
            if len(positions) < item.token_count:
                raise InvalidRequestError(f"truncate would cut through {item.label}")
            if self.max_bidirectional_tokens:
                item = replace(item, bidirectional_tokens=len(token_ids))
            spans.append(MediaSpan(item, int(positions.min()), int(positions.max()) + 1))
            passed += literal + item.token_count
        return spans[::step]
