"""A request, as the scheduler sees it."""

import hashlib
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import EncoderKey, PageAllocation
from outrider_router.kv_cache.checkpoints import MessageEnds
from outrider_router.kv_cache.radix_tree import TokenIds, pack
from outrider_router.kv_cache.score_cache import Scoring
from outrider_router.scheduler.core_output import OutputSink
from outrider_router.scheduler.speculation_policy import DraftRecord

_NO_LIMIT = 2**32
_NO_TOKEN_ID = 2**63


class Grid(NamedTuple):
    """As `pb.Grid`."""

    rows: int
    columns: int
    times: tuple[int, ...] = (0,)
    length: int = 0


@dataclass(frozen=True, eq=False)
class MediaItem:
    """An image, a video or a recording of a prompt, not yet decoded."""

    number: int  # among those of its modality in the client's request
    digest: bytes  # of the file, and of how it is read
    token_count: int
    file: bytes
    token_id: int = 0
    is_indivisible: bool = False
    modality: str = "image"
    grids: tuple[Grid, ...] = ()
    low_detail: bool = False
    notes: bytes = b""  # what its layout has learned from the header
    bidirectional_tokens: int = 0  # as in `pb.MediaSpan`

    @property
    def label(self) -> str:
        return f"{self.modality} {self.number}"


class MediaSpan(NamedTuple):
    """Where an item is in a prompt: from its first token to after its last."""

    item: MediaItem
    start: int
    end: int

    def keys(self) -> TokenIds:
        """What stands for its tokens in the prefix cache: its hash, repeated."""
        words = pack([word | _NO_TOKEN_ID for word in memoryview(self.item.digest).cast("Q")])
        return (words * (self.end - self.start))[: self.end - self.start]


class EncoderPrompt(NamedTuple):
    """What an encoder-decoder's encoder reads: a text, or a clip of audio."""

    content: bytes  # as in `pb.EncoderRun`
    digest: bytes  # of that
    token_count: int  # of the encoder's output
    decoder_start_ids: tuple[int, ...] = ()  # for a text: the decoder's whole prompt


class PackedSequences(NamedTuple):
    """How a pooling encoder's tokens divide into sequences. The fields are as in `pb.Sequences`."""

    lengths: bytes
    unpooled_tokens: bytes
    token_types: bytes
    images: tuple[tuple[int, bytes], ...] = ()  # each one's index, and its `pb.Media`


@dataclass(slots=True)
class RunningRequest:
    """What a request holds while it runs."""

    row: int
    allocation: PageAllocation
    sent_tokens: int  # the row came with these, and they are prefilled; later ones are decoded
    # Their KV is computed, or will be by a step in flight, if that accepts every draft.
    scheduled_tokens: int
    max_tokens: int = _NO_LIMIT  # at this length RoPE changes, and it is admitted anew
    scoring: Scoring | None = None  # until its prompt is scheduled
    drafts_in_flight: int = 0  # among the `scheduled_tokens`

    @property
    def unscheduled_tokens(self) -> int:
        """The tokens left to prefill. Once the row decodes, it is negative."""
        return self.sent_tokens - self.scheduled_tokens


@dataclass(slots=True)
class CrashRecord:
    """Marks a request that was in a failed step, until it has generated a few more tokens."""

    # One from a prefill and one from a decode, since either may be what fails.
    tokens_to_clear: int = 2
    failures: int = 0
    solo_failures: int = 0  # those of them in which it had the step to itself
    is_exempt: bool = False  # from running alone


