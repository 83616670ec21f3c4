"""Finds where a prompt's messages end, from its tokens, whichever API or client wrote them."""

from collections.abc import Collection, Sequence

import numpy as np

from outrider_router.kv_cache.checkpoints import MessageEnds

_FIRST_ENDS, _LATEST_ENDS = 4, 12
_HEADER_TOKENS = 8  # the most from a message's end to the start of the next one's reasoning


def find_message_ends(
    token_ids: Sequence[int], end_of_turn_ids: Collection[int], reasoning_start_id: int | None
) -> MessageEnds:
    ids = np.asarray(token_ids)
    ends = sorted(
        i + 1 for end_id in end_of_turn_ids for i in (ids == end_id).nonzero()[0].tolist()
    )
    before_reasoning = 0
    if reasoning_start_id is not None:
        found = (end for end in ends if reasoning_start_id in token_ids[end : end + _HEADER_TOKENS])
        before_reasoning = next(found, 0)
    del ends[_FIRST_ENDS:-_LATEST_ENDS]
    return MessageEnds(tuple(ends), before_reasoning)
