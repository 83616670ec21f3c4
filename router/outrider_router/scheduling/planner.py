"""What goes into the next step."""

from outrider_router.scheduling.batch import Batch, Seats
from outrider_router.scheduling.batch_limits import BatchLimits
from outrider_router.scheduling.images import Entry, ImageCache
from outrider_router.scheduling.pacing import ChunkBudget, Decoding, Pacer, Stride
from outrider_router.scheduling.plan import Plan
from outrider_router.scheduling.request import Request


class Planner:
    """Rows decode first. Prompts and images share the time that is left."""

    def __init__(self, batch: Batch, images: ImageCache, pacer: Pacer, limits: BatchLimits) -> None:
        self._batch = batch
        self._images = images
        self._pacer = pacer
        self._limits = limits
        self.images_go_first = False

    def fill(self, plan: Plan) -> None:
        batch, decoders = self._batch, self._batch.decoders()
        seats = batch.for_one_step(decoders)
        stride = self._stride(seats)
        seats = batch.make_room(plan, seats, stride.most_tokens)
        decoding, groups = batch.describe(seats)
        if seats:
            plan.decode(seats, groups, stride)
        if plan.takes_prompts:
            # A pipeline's other rows wait behind this step too.
            budget = self.budget(decoding if seats else Decoding(min(len(decoders), 1)))
            turns = (self._add_prompts, self._add_images)
            for add in reversed(turns) if self.images_go_first else turns:
                if not budget.is_spent:
                    add(plan, budget)

    def take_turns(self, plan: Plan) -> None:
        """After each step: images and prompts go first in turn, so neither holds the other up."""
        self.images_go_first = not (self.images_go_first and plan.encodes_for)

    def _stride(self, seats: Seats) -> Stride:
        """More than one token only while no prompt could be worked on."""
        batch, first = self._batch, self._batch.line.first
        has_prompts = (first is not None and self._has_room_for(first)) or batch.cut_prompts()
        if not seats or has_prompts or any(self._images.to_encode()):
            return Stride()
        decoding, _ = batch.describe(seats)
        if not self._pacer.has_choice(decoding):
            return Stride()
        longest = max([seat.scheduled_tokens for seat in seats.values()])
        room = min(
            batch.traits.max_row_tokens - longest,
            min([seat.most_tokens - seat.scheduled_tokens for seat in seats.values()]),
            batch.pool.growth // len(seats) * batch.pool.page_tokens,  # none is preempted
        )
        return self._pacer.stride(seats, decoding, room)

    def budget(self, decoding: Decoding) -> ChunkBudget:
        return self._pacer.budget(self._limits.prefill_tokens, decoding)

    def _add_images(self, plan: Plan, budget: ChunkBudget) -> None:
        for entry in self._images.in_turn():
            if budget.is_spent:
                break
            self.encode(plan, entry, next(iter(entry.holders)), budget)

    def encode(self, plan: Plan, entry: Entry, request: Request, budget: ChunkBudget) -> None:
        work = budget.take_encoding(entry.work_left or 0)
        plan.encode(entry.name, work, request)
        self._images.note_encoded(entry, work)

    def _add_prompts(self, plan: Plan, budget: ChunkBudget) -> None:
        """Admission stops at a prompt that is cut short, so there is at most one to go on with."""
        for request in self._batch.cut_prompts():
            self.prefill(plan, request, budget)
        while not budget.is_spent and (first := self.admissible()) and not first.must_run_alone:
            self.admit(plan, first, budget)

    def admissible(self) -> Request | None:
        self._batch.line.let_in()
        first = self._batch.line.first
        # With steps in flight, its row would come without its latest tokens.
        return first if first and self._has_room_for(first) and not first.steps_in_flight else None

    def _has_room_for(self, request: Request) -> bool:
        return self._batch.may_fit(request) and len(self._batch.seats) < self._limits.rows

    def admit(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
        if is_seated := self._batch.admit(plan, request):
            self.prefill(plan, request, budget)
        return is_seated

    def prefill(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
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
