"""The scheduler of a pooling encoder: steps of whole sequences, batched by token count."""

import heapq
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import count

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.batch_limits import BatchLimits, ShardTraits
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.crash_isolation import EXEMPT_FAILURES, MAX_FAILED_STEPS
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import CrashRecord, Request
from outrider_router.scheduler.scheduler import Scheduler, SchedulerStats

_STEPS_PER_PRIORITY = 64  # a step of priority counts as the tokens of so many full steps


class EncoderScheduler:
    """As `Scheduler`. Each `Request` is a few sequences, which run in one step and then end.

    Client requests share the steps by weighted fair queueing: each of their parts is ranked by the
    tokens of those up to it, so one text does not wait for another client's thousands.
    """

    stage_count = 1
    capacity_tokens = 0

    def __init__(self, traits: ShardTraits, epoch: int = 1) -> None:
        self.epoch = epoch
        self.in_flight: deque[SchedulerOutput] = deque()
        self._limits = BatchLimits(traits.max_rows, traits.max_prefill_tokens)
        self._priority_tokens = _STEPS_PER_PRIORITY * traits.max_prefill_tokens
        self._waiting: set[Request] = set()  # the next two also hold some that have finished
        self._queue: list[tuple[int, int, Request]] = []  # a heap, by rank
        self._failed: deque[Request] = deque()  # they go first
        self._virtual_time = 0  # the highest rank that has been scheduled
        self._last_added: tuple[Hashable, int] = (None, 0)  # its group, and its rank
        self._serials, self._step_ids = count(), count()

    @property
    def request_count(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def stats(self) -> SchedulerStats:
        running = self._running
        return SchedulerStats(
            sum(map(_sequence_count, self._waiting)),
            sum(map(_sequence_count, running)),
            sum(len(request.tokens) for request in running),
        )

    def cached_tokens(self, request: Request) -> int:
        return 0

    def tokens_to_encode(self, request: Request) -> int:
        return 0

    def add_request(self, request: Request) -> None:
        """The parts of a client request come one after another."""
        self._waiting.add(request)
        if request.crash_record:  # from a replica that has crashed
            self._failed.append(request)
            return
        group, rank = self._last_added
        rank = max(self._virtual_time, rank if group == request.group else 0) + len(request.tokens)
        self._last_added = request.group, rank
        rank += request.priority * self._priority_tokens
        heapq.heappush(self._queue, (rank, next(self._serials), request))

    def finish_request(self, request: Request) -> None:
        request.finished = True
        self._waiting.discard(request)
        if not self._waiting:
            self._queue.clear()

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        if not (requests := self._take()):
            return None
        output = SchedulerOutput(0)
        output.step.epoch, output.step.id = self.epoch, next(self._step_ids)
        _pack(requests, output.step.sequences)
        output.encodes_for = requests
        self._waiting.difference_update(requests)
        self.in_flight.append(output)
        return output

    def update_from_output(self, output: SchedulerOutput, result: pb.StepResult) -> None:
        """Give each request its vectors from the oldest step in flight, or handle its failure."""
        if result.HasField("error") and output.step.epoch == self.epoch:
            self._reset(output.requests, result.error)
        self.in_flight.popleft()
        if output.step.epoch != self.epoch:
            return
        requests, pooled, start = output.requests, result.pooled, 0
        if not requests[0].must_run_alone:
            self._limits.note_success()
        vector_bytes = len(pooled) // sum(map(_sequence_count, requests))
        for request in requests:
            end = start + vector_bytes * _sequence_count(request)
            if not request.finished:
                request.finished = True
                extras = pb.RowExtras(pooled=pooled[start:end])
                request.sink.put(EngineCoreOutput(extras=(extras,)))
            start = end

    def on_shards_lost(self, reason: str) -> None:
        """The shards are gone, with the steps in flight. Do not schedule until `resume`."""
        self._reset(self._running, reason)
        self.in_flight.clear()

    def take_for_failover(self, *, include_isolated: bool = False) -> list[Request]:
        """After `on_shards_lost`. One that has failed twice stays, or it might crash them all."""
        leaving: list[Request] = []
        failed, self._failed = self._failed, deque()
        for request in failed:
            assert request.crash_record
            request.crash_record.is_exempt = request.crash_record.failures <= EXEMPT_FAILURES
            stays = request.must_run_alone and not include_isolated
            (self._failed if stays else leaving).append(request)
        leaving += [request for *_, request in sorted(self._queue, key=lambda entry: entry[1])]
        self._queue.clear()
        self._waiting.difference_update(leaving)
        return [request for request in leaving if not request.finished]

    def resume(self, epoch: int) -> None:
        """The shards are back."""
        self.epoch = max(epoch, self.epoch)

    @property
    def _running(self) -> list[Request]:
        current = (output for output in self.in_flight if output.step.epoch == self.epoch)
        return [request for output in current for request in output.requests]

    def _take(self) -> list[Request]:
        """A crash does not tell which step caused it, so a suspect has none beside its own."""
        if self.in_flight and self.in_flight[-1].requests[0].must_run_alone:
            return []
        taken: list[Request] = []
        room = self._limits.prefill_tokens
        while self._failed or self._queue:
            request = self._failed[0] if self._failed else self._queue[0][2]
            if not request.finished:
                if request.must_run_alone:
                    return taken if taken or self.in_flight else [self._failed.popleft()]
                if taken and len(request.tokens) > room:
                    break
                taken.append(request)
                room -= len(request.tokens)
                if not request.admissions:
                    request.sink.put(EngineCoreOutput(cached_tokens=0))
                request.admissions += 1
            if self._failed:
                self._failed.popleft()
            else:
                rank = heapq.heappop(self._queue)[0] - request.priority * self._priority_tokens
                self._virtual_time = max(self._virtual_time, 0 if request.finished else rank)
        return taken

    def _reset(self, suspects: Sequence[Request], reason: str) -> None:
        """The shards refuse the rest of a failed step's epoch, so all in flight run again."""
        again = [request for request in self._running if not request.finished]
        if len(suspects) > 1:
            tokens = sum(len(request.tokens) for request in suspects) // len(self.in_flight)
            self._limits.note_failure([pb.Step(prefill=pb.Prefill(token_counts=[tokens]))])
        self.epoch += 1
        for request in reversed(again):
            record = request.crash_record = request.crash_record or CrashRecord(is_exempt=True)
            if request in suspects:
                record.failures, record.is_exempt = record.failures + 1, False
                record.solo_failures += len(suspects) == 1
            if record.solo_failures < MAX_FAILED_STEPS:
                self._waiting.add(request)
                self._failed.appendleft(request)
            else:
                self._limits.reset()  # it was not the batch
                request.finished = True
                request.sink.put(EngineCoreOutput(error=reason))


AnyScheduler = Scheduler | EncoderScheduler


def _sequence_count(request: Request) -> int:
    assert request.sequences
    return len(request.sequences.lengths) // 4


def _pack(requests: Sequence[Request], packed: pb.Sequences) -> None:
    parts = [request.sequences for request in requests if request.sequences]
    token_ids = np.frombuffer(b"".join([request.tokens for request in requests]), np.uint64)
    packed.token_ids = token_ids.astype("<i4").tobytes()
    packed.lengths = b"".join([part.lengths for part in parts])
    packed.unpooled_tokens = b"".join([part.unpooled_tokens for part in parts])
    if any(part.token_types for part in parts):
        pairs = zip(parts, requests, strict=True)
        packed.token_types = b"".join([p.token_types or bytes(len(r.tokens)) for p, r in pairs])
    first = 0
    for part in parts:
        for index, image in part.images:
            packed.images[first + index].ParseFromString(image)
        first += len(part.lengths) // 4
    for request in requests:
        if request.traceparent:
            packed.traced_tokens[request.traceparent] += len(request.tokens)
