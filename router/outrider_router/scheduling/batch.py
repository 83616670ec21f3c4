"""The requests that run, with their rows and their pages."""

from outrider_router.scheduling.adapter_slots import AdapterSlots
from outrider_router.scheduling.images import ImageCache
from outrider_router.scheduling.line import Line
from outrider_router.scheduling.pacing import Decoding
from outrider_router.scheduling.plan import Plan
from outrider_router.scheduling.pool import PagePool
from outrider_router.scheduling.request import Request, Seat
from outrider_router.scheduling.sharing import Group, GroupFinder
from outrider_router.scheduling.traits import ShardTraits

Seats = dict[Request, Seat]


class Batch:
    """Requests come to it from its `line`, and go back there when pages run out."""

    def __init__(self, pool: PagePool, images: ImageCache, traits: ShardTraits) -> None:
        self.pool = pool
        self.traits = traits
        self.seats: Seats = {}  # in order of admission
        self.preemptions = 0
        self._images = images
        self._slots = AdapterSlots(traits.adapter_slots)
        self.line = Line(images, self._slots, self.cached_tokens)
        self._find_groups = GroupFinder(pool.page_tokens)
        self._free_rows = list(reversed(range(traits.max_rows)))
        self._released_rows: list[int] = []  # that the shards have not been told of
        self._unfitting: tuple[Request, PagePool, int] | None = None  # until `returns` rise

    @property
    def newest(self) -> Request | None:
        return next(reversed(self.seats), None)

    def cached_tokens(self, request: Request) -> int:
        scope, _ = request.terms(self.traits.rope_switch)
        return self.pool.cached_tokens(request.tokens, scope, request.image_ends)

    def cut_prompts(self) -> list[Request]:
        return [r for r, seat in self.seats.items() if seat.scheduled_tokens < seat.sent_tokens]

    def decoders(self) -> Seats:
        return {
            request: seat
            for request, seat in self.seats.items()
            if seat.scheduled_tokens >= seat.sent_tokens and request.unplanned_tokens > 0
        }

    def for_one_step(self, decoders: Seats) -> Seats:
        """In a pipeline a row waits for its last token. Each stage then gets a share of them."""
        if self.traits.stage_count == 1:
            return decoders
        settled = [(r, seat) for r, seat in decoders.items() if not r.steps_in_flight]
        return dict(settled[: -(-len(decoders) // self.traits.stage_count)])

    def describe(self, seats: Seats) -> tuple[Decoding, list[Group]]:
        groups = self._find_groups([seat.lease for seat in seats.values()])
        keys = sum([seat.scheduled_tokens for seat in seats.values()])
        shared = sum(len(places) * pages for places, pages in groups) * self.pool.page_tokens
        return Decoding(len(seats), keys - shared, shared), groups

    def may_fit(self, request: Request) -> bool:
        return (request, self.pool, self.pool.returns) != self._unfitting

    def admit(self, plan: Plan, request: Request) -> bool:
        """For the first in line. False if it lacks pages, or goes aside for an image."""
        scope, most_tokens = request.terms(self.traits.rope_switch)
        lease = self.pool.lease(
            request.tokens,
            spare_pages=len(self.seats),  # or the next row to grow would preempt the newcomer
            scope=scope,
            reuse=not request.owes_prompt_scores,
            may_start_at=lambda position: request.uncut(position)[0] == position,
            ends=request.image_ends,
        )
        if lease is None:
            self._unfitting = (request, self.pool, self.pool.returns)
        elif not self.line.leave_for_seat(request, lease.cached_tokens):
            self.pool.release(lease, request.tokens, 0)
        else:
            row, sent_tokens = self._free_rows.pop(), len(request.tokens)
            self.seats[request] = Seat(row, lease, sent_tokens, lease.cached_tokens, most_tokens)
            self._slots.take(request)
            request.admissions += 1
            if request.admissions == 1:
                request.sink.begin(lease.cached_tokens)
            plan.add_row(request, self.seats[request], self._images.names(request))
        return request in self.seats

    def make_room(self, plan: Plan, seats: Seats, tokens: int) -> Seats:
        """Finds slots for their next tokens, and gives those that were not preempted for that."""
        seated, page_tokens = len(self.seats), self.pool.page_tokens
        for request, seat in seats.items():
            is_full = seat.scheduled_tokens + tokens > len(seat.lease.pages) * page_tokens
            if seat.scheduled_tokens >= seat.most_tokens and request in self.seats:
                self._requeue(request)
            elif is_full and request in self.seats:
                self._grow(plan, request, seat.scheduled_tokens + tokens)
        if len(self.seats) == seated:
            return seats
        return {request: seat for request, seat in seats.items() if request in self.seats}

    def finish(self, request: Request) -> None:
        if request in self.seats:
            self._unseat(request)
        elif not request.finished:
            self.line.remove(request)
        request.finished = True

    def take_released_rows(self) -> list[int]:
        rows, self._released_rows = self._released_rows, []
        return rows

    def clear(self) -> None:
        """The shards have forgotten everything."""
        for request in reversed(list(self.seats)):
            self._requeue(request)
        self.pool.clear()
        self._images.clear()
        self._released_rows.clear()
        self._unfitting = None

    def _grow(self, plan: Plan, request: Request, tokens: int) -> None:
        """It preempts the newest requests: at worst, this one."""
        seat = self.seats[request]
        while tokens > len(seat.lease.pages) * self.pool.page_tokens:
            if not self.pool.grow(seat.lease, settled_tokens=len(request.tokens) - 1):
                self.preemptions += 1
                self._requeue(newest := next(reversed(self.seats)))
                if newest is request:
                    return
        plan.add_pages(seat)

    def _requeue(self, request: Request) -> None:
        self._unseat(request)
        self.line.put_back(request)

    def _unseat(self, request: Request) -> None:
        seat = self.seats.pop(request)
        self._slots.give_back(request)
        self._images.release(request)
        # A token that is sampled has no KV until a later step; one in flight has no known id.
        computed_tokens = min(seat.scheduled_tokens, len(request.tokens))
        self.pool.release(seat.lease, request.tokens, computed_tokens)
        self._free_rows.append(seat.row)
        self._released_rows.append(seat.row)
