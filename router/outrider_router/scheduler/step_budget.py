"""The token budget of chunked prefill and the passes of multi-step decoding, by predicted time."""

import math
from bisect import bisect
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.batch_limits import ShardTraits
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.speculation_costs import DraftCosts, PassEstimate, window_seconds
from outrider_router.scheduler.speculation_policy import ChunkCosts, DraftPolicy, DraftRecord

_PAUSE_SECONDS = 0.075  # that a prompt may put between two tokens of a running stream
# On a slow device a prompt still gets this many times the time that the streams take.
_PROMPT_SHARE = 2
_MAX_DRAFT_LOSS = 0.015  # of such a pause, that drafts may cost while more prompts wait
# GEMMs work in tiles of the smaller size, and fill a GPU evenly at the larger.
_TILE_TOKENS = 128
_WAVE_TOKENS = 1024

# One request's many choices, or its scoring, may make a step last `_PAUSE_SECONDS`. On a slow
# device it gets the time of so many tokens, or of so many bare passes: less would waste it.
_SLICE_TOKENS, _SLICE_PASSES = 96, 3
_MIN_PROMPT_SHARE = 1 / 3  # of that time, beside rows that take all of it
_MIN_SLICE_TOKENS = 32
# On a CPU a newcomer should not find two long steps in flight. Such work is long at this
# share of that time. Any other is long only if a round trip after it costs under 1%.
_LONG_SHARE, _LONG_SECONDS = 0.6, 0.25

# A step should last as long as a slow host takes over it: to call, and to write to each client.
_CALL_SECONDS = 0.005
_ROW_SECONDS = 0.00004
# On a CPU that work is not hidden behind the passes but taken from them, so it must be rare.
_SHARED_CORES_SECONDS = 0.024
_MAX_PASSES = 8


class DecodeLoad(NamedTuple):
    """The rows that decode in a step, and the keys that they attend to in all."""

    rows: int = 0
    unshared_keys: int = 0
    shared_keys: int = 0

    def seconds(self, costs: pb.StepCosts) -> float:
        gemms = max(costs.pass_seconds, self.rows * costs.prefill_token_seconds)
        return gemms + self._attention_seconds(costs)

    def row_seconds(self, costs: pb.StepCosts) -> float:
        """What grows with the rows, once they are many. The LM head runs on each, as in scoring."""
        seconds = self.rows * (costs.prefill_token_seconds + costs.score_token_seconds)
        return seconds + self._attention_seconds(costs)

    def _attention_seconds(self, costs: pb.StepCosts) -> float:
        seconds = window_seconds(costs, self.rows, self.unshared_keys + self.shared_keys)
        seconds += self.unshared_keys * costs.decode_key_seconds
        return seconds + self.shared_keys * costs.shared_key_seconds


class DecodeSteps(NamedTuple):
    """How far a step takes each row that decodes."""

    passes: int = 1
    draft_tokens: int = 0
    estimate: PassEstimate | None = None
    # For drafts that were chosen to go beside chunks: the time that they add.
    seconds_beside_chunks: float | None = None

    @property
    def takes_prompts(self) -> bool:
        return self.max_tokens == 1 or self.seconds_beside_chunks is not None

    @property
    def max_tokens(self) -> int:
        return self.passes * (1 + self.draft_tokens)


ONE_PASS = DecodeSteps()


