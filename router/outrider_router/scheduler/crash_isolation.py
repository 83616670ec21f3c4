"""Whose fault a failed step was. Each of its requests runs alone, until that shows."""

import logging
from collections.abc import Collection, Sequence

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.batch_limits import BatchLimits
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.encoder_cache import EncoderCache
from outrider_router.scheduler.output import SchedulerOutput
from outrider_router.scheduler.planner import Planner
from outrider_router.scheduler.request import CrashRecord, Request
from outrider_router.scheduler.running_batch import RunningBatch
from outrider_router.scheduler.step_budget import DecodeLoad, DecodeSteps

MAX_FAILED_STEPS = 3
_EXCUSED_FAILURES = 1

log = logging.getLogger(__name__)


class CrashIsolator:
    def __init__(
        self, batch: RunningBatch, images: EncoderCache, planner: Planner, limits: BatchLimits
    ) -> None:
        self._batch = batch
        self._images = images
        self._planner = planner
        self._limits = limits
        self._canary: Request | None = None

    def blame(self, failed: Sequence[SchedulerOutput]) -> list[Request]:
        """Gives the requests that are found guilty."""
        requests, guilty = {request for plan in failed for request in plan.requests}, []
        for request in (request for request in requests if not request.finished):
            before = request.crash_record or CrashRecord()
            lone_failures = before.lone_failures + (len(requests) == 1)
            request.crash_record = CrashRecord(
                failures=before.failures + 1, lone_failures=lone_failures
            )
            if lone_failures >= MAX_FAILED_STEPS:
                guilty.append(request)
                self._limits.reset()  # it was not the batch
            elif lone_failures == MAX_FAILED_STEPS - 1 and request is not self._canary:
                self.send_canary()
        if len(requests) > 1:
            self._limits.note_failure([plan.step for plan in failed])
        return guilty

    def send_canary(self) -> None:
        """It runs first and alone: if the shards fail on everything, no client is blamed."""
        if self._canary is not None:
            self._batch.finish(self._canary)
        self._canary = Request(pack([0]), 3, pb.Sampling(), _Nobody(), crash_record=CrashRecord())
        self._batch.request_queue.put_back(self._canary)

    def let_go(self, request: Request, *, in_any_case: bool) -> bool:
        """Whether it may leave for another replica.

        One failure is excused, since running alone would hold up that replica's streams. A request
        that was in a second stays, or it might crash every replica in turn.
        """
        if request is self._canary:
            return False
        if (crash_record := request.crash_record) is None:
            return True
        crash_record.is_excused = crash_record.failures <= _EXCUSED_FAILURES
        return crash_record.is_excused or in_any_case

    def fill(self, plan: SchedulerOutput, in_flight: Collection[SchedulerOutput]) -> None:
        """With a suspect's work, or else as usual."""
        encoded = (request for one in in_flight for request in one.encodes_for)
        if self._claims_the_shards(plan, in_flight) or any(r.must_run_alone for r in encoded):
            return
        # An image's steps may be many, so usual ones come between them.
        image = next(self._images.to_encode(), None)
        if not (image and image.suspect and self._planner.images_go_first):
            self._planner.fill(plan)
        if image and image.suspect and not (plan.has_work or in_flight):
            budget = self._planner.budget(DecodeLoad(len(self._batch.running)))
            self._planner.encode(plan, image, image.suspect, budget)

    def _claims_the_shards(
        self, plan: SchedulerOutput, in_flight: Collection[SchedulerOutput]
    ) -> bool:
        """Plans what it can for a suspect, which may be nothing until a result has come."""
        batch, planner = self._batch, self._planner
        while (newest := batch.newest) and newest.must_run_alone and newest.crash_record:
            state = batch.running[newest]
            if state.unscheduled_tokens > 0:  # with no side page for it, the others must go on
                return planner.prefill(plan, newest, planner.budget(DecodeLoad()))
            owes = (
                newest.awaited_tokens < newest.crash_record.owed_tokens and newest.unplanned_tokens
            )
            if not (owes and batch.for_one_step({newest: state})):
                return True
            if running := batch.make_room(plan, {newest: state}, 1):
                plan.decode(running, [], DecodeSteps())
                return True
        while (first := planner.admissible()) and first.must_run_alone and not batch.cut_prompts():
            # A crash does not tell which of the steps in flight caused it.
            if in_flight or planner.admit(plan, first, planner.budget(DecodeLoad())):
                return True
        return False


class _Nobody:
    def put(self, output: EngineCoreOutput) -> None:
        if output.error is not None:
            log.error("the shards fail even on a prompt of one token: %s", output.error)
