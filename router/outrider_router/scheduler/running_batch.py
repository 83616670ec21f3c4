"""The requests that run, with their rows and their pages."""

from outrider_router.kv_cache.manager import PagePool
from outrider_router.kv_cache.score_cache import Scoring
from outrider_router.kv_cache.shared_prefixes import Group, GroupFinder
from outrider_router.scheduler.encoder_cache import ImageCache
from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.lora_slots import AdapterSlots
from outrider_router.scheduler.output import Plan
from outrider_router.scheduler.request import Request, Seat
from outrider_router.scheduler.request_queue import Line
from outrider_router.scheduler.step_budget import Decoding
from outrider_router.scheduler.traits import ShardTraits

Seats = dict[Request, Seat]

_MOST_ROWS_FREED = 16  # in one step, for requests that wait


class Batch:
    """Requests come to it from its `line`, and go back there when pages run out."""

    def __init__(self, pool: PagePool, images: ImageCache, traits: ShardTraits) -> None:
        self.pool = pool
        self.traits = traits
        self.seats: Seats = {}  # in order of admission
        self.preemptions = 0
        self._images = images
        self._slots = AdapterSlots(traits.adapter_slots)
        self.queue = FairQueue()
        self.line = Line(self.queue, images, self._slots, self.cached_tokens)
        self._find_groups = GroupFinder(pool.page_tokens)
        self._free_rows = list(reversed(range(traits.max_rows)))
        self._released_rows: list[int] = []  # that the shards have not been told of
        self._unfitting: tuple[Request, PagePool, int] | None = None  # until `returns` rise

    @property
    def newest(self) -> Request | None:
        return next(reversed(self.seats), None)

    def cached_tokens(self, request: Request) -> int:
        scope, _ = request.terms(self.traits.rope_switch)
        if request.owes_prompt_scores:
            return self.pool.scored_tokens(request.tokens, scope, request.sampling.top_logprobs)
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

    def in_turns(self, decoders: Seats, rows: int) -> tuple[Seats, int]:
        """As `for_one_step`, with time for only so many `rows`; and the most that a group gets."""
        is_pipeline = self.traits.stage_count > 1
        ready = (r for r in decoders if not (is_pipeline and r.steps_in_flight))
        chosen, share = self.queue.share_step(ready, rows)
        return {request: decoders[request] for request in chosen}, share

    def describe(self, seats: Seats) -> tuple[Decoding, list[Group]]:
        groups = self._find_groups([seat.lease for seat in seats.values()])
        keys = sum([seat.scheduled_tokens for seat in seats.values()])
        shared = sum(len(places) * pages for places, pages in groups) * self.pool.page_tokens
        return Decoding(len(seats), keys - shared, shared), groups

    def may_fit(self, request: Request) -> bool:
        return (request, self.pool, self.pool.returns) != self._unfitting

    def admit(self, plan: Plan, request: Request) -> bool:
        """For one in line. False if it lacks pages, or goes aside for an image."""
        scope, most_tokens = request.terms(self.traits.rope_switch)
        top_count = request.sampling.top_logprobs if request.owes_prompt_scores else None
        lease = self.pool.lease(
            request.tokens,
            spare_pages=len(self.seats),  # or the next row to grow would preempt the newcomer
            scope=scope,
            top_count=top_count,
            may_start_at=lambda position: request.uncut(position)[0] == position,
            ends=request.image_ends,
        )
        if lease is None:
            self._unfitting = (request, self.pool, self.pool.returns)
        elif not self.line.leave_for_seat(request, lease.cached_tokens):
            self.pool.release(lease, request.tokens, 0)
        else:
            row, sent_tokens = self._free_rows.pop(), len(request.tokens)
            seat = Seat(row, lease, sent_tokens, lease.cached_tokens, most_tokens)
            if top_count is not None:
                seat.scoring = Scoring(
                    self.pool.scores, lease.pages, lease.cached_tokens, top_count
                )
            self.seats[request] = seat
            self._slots.take(request)
            self.queue.note_started(request)
            request.admissions += 1
            if request.admissions == 1:
                request.tokens = request.tokens[:]  # its twins have had the same array
                request.sink.begin(lease.cached_tokens)
            plan.add_row(request, seat, self._images.names(request))
        return request in self.seats

    def make_way(self, first: Request, max_rows: int) -> None:
        """Before a step is filled: groups over their share give up what the `first` lacks."""
        queue, pool = self.queue, self.pool
        wanted_rows = min(max(queue.idle_groups, 1), _MOST_ROWS_FREED)
        while len(self.seats) + wanted_rows > max_rows and (victim := queue.victim(first)):
            self.preempt(victim)
        if not (self._unfitting and self._unfitting[0] is first and queue.victim(first)):
            return
        pages = -(-(len(first.tokens) - self.cached_tokens(first)) // pool.page_tokens)
        is_stuck = pool.side is not None or not self.may_fit(first)  # whatever the count says
        self._unfitting = None
        while is_stuck or pool.available_pages < pages + len(self.seats):
            if (victim := queue.victim(first, by_tokens=True)) is None:
                return
            self.preempt(victim)
            is_stuck = False

    def preempt(self, request: Request) -> None:
        self.preemptions += 1
        self._requeue(request)

    def share(self, request: Request, end: int) -> None:
        """The step being planned computes its prompt up to `end`."""
        seat = self.seats[request]
        self.pool.share(lease := seat.lease, request.tokens, end)
        if seat.scoring:
            seat.scoring.share(lease.pages, min(end // self.pool.page_tokens, lease.shared_pages))
            if not seat.unscheduled_tokens:
                seat.scoring = None

    def make_room(self, plan: Plan, seats: Seats, tokens: int) -> Seats:
        """Finds slots for their next tokens, and gives those that were not preempted for that."""
        seated, page_tokens = len(self.seats), self.pool.page_tokens
        grown = []
        for request, seat in seats.items():
            is_full = seat.scheduled_tokens + tokens > len(seat.lease.pages) * page_tokens
            if seat.scheduled_tokens >= seat.most_tokens and request in self.seats:
                self._requeue(request)
            elif is_full and request in self.seats:
                self._grow(request, seat.scheduled_tokens + tokens)
                grown.append(request)
        for request in grown:
            if request in self.seats:  # a later one may have preempted it
                plan.add_pages(seats[request])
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

    def _grow(self, request: Request, tokens: int) -> None:
        """It preempts from groups over their share, and then the newest: at worst, this one."""
        seat = self.seats[request]
        while tokens > len(seat.lease.pages) * self.pool.page_tokens:
            if not self.pool.grow(seat.lease, settled_tokens=len(request.tokens) - 1):
                victim = self.queue.victim(by_tokens=True) or next(reversed(self.seats))
                self.preempt(victim)
                if victim is request:
                    return

    def _requeue(self, request: Request) -> None:
        self._unseat(request)
        self.line.put_back(request)

    def _unseat(self, request: Request) -> None:
        seat = self.seats.pop(request)
        self._slots.give_back(request)
        self.queue.note_stopped(request)
        self._images.release(request)
        # A token that is sampled has no KV until a later step; one in flight has no known id.
        computed_tokens = min(seat.scheduled_tokens, len(request.tokens))
        self.pool.release(seat.lease, request.tokens, computed_tokens)
        self._free_rows.append(seat.row)
        self._released_rows.append(seat.row)
