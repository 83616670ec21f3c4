"""The requests that run, with their rows and their pages."""

from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.kv_cache.score_cache import Scoring
from outrider_router.kv_cache.shared_prefixes import SharedPrefixFinder, SharedPrefixGroup
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.encoder_cache import EncoderCache
from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.lora_slots import AdapterSlots
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import Request, RunningRequest
from outrider_router.scheduler.request_queue import RequestQueue
from outrider_router.scheduler.step_budget import DecodeLoad
from outrider_router.scheduler.traits import ShardTraits

RunningRequests = dict[Request, RunningRequest]

_MOST_ROWS_FREED = 16  # in one step, for requests that wait


class RunningBatch:
    """Requests come to it from its `request_queue`, and go back there when pages run out."""

    def __init__(self, pool: KVCacheManager, images: EncoderCache, traits: ShardTraits) -> None:
        self.pool = pool
        self.traits = traits
        self.running: RunningRequests = {}  # in order of admission
        self.preemptions = 0
        self._images = images
        self._slots = AdapterSlots(traits.adapter_slots)
        self.queue = FairQueue()
        self.request_queue = RequestQueue(self.queue, images, self._slots, self.cached_tokens)
        self._find_groups = SharedPrefixFinder(pool.page_tokens)
        self._free_rows = list(reversed(range(traits.max_rows)))
        self._released_rows: list[int] = []  # that the shards have not been told of
        self._unfitting: tuple[Request, KVCacheManager, int] | None = (
            None  # until `free_events` rise
        )

    @property
    def newest(self) -> Request | None:
        return next(reversed(self.running), None)

    def cached_tokens(self, request: Request) -> int:
        scope, _ = request.terms(self.traits.rope_switch)
        if request.owes_prompt_scores:
            return self.pool.scored_tokens(request.tokens, scope, request.sampling.top_logprobs)
        return self.pool.cached_tokens(request.tokens, scope, request.image_ends)

    def cut_prompts(self) -> list[Request]:
        return [
            r for r, state in self.running.items() if state.scheduled_tokens < state.sent_tokens
        ]

    def decoders(self) -> RunningRequests:
        return {
            request: state
            for request, state in self.running.items()
            if state.scheduled_tokens >= state.sent_tokens and request.unplanned_tokens > 0
        }

    def for_one_step(self, decoders: RunningRequests) -> RunningRequests:
        """In a pipeline a row waits for its last token. Each stage then gets a share of them."""
        if self.traits.stage_count == 1:
            return decoders
        settled = [(r, state) for r, state in decoders.items() if not r.steps_in_flight]
        return dict(settled[: -(-len(decoders) // self.traits.stage_count)])

    def in_turns(self, decoders: RunningRequests, rows: int) -> tuple[RunningRequests, int]:
        """As `for_one_step`, with time for only so many `rows`; and the most that a group gets."""
        is_pipeline = self.traits.stage_count > 1
        ready = (r for r in decoders if not (is_pipeline and r.steps_in_flight))
        chosen, share = self.queue.share_step(ready, rows)
        return {request: decoders[request] for request in chosen}, share

    def describe(self, running: RunningRequests) -> tuple[DecodeLoad, list[SharedPrefixGroup]]:
        groups = self._find_groups([state.allocation for state in running.values()])
        keys = sum([state.scheduled_tokens for state in running.values()])
        shared = sum(len(places) * pages for places, pages in groups) * self.pool.page_tokens
        return DecodeLoad(len(running), keys - shared, shared), groups

    def may_fit(self, request: Request) -> bool:
        return (request, self.pool, self.pool.free_events) != self._unfitting

    def admit(self, plan: SchedulerOutput, request: Request) -> bool:
        """For one in line. False if it lacks pages, or goes aside for an image."""
        scope, most_tokens = request.terms(self.traits.rope_switch)
        top_count = request.sampling.top_logprobs if request.owes_prompt_scores else None
        allocation = self.pool.allocate(
            request.tokens,
            spare_pages=len(self.running),  # or the next row to grow would preempt the newcomer
            scope=scope,
            top_count=top_count,
            may_start_at=lambda position: request.uncut(position)[0] == position,
            ends=request.image_ends,
        )
        if allocation is None:
            self._unfitting = (request, self.pool, self.pool.free_events)
        elif not self.request_queue.leave_to_run(request, allocation.cached_tokens):
            self.pool.free(allocation, request.tokens, 0)
        else:
            row, sent_tokens = self._free_rows.pop(), len(request.tokens)
            state = RunningRequest(
                row, allocation, sent_tokens, allocation.cached_tokens, most_tokens
            )
            if top_count is not None:
                state.scoring = Scoring(
                    self.pool.full.scores, allocation.pages, allocation.cached_tokens, top_count
                )
            self.running[request] = state
            self._slots.take(request)
            self.queue.note_started(request)
            request.admissions += 1
            if request.admissions == 1:
                request.tokens = request.tokens[:]  # its twins have had the same array
                request.sink.put(EngineCoreOutput(cached_tokens=allocation.cached_tokens))
            plan.add_row(request, state, self._images.names(request))
        return request in self.running

    def make_way(self, first: Request, max_rows: int) -> None:
        """Before a step is filled: groups over their share give up what the `first` lacks."""
        queue, pool = self.queue, self.pool
        wanted_rows = min(max(queue.idle_groups, 1), _MOST_ROWS_FREED)
        while len(self.running) + wanted_rows > max_rows and (victim := queue.victim(first)):
            self.preempt(victim)
        if not (self._unfitting and self._unfitting[0] is first and queue.victim(first)):
            return
        pages = -(-(len(first.tokens) - self.cached_tokens(first)) // pool.page_tokens)
        is_stuck = bool(pool.pools) or not self.may_fit(first)  # whatever the count says
        self._unfitting = None
        while is_stuck or pool.available_pages < pages + len(self.running):
            if (victim := queue.victim(first, by_tokens=True)) is None:
                return
            self.preempt(victim)
            is_stuck = False

    def preempt(self, request: Request) -> None:
        self.preemptions += 1
        self._requeue(request)

    def share(self, request: Request, end: int) -> None:
        """The step being planned computes its prompt up to `end`."""
        state = self.running[request]
        self.pool.cache(allocation := state.allocation, request.tokens, end)
        if state.scoring:
            state.scoring.share(
                allocation.pages, min(end // self.pool.page_tokens, allocation.shared_pages)
            )
            if not state.unscheduled_tokens:
                state.scoring = None

    def make_room(
        self, plan: SchedulerOutput, running: RunningRequests, tokens: int
    ) -> RunningRequests:
        """Finds slots for their next tokens, and gives those that were not preempted for that."""
        seated, page_tokens = len(self.running), self.pool.page_tokens
        grown = []
        for request, state in running.items():
            is_full = state.scheduled_tokens + tokens > len(state.allocation.pages) * page_tokens
            if state.scheduled_tokens >= state.most_tokens and request in self.running:
                self._requeue(request)
            elif is_full and request in self.running:
                self._grow(request, state.scheduled_tokens + tokens)
                grown.append(request)
        for request in grown:
            if request in self.running:  # a later one may have preempted it
                plan.add_pages(running[request])
        if len(self.running) == seated:
            return running
        return {request: state for request, state in running.items() if request in self.running}

    def finish(self, request: Request) -> None:
        if request in self.running:
            self._unseat(request)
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
        self.pool.clear()
        self._images.clear()
        self._released_rows.clear()
        self._unfitting = None

    def _grow(self, request: Request, tokens: int) -> None:
        """It preempts from groups over their share, and then the newest: at worst, this one."""
        state = self.running[request]
        while tokens > len(state.allocation.pages) * self.pool.page_tokens:
            if not self.pool.append_page(state.allocation, computed_tokens=len(request.tokens) - 1):
                victim = self.queue.victim(by_tokens=True) or next(reversed(self.running))
                self.preempt(victim)
                if victim is request:
                    return

    def _requeue(self, request: Request) -> None:
        self._unseat(request)
        self.request_queue.put_back(request)

    def _unseat(self, request: Request) -> None:
        state = self.running.pop(request)
        self._slots.give_back(request)
        self.queue.note_stopped(request)
        self._images.release(request)
        # A token that is sampled has no KV until a later step; one in flight has no known id.
        computed_tokens = min(state.scheduled_tokens, len(request.tokens))
        self.pool.free(state.allocation, request.tokens, computed_tokens)
        self._free_rows.append(state.row)
        self._released_rows.append(state.row)
