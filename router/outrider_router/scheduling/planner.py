"""What goes into the next step."""

from collections.abc import Collection

from outrider_router.scheduling.batch import Batch, Seats
from outrider_router.scheduling.caution import BatchLimits
from outrider_router.scheduling.images import Entry, ImageCache
from outrider_router.scheduling.pacing import ChunkBudget, Decoding, Pacer, Stride
from outrider_router.scheduling.plan import Plan
from outrider_router.scheduling.request import Request


class Planner:
    """Rows decode first. Prompts and images share the time that is left."""

    def __init__(
        self,
        batch: Batch,
        images: ImageCache,
        pacer: Pacer,
        limits: BatchLimits,
        max_row_tokens: int,
    ) -> None:
        """Drafts stay within `max_row_tokens`, the length that the shards' rows were made for."""
        self._batch = batch
        self._images = images
        self._pacer = pacer
        self._limits = limits
        self._max_row_tokens = max_row_tokens
        self._images_go_first = False

    def fill(self, plan: Plan, in_flight: Collection[Plan]) -> None:
        line = self._batch.line
        while True:
            line.let_in()
            first = line.first
            self._add_work(plan, in_flight)
            line.let_in()
            if plan.has_work or line.first is first:  # or else it has gone aside for an image
                break
        if plan.has_work:  # images and prompts take turns, so that neither holds the other up
            had_their_turn = self._images_go_first and bool(plan.encodes_for)
            self._images_go_first = not had_their_turn

    def _add_work(self, plan: Plan, in_flight: Collection[Plan]) -> None:
        """What was in a failed step runs alone, until it has shown that it was not the cause."""
        if self._try_suspect(plan, in_flight):
            return
        if any(request.probation for one in in_flight for request in one.encodes_for):
            return
        # An image's steps may be many, so others come between them.
        if not (self._images_go_first and self._suspect_image()):
            self._add_usual_work(plan)
        suspect = None if plan.has_work or in_flight else self._suspect_image()
        if suspect is not None:
            self._encode(plan, *suspect, self._budget(Decoding(len(self._batch.seats))))

    def _add_usual_work(self, plan: Plan) -> None:
        batch, decoders = self._batch, self._batch.decoders()
        seats = batch.for_one_step(decoders)
        stride = self._stride(seats)
        seats = batch.make_room(plan, seats, stride.most_tokens)
        decoding, groups = batch.describe(seats)
        if seats:
            plan.decode(seats, groups, stride)
        if plan.takes_prompts:
            # A pipeline's other rows wait behind this step too.
            budget = self._budget(decoding if seats else Decoding(min(len(decoders), 1)))
            turns = (self._add_prompts, self._add_images)
            for add in reversed(turns) if self._images_go_first else turns:
                if not budget.is_spent:
                    add(plan, budget)

    def _stride(self, seats: Seats) -> Stride:
        """More than one token only while no prompt could be worked on."""
        batch, first = self._batch, self._batch.line.first
        has_prompts = (first is not None and self._has_room_for(first)) or batch.cut_prompts()
        if not seats or has_prompts or any(self._images.to_encode()):
            return Stride()
        decoding, _ = batch.describe(seats)
        if not self._pacer.has_choice(decoding):
            return Stride()
        room = min(
            self._max_row_tokens - max([seat.scheduled_tokens for seat in seats.values()]),
            min([seat.most_tokens - seat.scheduled_tokens for seat in seats.values()]),
            batch.pool.growth // len(seats) * batch.pool.page_tokens,  # none is preempted
        )
        return self._pacer.stride(seats, decoding, room)

    def _budget(self, decoding: Decoding) -> ChunkBudget:
        return self._pacer.budget(self._limits.prefill_tokens, decoding)

    def _add_images(self, plan: Plan, budget: ChunkBudget) -> None:
        for entry in self._images.in_turn():
            if budget.is_spent:
                break
            self._encode(plan, entry, next(iter(entry.holders)), budget)

    def _encode(self, plan: Plan, entry: Entry, request: Request, budget: ChunkBudget) -> None:
        work = budget.take_encoding(entry.work_left or 0)
        plan.encode(entry.name, work, request)
        self._images.note_encoded(entry, work)

    def _add_prompts(self, plan: Plan, budget: ChunkBudget) -> None:
        """Admission stops at a prompt that is cut short, so there is at most one to go on with."""
        for request in self._batch.cut_prompts():
            self._prefill(plan, request, budget)
        while not budget.is_spent and (first := self._admissible()) and not first.probation:
            self._admit(plan, first, budget)

    def _admissible(self) -> Request | None:
        self._batch.line.let_in()
        first = self._batch.line.first
        # With steps in flight, its row would come without its latest tokens.
        return first if first and self._has_room_for(first) and not first.steps_in_flight else None

    def _has_room_for(self, request: Request) -> bool:
        return self._batch.may_fit(request) and len(self._batch.seats) < self._limits.rows

    def _admit(self, plan: Plan, request: Request, budget: ChunkBudget) -> None:
        self._batch.admit(plan, request)
        if request in self._batch.seats:
            self._prefill(plan, request, budget)

    def _prefill(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
        """The chunk shrinks to what there are side pages for. False if that is nothing."""
        pool, seats = self._batch.pool, self._batch.seats
        if plan.step.decode.rows and pool.is_loading:  # they would wait for the copy too
            budget.is_spent = True
            return False
        seat, start = seats[request], seats[request].scheduled_tokens
        before, after = request.uncut(start + budget.take(seat.unscheduled_tokens, start))
        wanted_end = before if before > start else after  # even if that is over the budget
        end = pool.cover(seat.lease, start, wanted_end, spare_pages=len(seats) - 1)
        end = request.uncut(end)[0]
        budget.is_spent |= end < seat.sent_tokens
        if end > start:
            plan.prefill(request, seat, end - start)
            # Shared already: a layer writes all of a step's KV before any row attends to it.
            pool.share(seat.lease, request.tokens, end)
            self._images.release_before(request, end)
        return end > start

    def _try_suspect(self, plan: Plan, in_flight: Collection[Plan]) -> bool:
        """True while a request on probation has the shards to itself."""
        batch = self._batch
        if (newest := batch.newest) is not None and newest.probation:
            seat = batch.seats[newest]
            if seat.unscheduled_tokens > 0:  # with no side page for it, the others must go on
                return self._prefill(plan, newest, self._budget(Decoding()))
            owes_tokens = newest.awaited_tokens < newest.probation and newest.unplanned_tokens
            if owes_tokens and batch.for_one_step({newest: seat}):
                if not batch.make_room(plan, {newest: seat}, 1):
                    return self._try_suspect(plan, in_flight)
                plan.decode({newest: seat}, [], Stride())
            return True
        while (first := self._admissible()) and first.probation and not batch.cut_prompts():
            if in_flight:  # a crash does not tell which of the steps in flight caused it
                return True
            self._admit(plan, first, self._budget(Decoding()))
            if first in batch.seats:
                return True
        return False

    def _suspect_image(self) -> tuple[Entry, Request] | None:
        entry = next(self._images.to_encode(), None)
        return (entry, entry.suspect) if entry and entry.suspect else None
