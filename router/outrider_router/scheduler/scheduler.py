"""The scheduler: continuous batching, with steps scheduled while earlier ones are in flight."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.scheduler.batch_limits import ShardTraits
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.crash_isolation import CrashIsolator
from outrider_router.scheduler.encoder_cache import EncoderCacheEntry
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import Request
from outrider_router.scheduler.running_batch import RunningBatch
from outrider_router.scheduler.step_budget import StepBudget
from outrider_router.scheduler.step_builder import StepBuilder


class SchedulerStats(NamedTuple):
    """For the metrics. Pages are those of the first cache group."""

    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0
    free_pages: int = 0
    cached_pages: int = 0  # that no request holds
    held_pages: int = 0
    host_pages: int = 0
    preemptions: int = 0  # since the start


class Scheduler:
    """Send each step from `schedule`, and give its result to `update_from_output`, in order."""

    def __init__(self, kv_cache: KVCacheManager, traits: ShardTraits, epoch: int = 1) -> None:
        self.epoch = epoch
        self.stage_count = traits.stage_count
        self.in_flight: deque[SchedulerOutput] = deque()
        self._batch = RunningBatch(kv_cache, traits)
        self.encoder_cache = self._batch.encoder_cache
        self._step_budget = StepBudget(traits)
        self._builder = StepBuilder(self._batch, self._step_budget)
        self._crash_isolator = CrashIsolator(self._batch, self._builder)
        self._step_ids = count()

    @property
    def request_count(self) -> int:
        return len(self._batch.request_queue) + len(self._batch.running)

    @property
    def capacity_tokens(self) -> int:
        return self._batch.kv_cache.page_count * self._batch.kv_cache.page_tokens

    @property
    def stats(self) -> SchedulerStats:
        batch, kv_cache = self._batch, self._batch.kv_cache
        free_pages, cached_pages, held_pages = kv_cache.usage
        return SchedulerStats(
            waiting=len(batch.request_queue),
            running=len(batch.running),
            running_max_tokens=sum(request.max_total_tokens for request in batch.running),
            free_pages=free_pages,
            cached_pages=cached_pages,
            held_pages=held_pages,
            host_pages=kv_cache.host.used_pages if kv_cache.host else 0,
            preemptions=batch.preemptions,
        )

    def cached_tokens(self, request: Request) -> int:
        return self._batch.cached_tokens(request)

    def tokens_to_encode(self, request: Request) -> int:
        return self._batch.tokens_to_encode(request)

    def add_request(self, request: Request) -> None:
        self._crash_isolator.watch(request)  # it may come from a replica that has crashed
        self._batch.request_queue.add(request)

    def finish_request(self, request: Request) -> None:
        """End a request wherever it stands. Its tokens still in flight are dropped."""
        self._batch.finish(request)

    def reject_media(
        self, entry: EncoderCacheEntry, reason: str, *, is_our_fault: bool = False
    ) -> None:
        """Fail the requests that wait for this item."""
        for request, span in self.encoder_cache.abandon(entry):
            self.finish_request(request)
            error = f"{span.item.label}: {reason}"
            request.sink.put(EngineCoreOutput(error=error, is_invalid_request=not is_our_fault))

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        kv_cache = self._batch.kv_cache
        self._batch.begin_step()
        output = SchedulerOutput(kv_cache.group_count, sends_last_tokens=self.stage_count > 1)
        output.step.dropped_media.extend(self.encoder_cache.take_dropped())
        self._build(output)
        # With nothing else to run, no later step would make room for a request that did not fit.
        while not output.has_work and kv_cache.has_refused and self._batch.rebalance():
            self._build(output)
        if not (output.has_work or output.step.dropped_media):
            return None
        self._builder.alternate_order(output)
        output.step.epoch, output.step.id = self.epoch, next(self._step_ids)
        self._batch.add_resizes(output)
        output.step.transfers.extend(kv_cache.take_transfers())
        output.step.released_rows.extend(self._batch.take_released_rows())
        self.in_flight.append(output)
        return output

    def update_from_output(self, output: SchedulerOutput, result: pb.StepResult) -> None:
        """Give each request its tokens from the oldest step in flight, or handle its failure."""
        self.in_flight.popleft().mark_done()
        if output.step.epoch != self.epoch:
            return
        if result.HasField("error"):
            self._reset([output], result.error)
            return
        if host := self._batch.kv_cache.host:
            host.loaded_pages = result.loaded_pages
        # By the step's requests, not by rows: a row may have a new owner by now.
        requests = [request for request, _ in output]
        if requests and not requests[0].must_run_alone:
            self._batch.limits.note_success()
        request_outputs = output.request_outputs(result, self._step_budget.drafting)
        for request, request_output in zip(requests, request_outputs, strict=True):
            token_ids = request_output.token_ids
            if request.finished or not (token_ids or request_output.extras):
                continue
            room = request.max_total_tokens - len(request.tokens)
            if is_last := len(token_ids) >= room:
                del token_ids[room:], request_output.logprobs[room:]
            kept = request.sink.put(request_output)
            request.add_tokens(token_ids if kept is None else token_ids[:kept])
            if is_last or kept is not None:
                self.finish_request(request)

    def on_shards_lost(self, reason: str) -> None:
        """The shards are gone, with the steps in flight. Do not schedule until `resume`."""
        lost, self.in_flight = self.in_flight, deque()
        for output in lost:
            output.mark_done()
        self._reset([output for output in lost if output.step.epoch == self.epoch], reason)

    def take_for_failover(self, *, include_isolated: bool = False) -> list[Request]:
        """After `on_shards_lost`: the requests for other replicas to add, in this order."""
        request_queue = self._batch.request_queue
        leaving = [
            r for r in request_queue if self._crash_isolator.release(r, force=include_isolated)
        ]
        for request in leaving:
            request_queue.remove(request)
        resumed = [request for request in reversed(leaving) if request.is_resumed]
        return resumed + [request for request in leaving if not request.is_resumed]

    def resume(self, kv_cache: KVCacheManager, epoch: int) -> None:
        """The shards are back, with an empty KV cache."""
        self._batch.kv_cache, self.epoch = kv_cache, max(epoch, self.epoch)
        self._crash_isolator.send_probe()

    def set_draft_costs(self, measured: Sequence[pb.DraftCost]) -> None:
        """Before `resume`: restarted shards may offer other drafts, or none."""
        self._step_budget.set_draft_costs(measured)

    def _build(self, output: SchedulerOutput) -> None:
        """If the head of the queue leaves it without being scheduled, the next is tried."""
        request_queue = self._batch.request_queue
        request_queue.promote_ready()
        while True:
            first = request_queue.first
            if self._crash_isolator.isolated:
                self._crash_isolator.build(output, self.in_flight)
            else:
                self._builder.build(output)
            request_queue.promote_ready()
            has_moved = self._fail_outgrown() or request_queue.first is not first
            if output.has_work or not has_moved:
                return

    def _fail_outgrown(self) -> bool:
        """Restarted shards may have found less memory than the limits were set for."""
        first, capacity = self._batch.request_queue.first, self.capacity_tokens
        if first is None or len(first.tokens) <= capacity:
            return False
        self._fail(first, f"the request has outgrown the KV cache of {capacity} tokens")
        return True

    def _reset(self, failed: list[SchedulerOutput], reason: str) -> None:
        """Drop all state: the prefix cache may name pages that the failed steps never wrote."""
        self._batch.clear()
        self.epoch += 1
        for request in self._crash_isolator.record_failure(failed):
            self._fail(request, reason)

    def _fail(self, request: Request, reason: str) -> None:
        self.finish_request(request)
        request.sink.put(EngineCoreOutput(error=reason))
