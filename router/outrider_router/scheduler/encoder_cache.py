"""The encoder cache: the media items that the shards hold, and the requests that wait for them.

An item is sent, encoded over some steps, and then kept until its room is needed. A request joins
the queue only once all the items that it has to compute are encoded.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, takewhile

from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.request import MediaItem, MediaSpan, Request

MAX_UNENCODED = 16  # their pixels take far more memory than their files


@dataclass(slots=True, eq=False)
class EncoderCacheEntry:
    """One item on the shards, encoded or on its way to that."""

    key: bytes
    name: str
    token_count: int
    cost_left: int | None = None  # None until the shards have its pixels
    users: dict[Request, None] = field(default_factory=dict)

    @property
    def isolated_user(self) -> Request | None:
        return next((request for request in self.users if request.must_run_alone), None)


class EncoderCache:
    """Reserves room for each request's items, and evicts the least recently used idle ones."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens = capacity_tokens
        self._serials = count()
        self._sorts_by_cost = True
        # A request that waits is first without room, then holds its items, and then is ready.
        # It goes on holding them, queued or running, until their tokens are scheduled.
        self._waiting: dict[Request, list[MediaSpan]] = {}  # with those that each one needs
        self._without_room = FairQueue()
        self._held: dict[Request, list[tuple[MediaSpan, EncoderCacheEntry]]] = {}
        self._ready: dict[Request, None] = {}
        self.clear()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._waiting)

    def __contains__(self, request: Request) -> bool:
        return request in self._waiting

    def clear(self) -> None:
        """The shards have forgotten every item."""
        for request in reversed([r for r in self._waiting if r in self._held]):
            self._without_room.prepend(request)
        self._held.clear()
        self._ready.clear()
        self._entries: dict[bytes, EncoderCacheEntry] = {}
        self._idle: OrderedDict[EncoderCacheEntry, None] = OrderedDict()  # the longest unused first
        self._unencoded: dict[EncoderCacheEntry, None] = {}
        self._unsent: list[tuple[EncoderCacheEntry, MediaItem]] = []
        self._dropped: list[str] = []
        self._tokens = self._idle_tokens = 0

    def hold(self, request: Request, start: int) -> bool:
        """Hold the items that it needs from `start` on. If False, it waits for `take_ready`."""
        if not (needed := [span for span in request.media if span.end > start]):
            self.release(request)
            return True
        entries = [self._entries.get(request.media_key(span)) for span in needed]
        # Hits would otherwise keep the room from a request that needs much of it.
        may_pass = request in self._held or not self._lacks_room()
        self.release(request)
        if may_pass and all(entry and entry.cost_left == 0 for entry in entries):
            self._take_room(request, needed)
            return True
        self._waiting[request] = needed
        if request.is_resumed:
            self._without_room.prepend(request)
        else:
            self._without_room.add(request)
        return False

    def names(self, request: Request) -> dict[MediaSpan, str]:
        return {span: entry.name for span, entry in self._held.get(request, ())}

    def release(self, request: Request) -> None:
        """Release all its items, and end its wait."""
        if request in self._waiting:
            del self._waiting[request]
            self._ready.pop(request, None)
            if request not in self._held:
                self._without_room.remove(request)
        self.release_before(request, len(request.tokens))

    def release_before(self, request: Request, position: int) -> None:
        held = self._held.pop(request, ())
        if kept := [(span, entry) for span, entry in held if span.end > position]:
            self._held[request] = kept
        for entry in dict.fromkeys(entry for _, entry in held):
            if all(entry is not other for _, other in kept):
                del entry.users[request]
                self._retire_if_unused(entry)

    def take_ready(self) -> list[Request]:
        """Give room to waiting requests in order. Returns those whose items are all encoded."""
        while (first := self._without_room.first) and not self._lacks_room():
            if self._missing(first) and len(self._unencoded) >= MAX_UNENCODED:
                break
            self._without_room.remove(first)
            self._take_room(first, self._waiting[first])
            self._note_if_ready(first)
        ready, self._ready = list(self._ready), {}
        for request in ready:
            del self._waiting[request]
        return ready

    def take_unsent(self) -> list[tuple[EncoderCacheEntry, MediaItem]]:
        """Answer each with `note_sent` or `abandon`."""
        unsent, self._unsent = self._unsent, []
        return unsent

    def note_sent(self, entry: EncoderCacheEntry, cost: int) -> None:
        if entry in self._unencoded:
            entry.cost_left = cost
            self._retire_if_unused(entry)

    def abandon(self, entry: EncoderCacheEntry) -> list[tuple[Request, MediaSpan]]:
        """Returns its holders, which must be released."""
        if entry not in self._unencoded:
            return []
        entry.cost_left = 1  # as if sent, so that it is dropped with its last holder
        self._retire_if_unused(entry)
        return [(r, next(s for s, held in self._held[r] if held is entry)) for r in entry.users]

    def take_dropped(self) -> list[str]:
        """For a step that is about to be scheduled: the last one may still have read them."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def to_encode(self) -> Iterator[EncoderCacheEntry]:
        return (entry for entry in list(self._unencoded) if entry.cost_left)

    def in_turn(self) -> list[EncoderCacheEntry]:
        """Those before any isolated one: by age and by cost in turn, so small ones pass large."""
        entries = list(takewhile(lambda entry: not entry.isolated_user, self.to_encode()))
        self._sorts_by_cost = not self._sorts_by_cost
        return sorted(entries, key=lambda entry: self._sorts_by_cost * (entry.cost_left or 0))

    def note_encoded(self, entry: EncoderCacheEntry, cost: int) -> None:
        """The step being scheduled does this much of the encoding."""
        assert entry.cost_left is not None
        entry.cost_left -= cost
        if entry.cost_left == 0:
            del self._unencoded[entry]
            for request in entry.users:
                self._note_if_ready(request)

    def _missing(self, request: Request) -> bool:
        return any(request.media_key(span) not in self._entries for span in self._waiting[request])

    def _lacks_room(self) -> bool:
        """Whether the first request that waits for room still does not fit."""
        if (first := self._without_room.first) is None:
            return False
        sizes = {first.media_key(span): span.item.token_count for span in self._waiting[first]}
        entries = ((self._entries.get(key), size) for key, size in sizes.items())
        more = sum(size for entry, size in entries if entry is None or entry in self._idle)
        return self._tokens - self._idle_tokens + more > self._capacity_tokens

    def _take_room(self, request: Request, spans: list[MediaSpan]) -> None:
        self._held[request] = []
        for span in spans:
            if (entry := self._entries.get(key := request.media_key(span))) is None:
                name = f"{span.item.digest.hex()}-{next(self._serials)}"
                entry = self._entries[key] = EncoderCacheEntry(key, name, span.item.token_count)
                self._tokens += entry.token_count
                self._unencoded[entry] = None
                self._unsent.append((entry, span.item))
            elif entry in self._idle:
                del self._idle[entry]
                self._idle_tokens -= entry.token_count
            entry.users[request] = None
            self._held[request].append((span, entry))
        while self._tokens > self._capacity_tokens:
            entry, _ = self._idle.popitem(last=False)
            self._idle_tokens -= entry.token_count
            self._drop(entry)

    def _note_if_ready(self, request: Request) -> None:
        if all(entry.cost_left == 0 for _, entry in self._held[request]):
            self._ready[request] = None

    def _retire_if_unused(self, entry: EncoderCacheEntry) -> None:
        """One that is being sent stays until it has arrived, or a step could drop it too soon."""
        if entry.users or entry.cost_left is None:
            return
        if entry.cost_left:
            del self._unencoded[entry]
            self._drop(entry)
        else:
            self._idle[entry] = None
            self._idle_tokens += entry.token_count

    def _drop(self, entry: EncoderCacheEntry) -> None:
        del self._entries[entry.key]
        self._tokens -= entry.token_count
        self._dropped.append(entry.name)
