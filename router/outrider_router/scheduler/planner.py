"""What goes into the next step."""

from outrider_router.scheduler.batch_limits import BatchLimits
from outrider_router.scheduler.encoder_cache import EncoderCache, EncoderCacheEntry
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.overtaking import overtakers
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import RunningBatch, RunningRequests
from outrider_router.scheduler.step_budget import ChunkBudget, DecodeLoad, DecodeSteps, StepBudget


class Planner:
    """Rows decode first. Prompts and images share the time that is left."""

    def __init__(
        self,
        batch: RunningBatch,
        images: EncoderCache,
        step_budget: StepBudget,
        limits: BatchLimits,
    ) -> None:
        self._batch = batch
        self._images = images
        self._step_budget = step_budget
        self._limits = limits
        self._oldest_goes_first = False  # of the prompts that are cut short
        self._group_rows: int | None = None  # the most that a group decodes, if not all rows can
        self.images_go_first = False

    def fill(self, plan: SchedulerOutput) -> None:
        batch = self._batch
        if (
            batch.queue.has_wide_groups
            and (first := batch.request_queue.first)
            and self._is_due(first)
        ):
            batch.make_way(first, self._limits.rows)
        decoders = batch.decoders()
        running = self._to_decode(decoders)
        decode_steps = self._decode_steps(running)
        running = batch.make_room(plan, running, decode_steps.most_tokens)
        decoding, groups = batch.describe(running)
        if running:
            plan.decode(running, groups, decode_steps)
        if plan.takes_prompts:
            # A pipeline's other rows wait behind this step too.
            budget = self.budget(decoding if running else DecodeLoad(min(len(decoders), 1)))
            turns = (self._add_prompts, self._add_images)
            for add in reversed(turns) if self.images_go_first else turns:
                if not budget.is_spent:
                    add(plan, budget)
            if batch.traits.stage_count == 1:
                plan.is_long = budget.is_long(has_siblings=batch.queue.has_wide_groups)

    def take_turns(self, plan: SchedulerOutput) -> None:
        """After each step: images and prompts go first in turn, so neither holds the other up."""
        self.images_go_first = not (self.images_go_first and plan.encodes_for)

    def _to_decode(self, decoders: RunningRequests) -> RunningRequests:
        """All that can, unless the choices of some requests would make the step too long."""
        batch, self._group_rows = self._batch, None
        if batch.queue.has_wide_groups:
            decoding, _ = batch.describe(decoders)
            rows = self._step_budget.most_rows(
                decoding, is_one_request=batch.queue.group_count == 1
            )
            if rows is not None:
                running, self._group_rows = batch.in_turns(decoders, rows)
                return running
        return batch.for_one_step(decoders)

    def _decode_steps(self, running: RunningRequests) -> DecodeSteps:
        """More than one token only while no prompt could be worked on."""
        batch, first = self._batch, self._batch.request_queue.first
        has_prompts = (first is not None and self._has_room_for(first)) or batch.cut_prompts()
        if not running or has_prompts or any(self._images.to_encode()):
            return DecodeSteps()
        decoding, _ = batch.describe(running)
        if not self._step_budget.has_choice(decoding):
            return DecodeSteps()
        longest = max([state.scheduled_tokens for state in running.values()])
        room = min(
            batch.traits.max_row_tokens - longest,
            min([state.most_tokens - state.scheduled_tokens for state in running.values()]),
            batch.pool.appendable_pages
            // len(running)
            * batch.pool.page_tokens,  # none is preempted
        )
        return self._step_budget.decode_steps(running, decoding, room)

    def budget(self, decoding: DecodeLoad) -> ChunkBudget:
        return self._step_budget.budget(self._limits.prefill_tokens, decoding)

    def _add_images(self, plan: SchedulerOutput, budget: ChunkBudget) -> None:
        for entry in self._images.in_turn():
            if budget.is_spent:
                break
            self.encode(plan, entry, next(iter(entry.holders)), budget)

    def encode(
        self, plan: SchedulerOutput, entry: EncoderCacheEntry, request: Request, budget: ChunkBudget
    ) -> None:
        work = budget.take_encoding(entry.work_left or 0)
        plan.encode(entry.name, work, request)
        self._images.note_encoded(entry, work)

    def _add_prompts(self, plan: SchedulerOutput, budget: ChunkBudget) -> None:
        """Admission in turn stops at a prompt that is cut short."""
        if cut := self._batch.cut_prompts():
            self._go_on_with(plan, cut, budget)
        while not budget.is_spent and (first := self.admissible()) and not first.must_run_alone:
            self.admit(plan, first, budget)

    def _go_on_with(self, plan: SchedulerOutput, cut: list[Request], budget: ChunkBudget) -> None:
        """Much shorter prompts go first. If they get more than the oldest, it is next."""
        batch, oldest = self._batch, self._batch.running[cut[0]]
        start = oldest.scheduled_tokens
        if not self._oldest_goes_first:
            cut = sorted(cut, key=lambda request: batch.running[request].unscheduled_tokens)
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
            self._go_on_with(plan, batch.cut_prompts(), self.budget(DecodeLoad()))

    def admissible(self) -> Request | None:
        self._batch.request_queue.let_in()
        first = self._batch.request_queue.first
        # With steps in flight, its row would come without its latest tokens.
        return first if first and self._has_room_for(first) and not first.steps_in_flight else None

    def _has_room_for(self, request: Request) -> bool:
        has_row = len(self._batch.running) < self._limits.rows
        return has_row and self._batch.may_fit(request) and self._is_due(request)

    def _is_due(self, request: Request) -> bool:
        """Not if its group has as many running as steps have time for."""
        most = self._group_rows
        return most is None or self._batch.queue.running_beside(request) < most

    def admit(self, plan: SchedulerOutput, request: Request, budget: ChunkBudget) -> bool:
        if is_seated := self._batch.admit(plan, request):
            self.prefill(plan, request, budget)
        return is_seated

    def prefill(
        self,
        plan: SchedulerOutput,
        request: Request,
        budget: ChunkBudget,
        *,
        is_overtaken: bool = False,
    ) -> bool:
        """The chunk shrinks to what there are side pages for. False if that is nothing."""
        pool, running = self._batch.pool, self._batch.running
        if plan.step.decode.rows and pool.is_loading:  # they would wait for the copy too
            budget.is_spent = True
            return False
        state, start = running[request], running[request].scheduled_tokens
        count = budget.take(
            state.unscheduled_tokens,
            start,
            is_scored=state.scoring is not None,
            gives_way=is_overtaken or self._batch.queue.has_siblings(request),
        )
        before, after = request.uncut(start + count)
        wanted_end = before if before > start else after  # even if that is over the budget
        end = pool.extend(state.allocation, start, wanted_end, spare_pages=len(running) - 1)
        end = request.uncut(end)[0]
        budget.is_spent |= end < state.sent_tokens
        if end > start:
            plan.prefill(request, state, end - start)
            # Shared already: a layer writes all of a step's KV before any row attends to it.
            self._batch.share(request, end)
            self._images.release_before(request, end)
        return end > start