class StepBudget:
    """Sizes steps by their time. Without `costs`, chunks are fixed and a step is one pass."""

    def __init__(self, traits: ShardTraits) -> None:
        self._may_repeat = traits.stage_count == 1
        self._costs = traits.costs
        self.set_draft_costs(traits.draft_costs)

    def set_draft_costs(self, measured: Sequence[pb.DraftCost]) -> None:
        self.drafting = DraftPolicy(DraftCosts(measured, self._costs))

    def may_draft(self, rows: int) -> bool:
        return rows <= self.drafting.costs.max_rows

    def has_choice(self, decoding: DecodeLoad) -> bool:
        """If not, `decode_steps` would give one plain pass."""
        return self.may_draft(decoding.rows) or self._passes(decoding) > 1

    def decode_steps(
        self, requests: Collection[Request], decoding: DecodeLoad, room: int
    ) -> DecodeSteps:
        """For a step with no prompt. It takes one slot a row, or more within `room`.

        No pass is scheduled that a length limit might leave nothing to do. Nor is a draft, unless
        another row can use it.
        """
        draft = None
        if self.may_draft(decoding.rows):
            draft = self.drafting.choose(*_to_draft_for(requests, decoding, room))
        draft_tokens = draft.draft_tokens if draft else 0
        passes = self._passes(decoding, draft)
        if passes > 1:
            left = min(request.remaining_tokens for request in requests)
            passes = min(passes, -(-left // (1 + draft_tokens)))
        passes = min(passes, room // (1 + draft_tokens))
        return DecodeSteps(max(passes, 1), draft_tokens, draft)

    def beside_chunks(
        self, requests: Collection[Request], decoding: DecodeLoad, room: int, *, has_backlog: bool
    ) -> DecodeSteps:
        """As `decode_steps`, for a step with prompts.

        With a backlog of them, every step may have a chunk. Accepted drafts then save no pass.
        """
        costs = self._costs or pb.StepCosts()
        token_seconds = costs.prefill_token_seconds
        free_tokens = token_seconds and max(costs.pass_seconds / token_seconds - decoding.rows, 0)
        max_lost = _MAX_DRAFT_LOSS * _slice_seconds(costs) if has_backlog else math.inf
        chunk = ChunkCosts(token_seconds, free_tokens, decoding.row_seconds(costs), max_lost)
        rows = _to_draft_for(requests, decoding, room)
        draft_tokens, seconds = self.drafting.choose_beside_chunks(*rows, chunk)
        return DecodeSteps(1, draft_tokens, seconds_beside_chunks=seconds)

    def max_rows(self, decoding: DecodeLoad, *, is_one_request: bool) -> int | None:
        """How many of them a step has time for, if not all. Alone on a GPU, a request has all."""
        if (costs := self._costs) is None or (is_one_request and not costs.shares_cores):
            return None
        seconds, allowed = decoding.row_seconds(costs), _slice_seconds(costs)
        return int(decoding.rows * allowed / seconds) if seconds > allowed else None

    def budget(
        self, max_tokens: int, decoding: DecodeLoad, steps: DecodeSteps = ONE_PASS
    ) -> "ChunkBudget":
        return ChunkBudget(max_tokens, self._costs, decoding, steps)

    def _passes(self, decoding: DecodeLoad, draft: PassEstimate | None = None) -> int:
        if self._costs is None or not self._may_repeat:
            return 1
        pass_seconds = draft.pass_seconds if draft else decoding.seconds(self._costs)
        seconds = _CALL_SECONDS + decoding.rows * _ROW_SECONDS
        if self._costs.shares_cores:
            seconds = _SHARED_CORES_SECONDS
        return min(round(seconds / pass_seconds), _MAX_PASSES)


class ChunkBudget:
    """The prompt tokens that one step may take.

    Time counts beside rows that decode, for scoring, and on a CPU for a prompt that `gives_way`.
    """

    def __init__(
        self, max_tokens: int, costs: pb.StepCosts | None, decoding: DecodeLoad, steps: DecodeSteps
    ) -> None:
        self.is_spent = False
        self._tokens_left = max_tokens
        self._costs = costs
        self._decoding = decoding
        self._tokens = decoding.rows * steps.max_tokens
        self._prefill_seconds = steps.seconds_beside_chunks or 0.0  # drafts take the prompts' time
        self._is_sliced = False

    def is_long(self, *, has_siblings: bool) -> bool:
        """Whether the step is on a CPU, and too long to send another behind it."""
        if (costs := self._costs) is None or not costs.shares_cores:
            return False
        seconds = self._decoding.row_seconds(costs) + self._prefill_seconds
        is_sliced = self._is_sliced or has_siblings
        return seconds > (_LONG_SHARE * _slice_seconds(costs) if is_sliced else _LONG_SECONDS)

    def take(
        self, wanted: int, context: int, *, is_scored: bool = False, gives_way: bool = False
    ) -> int:
        """How many of the `wanted` tokens, which follow `context` others, to compute: 1 or more."""
        room, seconds_left = self._tokens_left, math.inf
        if (costs := self._costs) is not None:
            chunk_seconds = partial(_chunk_seconds, costs, context=context, is_scored=is_scored)
            if self._decoding.rows:
                room = min(room, self._room_in_time(costs, chunk_seconds))
            if is_scored or (gives_way and costs.shares_cores):
                seconds_left, self._is_sliced = self._left_of_slice(costs), True
                fitting = bisect(range(1, room + 1), seconds_left, key=chunk_seconds)
                room = min(room, max(fitting, _MIN_SLICE_TOKENS))
            seconds = chunk_seconds(min(wanted, room))
            self._prefill_seconds += seconds
            seconds_left -= seconds
        count = min(wanted, room)
        self.is_spent = count == room or seconds_left <= 0
        self._tokens += count
        self._tokens_left -= count
        return count

    def take_encoding(self, cost: int) -> int:
        """As `take`, for an image's encoding, which fills no tile of the decoder's GEMMs."""
        count = self.take(cost, 0)
        self._tokens -= count
        return count

    def has_room_to_encode(self, tokens: int) -> bool:
        """Whether the step can take one more input of an encoder-decoder, which is not chunked."""
        if (costs := self._costs) is not None and self._decoding.rows:
            seconds = self._prefill_seconds + tokens * costs.encoder_token_seconds
            if seconds > self._seconds_beside_decoding(costs):
                return False
        return tokens <= self._tokens_left

    def take_encoder_run(self, tokens: int) -> None:
        """A step's first may be over the budget."""
        self._prefill_seconds += tokens * self._costs.encoder_token_seconds if self._costs else 0
        self._tokens_left -= tokens
        self.is_spent |= self._tokens_left <= 0

    def _seconds_beside_decoding(self, costs: pb.StepCosts) -> float:
        decode_seconds = self._decoding.seconds(costs)
        return max(_PAUSE_SECONDS - decode_seconds, _PROMPT_SHARE * decode_seconds)

    def _left_of_slice(self, costs: pb.StepCosts) -> float:
        whole = _slice_seconds(costs)
        seconds = max(whole - self._decoding.row_seconds(costs), _MIN_PROMPT_SHARE * whole)
        return seconds - self._prefill_seconds

    def _room_in_time(self, costs: pb.StepCosts, chunk_seconds: Callable[[int], float]) -> int:
        seconds = self._seconds_beside_decoding(costs)
        room = _TILE_TOKENS - self._tokens % _TILE_TOKENS
        while room < self._tokens_left:
            more = room + (_TILE_TOKENS if self._tokens + room < _WAVE_TOKENS else _WAVE_TOKENS)
            more -= (self._tokens + more) % (more - room)
            if self._prefill_seconds + chunk_seconds(more) > seconds:
                break
            room = more
        return room


def _to_draft_for(
    requests: Collection[Request], decoding: DecodeLoad, room: int
) -> tuple[list[DraftRecord], int, int, int]:
    """The first arguments of `DraftPolicy.choose`."""
    most = min(room, max([request.remaining_tokens for request in requests])) - 1
    return [r.drafts for r in requests], decoding.unshared_keys, decoding.shared_keys, most


def _slice_seconds(costs: pb.StepCosts) -> float:
    tokens, passes = _SLICE_TOKENS * costs.prefill_token_seconds, _SLICE_PASSES * costs.pass_seconds
    return max(_PAUSE_SECONDS, tokens, passes)


def _chunk_seconds(costs: pb.StepCosts, tokens: int, context: int, is_scored: bool) -> float:
    token_seconds = costs.prefill_token_seconds + is_scored * costs.score_token_seconds
    return tokens * (token_seconds + (context + tokens / 2) * costs.prefill_key_seconds)
