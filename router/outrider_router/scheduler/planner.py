"""What goes into the next step."""

from outrider_router.scheduler.batch_limits import BatchLimits
from outrider_router.scheduler.encoder_cache import Entry, ImageCache
from outrider_router.scheduler.output import Plan
from outrider_router.scheduler.overtaking import overtakers
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import Batch, Seats
from outrider_router.scheduler.step_budget import ChunkBudget, Decoding, Pacer, Stride


class Planner:
    """Rows decode first. Prompts and images share the time that is left."""

    def __init__(self, batch: Batch, images: ImageCache, pacer: Pacer, limits: BatchLimits) -> None:
        self._batch = batch
        self._images = images
        self._pacer = pacer
        self._limits = limits
        self._oldest_goes_first = False  # of the prompts that are cut short
        self._group_rows: int | None = None  # the most that a group decodes, if not all rows can
        self.images_go_first = False

    def fill(self, plan: Plan) -> None:
        batch = self._batch
        if batch.queue.has_wide_groups and (first := batch.line.first) and self._is_due(first):
            batch.make_way(first, self._limits.rows)
        decoders = batch.decoders()
        seats = self._to_decode(decoders)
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
            if batch.traits.stage_count == 1:
                plan.is_long = budget.is_long(has_siblings=batch.queue.has_wide_groups)

    def take_turns(self, plan: Plan) -> None:
        """After each step: images and prompts go first in turn, so neither holds the other up."""
        self.images_go_first = not (self.images_go_first and plan.encodes_for)

    def _to_decode(self, decoders: Seats) -> Seats:
        """All that can, unless the choices of some requests would make the step too long."""
        batch, self._group_rows = self._batch, None
        if batch.queue.has_wide_groups:
            decoding, _ = batch.describe(decoders)
            rows = self._pacer.most_rows(decoding, is_one_request=batch.queue.group_count == 1)
            if rows is not None:
                seats, self._group_rows = batch.in_turns(decoders, rows)
                return seats
        return batch.for_one_step(decoders)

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
        """Admission in turn stops at a prompt that is cut short."""
        if cut := self._batch.cut_prompts():
            self._go_on_with(plan, cut, budget)
        while not budget.is_spent and (first := self.admissible()) and not first.must_run_alone:
            self.admit(plan, first, budget)

    def _go_on_with(self, plan: Plan, cut: list[Request], budget: ChunkBudget) -> None:
        """Much shorter prompts go first. If they get more than the oldest, it is next."""
        batch, oldest = self._batch, self._batch.seats[cut[0]]
        start = oldest.scheduled_tokens
        if not self._oldest_goes_first:
            cut = sorted(cut, key=lambda request: batch.seats[request].unscheduled_tokens)
            while not budget.is_spent:
                short = next(filter(self._has_room_for, overtakers(batch, cut)), None)
                if not (short and self.admit(plan, short, budget)):
                    break
        for request in cut:
            if not budget.is_spent:
                self.prefill(plan, request, budget, is_overtaken=bool(plan.step.new_rows))
        own_tokens = oldest.scheduled_tokens - start
        is_behind = 2 * own_tokens < sum(plan.step.prefill.token_counts)
        self._oldest_goes_first = is_behind and oldest.unscheduled_tokens > 0
        if len(cut) > 1 and not plan.has_work:  # each waits for side pages that another holds
            batch.preempt(batch.cut_prompts()[-1])
            self._go_on_with(plan, batch.cut_prompts(), self.budget(Decoding()))

    def admissible(self) -> Request | None:
        self._batch.line.let_in()
        first = self._batch.line.first
        # With steps in flight, its row would come without its latest tokens.
        return first if first and self._has_room_for(first) and not first.steps_in_flight else None

    def _has_room_for(self, request: Request) -> bool:
        has_row = len(self._batch.seats) < self._limits.rows
        return has_row and self._batch.may_fit(request) and self._is_due(request)

    def _is_due(self, request: Request) -> bool:
        """Not if its group has as many running as steps have time for."""
        most = self._group_rows
        return most is None or self._batch.queue.running_beside(request) < most

    def admit(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
        if is_seated := self._batch.admit(plan, request):
            self.prefill(plan, request, budget)
        return is_seated

    def prefill(
        self, plan: Plan, request: Request, budget: ChunkBudget, *, is_overtaken: bool = False
    ) -> bool:
        """The chunk shrinks to what there are side pages for. False if that is nothing."""
        pool, seats = self._batch.pool, self._batch.seats
        if plan.step.decode.rows and pool.is_loading:  # they would wait for the copy too
            budget.is_spent = True
            return False
        seat, start = seats[request], seats[request].scheduled_tokens
        count = budget.take(
            seat.unscheduled_tokens,
            start,
            is_scored=seat.scoring is not None,
            gives_way=is_overtaken or self._batch.queue.has_siblings(request),
        )
        before, after = request.uncut(start + count)
        wanted_end = before if before > start else after  # even if that is over the budget
        end = pool.cover(seat.lease, start, wanted_end, spare_pages=len(seats) - 1)
        end = request.uncut(end)[0]
        budget.is_spent |= end < seat.sent_tokens
        if end > start:
            plan.prefill(request, seat, end - start)
            # Shared already: a layer writes all of a step's KV before any row attends to it.
            self._batch.share(request, end)
            self._images.release_before(request, end)
        return end > start
