"""Builds a step: decodes first, then chunked prefill and image encoding within a budget."""

from collections.abc import Iterator

from outrider_router.scheduler.encoder_cache import EncoderCacheEntry
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import RunningBatch, RunningRequests
from outrider_router.scheduler.step_budget import (
    ONE_PASS,
    ChunkBudget,
    DecodeLoad,
    DecodeSteps,
    StepBudget,
)


class StepBuilder:
    """Chooses what goes into a step. Prompts and images share the time that decodes leave."""

    def __init__(self, batch: RunningBatch, step_budget: StepBudget) -> None:
        self._batch = batch
        self._encoder_cache = batch.encoder_cache
        self._step_budget = step_budget
        self._limits = batch.limits
        self._oldest_goes_first = False  # of the partial prefills
        self._group_rows: int | None = None  # the most that a group decodes, if not all rows can
        self.media_go_first = False

    def build(self, output: SchedulerOutput) -> None:
        batch, queue = self._batch, self._batch.fair_queue
        first = queue.has_multi_choice_groups and batch.request_queue.first
        if first and self._is_within_share(first):
            batch.preempt_for(first, self._limits.rows)
        decoders = batch.decoders()
        running = self._to_decode(decoders)
        decode_steps = self._decode_steps(running)
        running = batch.allocate_slots(output, running, decode_steps.max_tokens)
        decoding, groups = batch.decode_load(running)
        if running:
            output.decode(running, groups, decode_steps)
        if output.takes_prompts:
            # A pipeline's other rows wait behind this step too.
            budget = (
                self.budget(decoding, decode_steps)
                if running
                else self.budget(DecodeLoad(min(len(decoders), 1)))
            )
            turns = (self._add_prompts, self._add_media)
            for add in reversed(turns) if self.media_go_first else turns:
                if not budget.is_spent:
                    add(output, budget)
            if batch.traits.stage_count == 1:
                output.is_long = budget.is_long(has_siblings=queue.has_multi_choice_groups)

    def alternate_order(self, output: SchedulerOutput) -> None:
        """After each step: images and prompts go first in turn, so neither holds the other up."""
        self.media_go_first = not (self.media_go_first and output.encodes_for)

    def _to_decode(self, decoders: RunningRequests) -> RunningRequests:
        """All that can decode, unless the choices of some requests would make the step too long."""
        batch, self._group_rows = self._batch, None
        if batch.fair_queue.has_multi_choice_groups:
            decoding, _ = batch.decode_load(decoders)
            is_one_request = batch.fair_queue.group_count == 1
            rows = self._step_budget.max_rows(decoding, is_one_request=is_one_request)
            if rows is not None:
                running, self._group_rows = batch.fair_share(decoders, rows)
                return running
        return batch.microbatch(decoders)

    def _decode_steps(self, running: RunningRequests) -> DecodeSteps:
        """Speculative decoding, and multi-step decoding while there is nothing to prefill."""
        batch, first, step_budget = self._batch, self._batch.request_queue.first, self._step_budget
        if not running:
            return ONE_PASS
        may_admit = first is not None and self._has_room_for(first)
        if may_admit or batch.partial_prefills() or any(self._encoder_cache.to_encode()):
            if not step_budget.may_draft(len(running)):
                return ONE_PASS
            prompts = may_admit * len(batch.request_queue) + len(batch.partial_prefills())
            (decoding, _), room = batch.decode_load(running), self._room(running)
            return step_budget.beside_chunks(running, decoding, room, has_backlog=prompts > 1)
        decoding, _ = batch.decode_load(running)
        if not step_budget.has_choice(decoding):
            return ONE_PASS
        return step_budget.decode_steps(running, decoding, self._room(running))

    def _room(self, running: RunningRequests) -> int:
        """The most tokens by which one step can take each of them further."""
        batch = self._batch
        longest = max([state.scheduled_tokens for state in running.values()])
        pages = batch.kv_cache.appendable_pages // len(running)  # so that none is preempted
        return min(
            batch.traits.max_row_tokens - longest,
            min([state.max_tokens - state.scheduled_tokens for state in running.values()]),
            pages * batch.kv_cache.page_tokens,
        )

    def budget(self, decoding: DecodeLoad, steps: DecodeSteps = ONE_PASS) -> ChunkBudget:
        return self._step_budget.budget(self._limits.prefill_tokens, decoding, steps)

    def _add_media(self, output: SchedulerOutput, budget: ChunkBudget) -> None:
        for entry in self._encoder_cache.in_turn():
            if budget.is_spent:
                break
            self.encode(output, entry, next(iter(entry.users)), budget)

    def encode(
        self,
        output: SchedulerOutput,
        entry: EncoderCacheEntry,
        request: Request,
        budget: ChunkBudget,
    ) -> None:
        cost = budget.take_encoding(entry.cost_left or 0)
        output.encode(entry.name, cost, request)
        self._encoder_cache.note_encoded(entry, cost)

    def _add_prompts(self, output: SchedulerOutput, budget: ChunkBudget) -> None:
        """Continue partial prefills, then admit in order until a prompt has to be chunked."""
        if prefills := self._batch.partial_prefills():
            self._continue_prefills(output, prefills, budget)
        while not budget.is_spent and (first := self.admissible()) and not first.must_run_alone:
            self.admit(output, first, budget)

    def _continue_prefills(
        self, output: SchedulerOutput, prefills: list[Request], budget: ChunkBudget
    ) -> None:
        """Much shorter prompts go first. If they get more than the oldest, it is next."""
        batch, oldest = self._batch, self._batch.running[prefills[0]]
        start = oldest.scheduled_tokens
        if not self._oldest_goes_first:
            prefills = sorted(prefills, key=lambda r: batch.running[r].unscheduled_tokens)
            while not budget.is_spent:
                short = next(filter(self._has_room_for, _short_prompts(batch, prefills)), None)
                if not (short and self.admit(output, short, budget)):
                    break
        for request in prefills:
            if not budget.is_spent:
                self.prefill(output, request, budget, is_overtaken=bool(output.step.new_rows))
        oldest_tokens = oldest.scheduled_tokens - start
        is_behind = 2 * oldest_tokens < sum(output.step.prefill.token_counts)
        self._oldest_goes_first = is_behind and oldest.unscheduled_tokens > 0
        if len(prefills) > 1 and not output.has_work:  # each needs window pages that another has
            batch.preempt(batch.partial_prefills()[-1])
            self._continue_prefills(output, batch.partial_prefills(), self.budget(DecodeLoad()))

    def admissible(self) -> Request | None:
        """The head of the queue, if it could be admitted now."""
        self._batch.request_queue.promote_ready()
        first = self._batch.request_queue.first
        # With steps in flight, its row would come without its latest tokens.
        return first if first and self._has_room_for(first) and not first.steps_in_flight else None

    def _has_room_for(self, request: Request) -> bool:
        has_row = len(self._batch.running) < self._limits.rows
        return has_row and self._batch.may_fit(request) and self._is_within_share(request)

    def _is_within_share(self, request: Request) -> bool:
        """False if its group already runs as many choices as a step has time for."""
        most = self._group_rows
        return most is None or self._batch.fair_queue.running_beside(request) < most

    def admit(self, output: SchedulerOutput, request: Request, budget: ChunkBudget) -> bool:
        """An encoder-decoder's input is encoded whole, in the step that admits its request."""
        encoded = self._batch.tokens_to_encode(request)
        if encoded and output.step.encoder_runs and not budget.has_room_to_encode(encoded):
            budget.is_spent = True
            return False
        if is_admitted := self._batch.admit(output, request):
            self.prefill(output, request, budget)
            if encoded:
                budget.take_encoder_run(encoded)
        return is_admitted

    def prefill(
        self,
        output: SchedulerOutput,
        request: Request,
        budget: ChunkBudget,
        *,
        is_overtaken: bool = False,
    ) -> bool:
        """Schedule the next chunk, as far as every cache group has pages. False if it is empty."""
        kv_cache, running = self._batch.kv_cache, self._batch.running
        if output.step.decode.rows and kv_cache.is_loading:  # they would wait for the copy too
            budget.is_spent = True
            return False
        state, start = running[request], running[request].scheduled_tokens
        count = budget.take(
            state.unscheduled_tokens,
            start,
            is_scored=state.scoring is not None,
            gives_way=is_overtaken or self._batch.fair_queue.has_siblings(request),
        )
        before, after = request.chunk_boundaries(start + count)
        wanted_end = before if before > start else after  # even if that is over the budget
        self._batch.plan_for_waiting(request)
        end = kv_cache.extend(state.allocation, start, wanted_end, spare_pages=len(running) - 1)
        end = request.chunk_boundaries(end)[0]
        budget.is_spent |= end < state.sent_tokens
        if end > start:
            output.prefill(request, state, end - start)
            # Cached already: a layer writes all of a step's KV before any row attends to it.
            self._batch.cache_prefill(request, end)
            self._encoder_cache.release_before(request, end)
        return end > start


def _short_prompts(batch: RunningBatch, prefills: list[Request]) -> Iterator[Request]:
    """Waiting prompts with under half the tokens that each of the partial `prefills` has left.

    Prompts of like length go one after another, since sharing steps would only delay them all.
    """
    if (first := batch.request_queue.first) is None or first.must_run_alone:
        return
    priority = min(request.priority for request in (first, *prefills))
    tokens_left = min(batch.running[request].unscheduled_tokens for request in prefills)
    for request in batch.request_queue.shorter_than(tokens_left // 2):
        if request.priority <= priority and not any(_follows(batch, request, r) for r in prefills):
            yield request


def _follows(batch: RunningBatch, request: Request, ahead: Request) -> bool:
    """Whether it is another choice of that one's request, or would compute its next page too."""
    page_tokens = batch.kv_cache.page_tokens
    end = (batch.running[ahead].scheduled_tokens // page_tokens + 1) * page_tokens
    return request.group == ahead.group or request.tokens[:end] == ahead.tokens[:end]
