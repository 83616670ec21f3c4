"""Where in a prompt a recurrent state or a window is kept, since a prefix hit needs one there.

Positions are in pages: the checkpoint at position `n` is the state after `n` whole pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

from outrider_router.kv_cache.eviction import Retention
from outrider_router.kv_cache.radix_tree import TokenIds

_MIN_GRID_PAGES = 8
_GRID_POINTS_PER_DOUBLING = 8
_GENERATION_PROMPT_PAGES = 2  # the most that a chat template writes after the last message


class MessageEnds(NamedTuple):
    """Where a prompt's messages end, in tokens. A long chat lists only its first and latest."""

    ends: tuple[int, ...] = ()
    # The end before the first message that shows its reasoning, which a later turn may leave out.
    before_reasoning: int = 0


def is_on_grid(position: int) -> bool:
    """For prompts that diverge anywhere. Far in, a hit loses under a ninth of the common prefix."""
    doubling = 1 << position.bit_length() >> 1
    return position % max(doubling // _GRID_POINTS_PER_DOUBLING, _MIN_GRID_PAGES) == 0


def plan_checkpoints(
    prompt_tokens: int, messages: MessageEnds, page_tokens: int, media_ends: Sequence[int] = ()
) -> dict[int, Retention]:
    """A prompt's checkpoints, besides those on the grid.

    There is one on each side of an image's end. Another question about the image may differ within
    that page, and the chat's next turn does not.
    """
    after_media = [min(end + page_tokens - 1, prompt_tokens) for end in media_ends]
    ends = messages.ends
    if ends and prompt_tokens - ends[-1] <= _GENERATION_PROMPT_PAGES * page_tokens:
        next_turn = [ends[-1]]
    else:  # the next prompt has all of this one, or all but an empty thinking block's 4 tokens
        next_turn = [prompt_tokens - max(page_tokens // 4, 1)]
    next_turn.append(messages.before_reasoning)
    last_pages = (prompt_tokens - page_tokens, prompt_tokens)
    by_retention = {
        Retention.SPECULATIVE: [*ends, *media_ends, *after_media, *last_pages],
        Retention.LATEST: next_turn,
        Retention.SHARED: [end for end in ends[:1] if end not in next_turn],  # the system prompt
    }
    plan = {
        end // page_tokens: retention
        for retention, token_counts in by_retention.items()
        for end in token_counts
        if end >= page_tokens
    }
    for position in (end // page_tokens for end in media_ends[-1:]):
        if plan.get(position) == Retention.SPECULATIVE:  # which may be skipped
            plan[position] = Retention.SHARED
    return plan


def longest_hit(tokens: TokenIds, other: TokenIds, first_page: int, page_tokens: int) -> int:
    """The pages that the prompt `other` could reuse of `tokens`; 0 if not even `first_page`."""

    def is_same(start: int, end: int) -> bool:
        span = slice(start * page_tokens, end * page_tokens)
        return tokens[span] == other[span]

    if not is_same(first_page, first_page + 1):
        return 0
    same, different = 0, min(len(tokens), len(other) - 1) // page_tokens + 1
    while different - same > 1:
        middle = (same + different) // 2
        same, different = (middle, different) if is_same(same, middle) else (same, middle)
    return same