@dataclass(slots=True, eq=False)
class Request:
    """One sequence to generate: a prompt with one choice, from its arrival to its last token."""

    tokens: TokenIds  # the prompt, then the outputs received; media become their `keys`
    max_total_tokens: int
    sampling: pb.Sampling
    sink: OutputSink
    cache_scope: bytes = b""  # it shares cached pages only with requests of the same scope
    adapter: str = ""  # its digest
    priority: int = 0  # lower is sooner
    group: Hashable = field(default_factory=object)  # the choices of one client request have one
    is_fork: bool = False  # it has the prompt of the choice before it
    score_prompt: bool = False
    traceparent: str = ""  # for the shard's spans
    media: Sequence[MediaSpan] = ()
    encoder_input: EncoderPrompt | None = None  # then `tokens` are the decoder's
    message_ends: MessageEnds = field(default_factory=MessageEnds)
    sequences: PackedSequences | None = None  # for a pooling encoder
    unpooled_tokens: int = 0  # for a pooling decoder, as in `pb.NewRow`
    prompt_tokens: int = field(init=False)
    drafts: DraftRecord = field(init=False)
    # Outputs that steps in flight will sample, if every draft is accepted.
    tokens_in_flight: int = 0
    steps_in_flight: int = 0
    crash_record: CrashRecord | None = None
    admissions: int = 0
    finished: bool = False
    _prompt_ids: TokenIds = field(init=False)  # as far as media go
    _bidirectional_digest: bytes = field(init=False, default=b"")

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)
        self.drafts = DraftRecord.of(self.sampling)
        self._prompt_ids = self.tokens[: self.media[-1].end if self.media else 0]
        if self.encoder_input:  # every key and value of the decoder depends on it
            self.cache_scope += self.encoder_input.digest
        for span in self.media:
            self.tokens[span.start : span.end] = span.keys()
        if count := self._bidirectional_tokens:  # each one's key and value depend on them all
            self._bidirectional_digest = hashlib.sha256(self.tokens[:count]).digest()

    def fork(self, sampling: pb.Sampling, sink: OutputSink) -> "Request":
        """Another choice for a prompt that has not run yet. It does not score that prompt again.

        The two have one array of `tokens`, so each must copy it before it runs.
        """
        other = copy(self)
        other.sampling, other.sink, other.drafts = sampling, sink, DraftRecord.of(sampling)
        other.is_fork, other.score_prompt, other.traceparent = True, False, ""
        return other

    @property
    def token_ids(self) -> TokenIds:
        return self._prompt_ids + self.tokens[len(self._prompt_ids) :]

    @property
    def must_run_alone(self) -> bool:
        return self.crash_record is not None and not self.crash_record.is_exempt

    def add_tokens(self, token_ids: list[int]) -> None:
        self.tokens.fromlist(token_ids)
        if self.crash_record:
            self.crash_record.tokens_to_clear -= len(token_ids)
            if self.crash_record.tokens_to_clear <= 0:
                self.crash_record = None

    @property
    def is_resumed(self) -> bool:
        """It has left the queue before: it was preempted, or in a failed step."""
        return bool(self.admissions or self.crash_record)

    @property
    def media_ends(self) -> list[int]:
        return [span.end for span in self.media]

    def encoder_key(self, *, is_shared: bool) -> EncoderKey | None:
        """Unless it `is_shared`, only the choices of one client request have the same."""
        if self.encoder_input is None:
            return None
        name = self.cache_scope if is_shared else (self.cache_scope, self.group)
        return EncoderKey(name, self.encoder_input.token_count)

    def media_key(self, span: MediaSpan) -> bytes:
        """Scopes do not share encoded media either: a quick answer would tell of a hit."""
        return self.cache_scope + span.item.digest

    def chunk_boundaries(self, position: int) -> tuple[int, int]:
        """The nearest positions where a chunk may end: at or before `position`, and at or after."""
        if 0 < position < self._bidirectional_tokens:
            return 0, self._bidirectional_tokens
        for item, start, end in self.media:
            if item.is_indivisible and start < position < end:
                return start, end
        return position, position

    @property
    def _bidirectional_tokens(self) -> int:
        return self.media[0].item.bidirectional_tokens if self.media else 0

    @property
    def remaining_tokens(self) -> int:
        """Left to schedule before the length limit. Other stops are known only from results."""
        return self.max_total_tokens - len(self.tokens) - self.tokens_in_flight

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Prompt logprobs are complete once it has its first token."""
        return self.score_prompt and len(self.tokens) == self.prompt_tokens

    def cache_scope_and_limit(self, switch: pb.RopeSwitch | None) -> tuple[bytes, int]:
        """If it were admitted now: its prefix cache scope, and its `RunningRequest.max_tokens`."""
        scope = self.adapter.encode() + self.cache_scope + self._bidirectional_digest
        if switch is None:
            return scope, _NO_LIMIT
        if switch.by_prompt:
            return scope + b"%d" % max(self.prompt_tokens, switch.tokens), _NO_LIMIT
        if len(self.tokens) > switch.tokens:
            return scope + b"long", _NO_LIMIT
        return scope, switch.tokens
