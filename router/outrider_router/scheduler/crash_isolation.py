"""Crash isolation: after a failed step its requests run alone, to find the one that caused it."""

import logging
from collections.abc import Collection, Sequence

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.request import CrashRecord, Request
from outrider_router.scheduler.running_batch import RunningBatch
from outrider_router.scheduler.step_budget import DecodeLoad, DecodeSteps
from outrider_router.scheduler.step_builder import StepBuilder

MAX_FAILED_STEPS = 3
EXEMPT_FAILURES = 1

log = logging.getLogger(__name__)


class CrashIsolator:
    """Keeps track of the isolated requests, and builds the steps while there are any."""

    def __init__(self, batch: RunningBatch, builder: StepBuilder) -> None:
        self._batch = batch
        self._encoder_cache = batch.encoder_cache
        self._builder = builder
        self._limits = batch.limits
        self._probe: Request | None = None
        self.isolated: set[Request] = set()  # `build` drops those that are cleared or finished

    def watch(self, request: Request) -> None:
        if request.must_run_alone:
            self.isolated.add(request)

    def record_failure(self, failed: Sequence[SchedulerOutput]) -> list[Request]:
        """Isolate the requests of these steps. Returns those that have failed alone too often."""
        requests, culprits = {request for output in failed for request in output.requests}, []
        for request in (request for request in requests if not request.finished):
            before = request.crash_record or CrashRecord()
            solo_failures = before.solo_failures + (len(requests) == 1)
            failures = before.failures + 1
            request.crash_record = CrashRecord(failures=failures, solo_failures=solo_failures)
            self.watch(request)
            if solo_failures >= MAX_FAILED_STEPS:
                culprits.append(request)
                self._limits.reset()  # it was not the batch
            elif solo_failures == MAX_FAILED_STEPS - 1 and request is not self._probe:
                self.send_probe()
        if len(requests) > 1:
            self._limits.note_failure([output.step for output in failed])
        return culprits

    def send_probe(self) -> None:
        """A one-token prompt runs first and alone: if that fails too, no client is blamed."""
        if self._probe is not None:
            self._batch.finish(self._probe)
        length = 1 if self._batch.traits.pools else 3
        self._probe = Request(
            pack([0]), length, pb.Sampling(), _ProbeSink(), crash_record=CrashRecord()
        )
        self._batch.request_queue.prepend(self._probe)
        self.watch(self._probe)

    def release(self, request: Request, *, force: bool) -> bool:
        """Release a request for failover to another replica. False if it must stay.

        After one failure it is not isolated there, which would stall that replica's streams. After
        a second it stays, or it might crash every replica in turn.
        """
        if request is self._probe:
            return False
        if (crash_record := request.crash_record) is None:
            return True
        crash_record.is_exempt = crash_record.failures <= EXEMPT_FAILURES
        if leaves := crash_record.is_exempt or force:
            self.isolated.discard(request)
        return leaves

    def build(self, output: SchedulerOutput, in_flight: Collection[SchedulerOutput]) -> None:
        """Schedule an isolated request alone, or else an ordinary step."""
        encoding = {request for earlier in in_flight for request in earlier.encodes_for}
        self.isolated = {
            r for r in self.isolated if r.must_run_alone and (not r.finished or r in encoding)
        }
        if self._build_isolated(output, in_flight) or self.isolated & encoding:
            return
        # An image may take many steps, so ordinary ones come between them.
        image = next(self._encoder_cache.to_encode(), None)
        if not (image and image.isolated_user and self._builder.media_go_first):
            self._builder.build(output)
        if image and image.isolated_user and not (output.has_work or in_flight):
            budget = self._builder.budget(DecodeLoad(len(self._batch.running)))
            self._builder.encode(output, image, image.isolated_user, budget)

    def _build_isolated(
        self, output: SchedulerOutput, in_flight: Collection[SchedulerOutput]
    ) -> bool:
        """True if the step belongs to an isolated request, even if that must wait for a result."""
        batch, builder = self._batch, self._builder
        while (newest := batch.newest) and newest.must_run_alone and newest.crash_record:
            state = batch.running[newest]
            if state.unscheduled_tokens > 0:  # if a cache group is full, the others must go on
                return builder.prefill(output, newest, builder.budget(DecodeLoad()))
            needs_decode = newest.tokens_in_flight < newest.crash_record.tokens_to_clear
            if not (
                needs_decode and newest.remaining_tokens > 0 and batch.microbatch({newest: state})
            ):
                return True
            if running := batch.allocate_slots(output, {newest: state}, 1):
                output.decode(running, [], DecodeSteps())
                return True
        while (head := builder.admissible()) and head.must_run_alone:
            if batch.partial_prefills():
                break
            # A crash does not tell which of the steps in flight caused it.
            if in_flight or builder.admit(output, head, builder.budget(DecodeLoad())):
                return True
        return False


class _ProbeSink:
    """The sink of the probe request."""

    def put(self, output: EngineCoreOutput) -> None:
        if output.error is not None:
            log.error("the shards fail even on a prompt of one token: %s", output.error)
