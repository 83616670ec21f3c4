"""How much work goes into a step, by its predicted time."""

from typing import NamedTuple

from outrider_proto import generate_pb2 as pb

_PAUSE_SECONDS = 0.075  # that a prompt may put between two tokens of a running stream
# On a slow device a prompt still gets this many times the time that the streams take.
_PROMPT_SHARE = 2
# Matrix products work in tiles of the smaller size, and fill a GPU evenly at the larger.
_TILE_TOKENS = 128
_WAVE_TOKENS = 1024

# A step should last as long as the router takes over it: for the call, and to write to each client.
_CALL_SECONDS = 0.003
_ROW_SECONDS = 0.00004
# On a CPU that work is not hidden behind the passes but taken from them, so it must be rare.
_SHARED_CORES_FACTOR = 8
_MAX_PASSES = 8


class Decoding(NamedTuple):
    """The rows that decode in a step, and the keys that they attend to in all."""

    rows: int = 0
    own_keys: int = 0
    shared_keys: int = 0

    def seconds(self, costs: pb.StepCosts) -> float:
        own = self.own_keys * costs.decode_key_seconds
        return costs.pass_seconds + own + self.shared_keys * costs.shared_key_seconds


def passes_per_step(costs: pb.StepCosts, decoding: Decoding) -> int:
    seconds = _CALL_SECONDS + decoding.rows * _ROW_SECONDS
    if costs.shares_cores:
        seconds *= _SHARED_CORES_FACTOR
    return min(max(round(seconds / decoding.seconds(costs)), 1), _MAX_PASSES)


class ChunkBudget:
    """The prompt tokens that one step may take. Time counts only beside rows that decode."""

    def __init__(self, max_tokens: int, costs: pb.StepCosts | None, decoding: Decoding) -> None:
        self.is_spent = False
        self._tokens_left = max_tokens
        self._costs = costs
        self._decoding = decoding
        self._tokens = decoding.rows
        self._prefill_seconds = 0.0

    def take(self, wanted: int, context: int) -> int:
        """How many of the `wanted` tokens, which follow `context` others, to compute: 1 or more."""
        room = self._tokens_left
        if self._costs is not None and self._decoding.rows:
            room = min(room, self._room_in_time(self._costs, context))
            self._prefill_seconds += _chunk_seconds(self._costs, min(wanted, room), context)
        count = min(wanted, room)
        self.is_spent = count == room
        self._tokens += count
        self._tokens_left -= count
        return count

    def _room_in_time(self, costs: pb.StepCosts, context: int) -> int:
        decode_seconds = self._decoding.seconds(costs)
        seconds = max(_PAUSE_SECONDS - decode_seconds, _PROMPT_SHARE * decode_seconds)
        room = _TILE_TOKENS - self._tokens % _TILE_TOKENS
        while room < self._tokens_left:
            more = room + (_TILE_TOKENS if self._tokens + room < _WAVE_TOKENS else _WAVE_TOKENS)
            more -= (self._tokens + more) % (more - room)
            if self._prefill_seconds + _chunk_seconds(costs, more, context) > seconds:
                break
            room = more
        return room


def _chunk_seconds(costs: pb.StepCosts, tokens: int, context: int) -> float:
    return tokens * (
        costs.prefill_token_seconds + (context + tokens / 2) * costs.prefill_key_seconds
    )
