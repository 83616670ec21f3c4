"""A prompt whose media are written out as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.scheduler.request import MediaItem, MediaSpan


@dataclass(frozen=True)
class MultimodalPrompt:
    """The expanded prompt, with its items in order."""

    prompt: str | TemplatedPrompt
    items: Sequence[MediaItem]
    literal_counts: Sequence[int]  # of the items' tokens in the text itself, around the items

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
            spans.append(MediaSpan(item, int(positions.min()), int(positions.max()) + 1))
            passed += literal + item.token_count
        return spans[::step]
