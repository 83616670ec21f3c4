"""The running requests, with their rows and KV pages: admission and preemption."""

from itertools import islice

from outrider_router.kv_cache.allocation import EncoderKey, PageAllocation
from outrider_router.kv_cache.checkpoints import longest_hit, plan_checkpoints
from outrider_router.kv_cache.eviction import Retention
from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.kv_cache.score_cache import Scoring
from outrider_router.kv_cache.shared_prefixes import SharedPrefixFinder, SharedPrefixGroup
from outrider_router.scheduler.batch_limits import BatchLimits, ShardTraits
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.encoder_cache import EncoderCache
from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.lora_slots import AdapterSlots
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import EncoderPrompt, Request, RunningRequest
from outrider_router.scheduler.request_queue import RequestQueue
from outrider_router.scheduler.step_budget import DecodeLoad

RunningRequests = dict[Request, RunningRequest]

_MAX_ROWS_FREED = 16  # in one step, for requests that wait
_LOOKAHEAD = 32  # waiting requests that a chunk is compared with


class RunningBatch:
    """Admits requests from its `request_queue`, and preempts them to there when pages run out."""

    def __init__(self, kv_cache: KVCacheManager, traits: ShardTraits) -> None:
        self.kv_cache = kv_cache
        self.traits = traits
        self.running: RunningRequests = {}  # in order of admission
        self.preemptions = 0
        self.limits = BatchLimits(traits.max_rows, traits.max_prefill_tokens)
        self.encoder_cache = EncoderCache(traits.image_cache_tokens)
        self._slots = AdapterSlots(traits.adapter_slots)
        self.fair_queue = FairQueue()
        self.request_queue = RequestQueue(
            self.fair_queue, self.encoder_cache, self._slots, self.cached_tokens
        )
        self._find_groups = SharedPrefixFinder(kv_cache.page_tokens)
        self._free_rows = list(reversed(range(traits.max_rows)))
        self._released_rows: list[int] = []  # that the shards have not been told of
        # The request that last failed to fit. It is tried again once `free_events` rises.
        self._blocked: tuple[Request, KVCacheManager, int] | None = None
        self._deferred: set[Request] = set()  # to the next step, for a checkpoint of this one
        self._has_resized = False  # since the last step
        # On a hybrid: those that were given a page for decoding, and may not have reached it.
        self._entering: RunningRequests = {}

    @property
    def newest(self) -> Request | None:
        return next(reversed(self.running), None)

    def cached_tokens(self, request: Request) -> int:
        scope, _ = request.cache_scope_and_limit(self.traits.rope_switch)
        if request.needs_prompt_logprobs:
            return self.kv_cache.scored_tokens(request.tokens, scope, request.sampling.top_logprobs)
        return self.kv_cache.cached_tokens(request.tokens, scope, request.media_ends)

    def tokens_to_encode(self, request: Request) -> int:
        """Those of an encoder-decoder's input, unless its cross-attention pages are there."""
        cross, key = self.kv_cache.cross, self._encoder_key(request)
        return key.token_count if cross and key and key not in cross else 0

    def partial_prefills(self) -> list[Request]:
        return [
            r for r, state in self.running.items() if state.scheduled_tokens < state.sent_tokens
        ]

    def decoders(self) -> RunningRequests:
        return {
            request: state
            for request, state in self.running.items()
            if state.scheduled_tokens >= state.sent_tokens and request.remaining_tokens > 0
        }

    def microbatch(self, decoders: RunningRequests) -> RunningRequests:
        """In a pipeline a row waits for its last token. Each stage then gets a share of them."""
        if self.traits.stage_count == 1:
            return decoders
        ready = [(r, state) for r, state in decoders.items() if not r.steps_in_flight]
        return dict(ready[: -(-len(decoders) // self.traits.stage_count)])

    def fair_share(self, decoders: RunningRequests, rows: int) -> tuple[RunningRequests, int]:
        """As `microbatch`, with time for only so many `rows`; and the most that a group gets."""
        is_pipeline = self.traits.stage_count > 1
        ready = (r for r in decoders if not (is_pipeline and r.steps_in_flight))
        chosen, share = self.fair_queue.split_step(ready, rows)
        return {request: decoders[request] for request in chosen}, share

    def decode_load(self, running: RunningRequests) -> tuple[DecodeLoad, list[SharedPrefixGroup]]:
        groups = self._find_groups([state.allocation for state in running.values()])
        keys = sum([state.scheduled_tokens for state in running.values()])
        shared = sum(len(rows) * pages for rows, pages in groups) * self.kv_cache.page_tokens
        if (cross := self.kv_cache.cross) and running:
            keys += cross.attended_tokens * len(running) // len(self.running)
        return DecodeLoad(len(running), keys - shared, shared), groups

    def rebalance(self) -> bool:
        """Before a step takes pages: divide the memory anew among the cache groups, if needed."""
        kv_cache, running = self.kv_cache, self.running.values()
        if kv_cache.balancer and kv_cache.rebalance([state.allocation for state in running]):
            self._blocked, self._has_resized = None, True
            return True
        return False

    def add_resizes(self, output: SchedulerOutput) -> None:
        """After a step is built: tell the shards of the pages that have moved since the last."""
        if self._has_resized and (balancer := self.kv_cache.balancer):
            self._has_resized = False
            output.step.resizes.extend(balancer.take_resizes())
            for state in self.running.values() if output.step.resizes else ():
                output.add_pages(state)

    def may_fit(self, request: Request) -> bool:
        is_blocked = (request, self.kv_cache, self.kv_cache.free_events) == self._blocked
        return not is_blocked and request not in self._deferred

    def begin_step(self) -> None:
        if self._entering:
            self._note_entered_pages()
        self.kv_cache.begin_step()
        self._deferred.clear()
        self.rebalance()

    def admit(self, output: SchedulerOutput, request: Request) -> bool:
        """Give a waiting request a row. False if it lacks pages, or awaits an image or a state."""
        scope, max_tokens = request.cache_scope_and_limit(self.traits.rope_switch)
        top_count = request.sampling.top_logprobs if request.needs_prompt_logprobs else None
        if self.kv_cache.awaits_checkpoint(request.tokens, scope):
            self._deferred.add(request)
            return False
        allocation = self.kv_cache.allocate(
            request.tokens,
            spare_pages=len(self.running),  # or the next row to grow would preempt the newcomer
            scope=scope,
            top_count=top_count,
            may_start_at=lambda position: request.chunk_boundaries(position)[0] == position,
            ends=request.media_ends,
            checkpoints=self._checkpoints(request),
            encoder_key=self._encoder_key(request),
        )
        if allocation is None:
            self._blocked = (request, self.kv_cache, self.kv_cache.free_events)
        elif not self.request_queue.pop_to_run(request, allocation.cached_tokens):
            self.kv_cache.free(allocation, request.tokens, 0)
        else:
            row, cached_tokens = self._free_rows.pop(), allocation.cached_tokens
            state = RunningRequest(row, allocation, len(request.tokens), cached_tokens, max_tokens)
            if top_count is not None:
                scores = self.kv_cache.full.scores
                state.scoring = Scoring(scores, allocation.pages, cached_tokens, top_count)
            self.running[request] = state
            self._slots.take(request)
            self.fair_queue.note_started(request)
            request.admissions += 1
            if encoder_input := request.encoder_input:
                cached_tokens += self._encode(output, encoder_input, allocation)
            if request.admissions == 1:
                request.tokens = request.tokens[:]  # its forks share the array
                request.sink.put(EngineCoreOutput(cached_tokens=cached_tokens))
            output.add_row(request, state, self.encoder_cache.names(request))
        return request in self.running

    def preempt_for(self, first: Request, max_rows: int) -> None:
        """Preempt from groups over their fair share, for the row or pages that `first` lacks."""
        fair_queue, kv_cache = self.fair_queue, self.kv_cache
        wanted_rows = min(max(fair_queue.idle_groups, 1), _MAX_ROWS_FREED)
        while len(self.running) + wanted_rows > max_rows and (victim := fair_queue.victim(first)):
            self.preempt(victim)
        if not (self._blocked and self._blocked[0] is first and fair_queue.victim(first)):
            return
        pages = -(-(len(first.tokens) - self.cached_tokens(first)) // kv_cache.page_tokens)
        # It did not fit, perhaps in another cache group, so one goes whatever the count says.
        is_stuck = bool(kv_cache.bounded_pools) or not self.may_fit(first)
        self._blocked = None
        while is_stuck or kv_cache.available_pages < pages + len(self.running):
            if (victim := fair_queue.victim(first, by_tokens=True)) is None:
                return
            self.preempt(victim)
            is_stuck = False

    def preempt(self, request: Request) -> None:
        self.preemptions += 1
        self._requeue(request)

    def plan_for_waiting(self, request: Request) -> None:
        """Before a chunk: its state is to be saved wherever a waiting prompt diverges from it."""
        if not self.kv_cache.states:
            return
        state, page_tokens = self.running[request], self.kv_cache.page_tokens
        plan, first_page = state.allocation.checkpoints, state.scheduled_tokens // page_tokens
        for other in islice(self.fair_queue.heads(), _LOOKAHEAD):
            if (other.cache_scope, other.adapter) == (request.cache_scope, request.adapter):
                position = longest_hit(request.tokens, other.tokens, first_page, page_tokens)
                position -= other.needs_prompt_logprobs  # its last cached page is recomputed
                if position > first_page and plan.get(position) != Retention.LATEST:
                    plan[position] = Retention.SHARED

    def cache_prefill(self, request: Request, end: int) -> None:
        """The step being scheduled computes its prompt up to `end`."""
        state = self.running[request]
        self.kv_cache.cache(allocation := state.allocation, request.tokens, end)
        if state.scoring:
            pages = min(end // self.kv_cache.page_tokens, allocation.shared_pages)
            state.scoring.share(allocation.pages, pages)
            if not state.unscheduled_tokens:
                state.scoring = None

    def allocate_slots(
        self, output: SchedulerOutput, running: RunningRequests, tokens: int
    ) -> RunningRequests:
        """Allocate KV slots for their next tokens. Returns those not preempted in doing so."""
        running_count, page_tokens = len(self.running), self.kv_cache.page_tokens
        grown = []
        for request, state in running.items():
            is_full = state.scheduled_tokens + tokens > len(state.allocation.pages) * page_tokens
            if state.scheduled_tokens >= state.max_tokens and request in self.running:
                self._requeue(request)
            elif is_full and request in self.running:
                self._grow(request, state.scheduled_tokens + tokens)
                grown.append(request)
        for request in grown:
            if request in self.running:  # a later one may have preempted it
                output.add_pages(running[request])
        if len(self.running) == running_count:
            return running
        return {request: state for request, state in running.items() if request in self.running}

    def finish(self, request: Request) -> None:
        if request in self.running:
            self._remove(request)
        elif not request.finished:
            self.request_queue.remove(request)
        request.finished = True

    def take_released_rows(self) -> list[int]:
        rows, self._released_rows = self._released_rows, []
        return rows

    def clear(self) -> None:
        """The shards have forgotten everything."""
        for request in reversed(list(self.running)):
            self._requeue(request)
        self.kv_cache.clear()
        self.encoder_cache.clear()
        self._released_rows.clear()
        self._blocked = None

    def _note_entered_pages(self) -> None:
        """A row leaves a state behind only once it is past it even if every draft is rejected."""
        for request, state in list(self._entering.items()):
            computed_tokens = state.scheduled_tokens - state.drafts_in_flight
            self.kv_cache.note_progress(state.allocation, computed_tokens)
            if computed_tokens > (len(state.allocation.pages) - 1) * self.kv_cache.page_tokens:
                del self._entering[request]

    def _encode(
        self, output: SchedulerOutput, encoder_input: EncoderPrompt, allocation: PageAllocation
    ) -> int:
        """Runs the encoder unless its result is cached. Returns the prompt tokens that saves."""
        assert self.kv_cache.cross
        if pages := self.kv_cache.cross.take_unwritten(allocation):
            output.step.encoder_runs.add(content=encoder_input.content, pages=pages)
        is_text = bool(encoder_input.decoder_start_ids)
        return encoder_input.token_count if is_text and not pages else 0

    def _encoder_key(self, request: Request) -> EncoderKey | None:
        return request.encoder_key(is_shared=self.kv_cache.full.prefix_caching)

    def _checkpoints(self, request: Request) -> dict[int, Retention]:
        if not self.kv_cache.bounded_pools:
            return {}
        page_tokens = self.kv_cache.page_tokens
        ends = request.media_ends if self.kv_cache.states else ()  # others have partial hits
        return plan_checkpoints(request.prompt_tokens, request.message_ends, page_tokens, ends)

    def _grow(self, request: Request, tokens: int) -> None:
        """It preempts from groups over their share, and then the newest: at worst, this one."""
        state = self.running[request]
        if self.kv_cache.states:
            self._entering[request] = state
        while tokens > len(state.allocation.pages) * self.kv_cache.page_tokens:
            if not self.kv_cache.append_page(state.allocation, len(request.tokens) - 1):
                victim = self.fair_queue.victim(by_tokens=True) or next(reversed(self.running))
                self.preempt(victim)
                if victim is request:
                    return

    def _requeue(self, request: Request) -> None:
        self._remove(request)
        self.request_queue.prepend(request)

    def _remove(self, request: Request) -> None:
        state = self.running.pop(request)
        self._entering.pop(request, None)
        self._slots.release(request)
        self.fair_queue.note_stopped(request)
        self.encoder_cache.release(request)
        # A token that is sampled has no KV until a later step; one in flight has no known id.
        computed_tokens = min(state.scheduled_tokens, len(request.tokens))
        self.kv_cache.free(state.allocation, request.tokens, computed_tokens)
        self._free_rows.append(state.row)
        self._released_rows.append(state.row)
