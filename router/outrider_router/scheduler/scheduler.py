"""Continuous batching that runs ahead: a step is planned before earlier ones have settled."""

from collections import deque
from itertools import count
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.scheduler.batch_limits import BatchLimits
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.crash_isolation import CrashIsolator
from outrider_router.scheduler.encoder_cache import EncoderCache, EncoderCacheEntry
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.planner import Planner
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import RunningBatch
from outrider_router.scheduler.step_budget import StepBudget
from outrider_router.scheduler.traits import ShardTraits


class SchedulerStats(NamedTuple):
    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0
    free_pages: int = 0
    cached_pages: int = 0  # that no request holds
    held_pages: int = 0
    host_pages: int = 0
    preemptions: int = 0  # ever


class Scheduler:
    """Send every plan to the shards and settle every one, both in the order planned."""

    def __init__(self, pool: KVCacheManager, traits: ShardTraits, epoch: int = 1) -> None:
        self.epoch = epoch
        self.stage_count = traits.stage_count
        self.in_flight: deque[SchedulerOutput] = deque()
        self.encoder_cache = EncoderCache(traits.image_cache_tokens)
        self._batch = RunningBatch(pool, self.encoder_cache, traits)
        self._step_budget = StepBudget(
            traits.costs, traits.draft_costs, may_repeat=self.stage_count == 1
        )
        self._limits = BatchLimits(traits.max_rows, traits.max_prefill_tokens)
        self._planner = Planner(self._batch, self.encoder_cache, self._step_budget, self._limits)
        self._crash_isolator = CrashIsolator(
            self._batch, self.encoder_cache, self._planner, self._limits
        )
        self._step_ids = count()

    @property
    def request_count(self) -> int:
        return len(self._batch.request_queue) + len(self._batch.running)

    @property
    def capacity_tokens(self) -> int:
        return self._batch.pool.page_count * self._batch.pool.page_tokens

    @property
    def stats(self) -> SchedulerStats:
        batch, pool = self._batch, self._batch.pool
        return SchedulerStats(
            waiting=len(batch.request_queue),
            running=len(batch.running),
            running_max_tokens=sum(request.max_total_tokens for request in batch.running),
            free_pages=len(pool.full.free_pages),
            cached_pages=pool.available_pages - len(pool.full.free_pages),
            held_pages=pool.page_count - pool.available_pages,
            host_pages=pool.host.used_pages if pool.host else 0,
            preemptions=batch.preemptions,
        )

    def cached_tokens(self, request: Request) -> int:
        return self._batch.cached_tokens(request)

    def add_request(self, request: Request) -> None:
        self._batch.request_queue.add(request)

    def finish_request(self, request: Request) -> None:
        """End a request wherever it stands. Its tokens still in flight are dropped."""
        self._batch.finish(request)

    def reject_image(
        self, entry: EncoderCacheEntry, reason: str, *, is_our_fault: bool = False
    ) -> None:
        for request, span in self.encoder_cache.abandon(entry):
            self.finish_request(request)
            error = f"image {span.image.number}: {reason}"
            request.sink.put(EngineCoreOutput(error=error, is_invalid_request=not is_our_fault))

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        pool = self._batch.pool
        pool.begin_step()
        plan = SchedulerOutput(pool.group_count, tells_tokens=self.stage_count > 1)
        plan.step.dropped_images.extend(self.encoder_cache.take_dropped())
        self._fill(plan)
        if not (plan.has_work or plan.step.dropped_images):
            return None
        self._planner.take_turns(plan)
        plan.step.epoch, plan.step.id = self.epoch, next(self._step_ids)
        plan.step.transfers.extend(pool.take_transfers())
        plan.step.released_rows.extend(self._batch.take_released_rows())
        self.in_flight.append(plan)
        return plan

    def update_from_output(self, plan: SchedulerOutput, result: pb.StepResult) -> None:
        self.in_flight.popleft().land()
        if plan.step.epoch != self.epoch:
            return
        if result.HasField("error"):
            self._start_over([plan], result.error)
            return
        if host := self._batch.pool.host:
            host.loaded_pages = result.loaded_pages
        # By the plan's requests, not by rows: a row may have a new owner by now.
        requests = [request for request, _ in plan]
        if requests and not requests[0].must_run_alone:
            self._limits.note_success()
        outputs = plan.request_outputs(result, self._step_budget.drafting)
        for request, output in zip(requests, outputs, strict=True):
            token_ids = output.token_ids
            if request.finished or not (token_ids or output.extras):
                continue
            room = request.max_total_tokens - len(request.tokens)
            if is_last := len(token_ids) >= room:
                del token_ids[room:], output.logprobs[room:]
            kept = request.sink.put(output)
            request.add_tokens(token_ids if kept is None else token_ids[:kept])
            if is_last or kept is not None:
                self.finish_request(request)

    def on_shards_lost(self, reason: str) -> None:
        """The shards are gone, and with them the steps in flight. Plan nothing until `resume`."""
        plans, self.in_flight = self.in_flight, deque()
        for plan in plans:
            plan.land()
        self._start_over([plan for plan in plans if plan.step.epoch == self.epoch], reason)

    def take_for_failover(self, *, include_isolated: bool = False) -> list[Request]:
        """After `lose`: the requests for other schedulers to `add`, in this order."""
        request_queue = self._batch.request_queue
        leaving = [
            r for r in request_queue if self._crash_isolator.let_go(r, in_any_case=include_isolated)
        ]
        for request in leaving:
            request_queue.remove(request)
        resumed = [request for request in reversed(leaving) if request.is_resumed]
        return resumed + [request for request in leaving if not request.is_resumed]

    def resume(self, pool: KVCacheManager, epoch: int) -> None:
        self._batch.pool, self.epoch = pool, max(epoch, self.epoch)
        self._crash_isolator.send_canary()

    def _fill(self, plan: SchedulerOutput) -> None:
        """The first in line may leave it with no work planned, and then the next is tried."""
        request_queue = self._batch.request_queue
        request_queue.let_in()
        while True:
            first = request_queue.first
            self._crash_isolator.fill(plan, self.in_flight)
            request_queue.let_in()
            has_moved = self._fail_outgrown() or request_queue.first is not first
            if plan.has_work or not has_moved:
                return

    def _fail_outgrown(self) -> bool:
        """Restarted shards may have found less memory than the limits were set for."""
        first, capacity = self._batch.request_queue.first, self.capacity_tokens
        if first is None or len(first.tokens) <= capacity:
            return False
        self._fail(first, f"the request has outgrown the KV cache of {capacity} tokens")
        return True

    def _start_over(self, failed: list[SchedulerOutput], reason: str) -> None:
        """The tree may name pages that were never written, and later steps built on them."""
        self._batch.clear()
        self.epoch += 1
        for request in self._crash_isolator.blame(failed):
            self._fail(request, reason)

    def _fail(self, request: Request, reason: str) -> None:
        self.finish_request(request)
        request.sink.put(EngineCoreOutput(error=reason))
