"""Whose fault a failed step was. Each of its requests runs alone, until that shows."""

import logging
from collections.abc import Collection, Sequence

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.batch_limits import BatchLimits
from outrider_router.scheduler.encoder_cache import ImageCache
from outrider_router.scheduler.output import Plan
from outrider_router.scheduler.planner import Planner
from outrider_router.scheduler.request import Request, Suspicion
from outrider_router.scheduler.running_batch import Batch
from outrider_router.scheduler.step_budget import Decoding, Stride

MAX_FAILED_STEPS = 3
_EXCUSED_FAILURES = 1

log = logging.getLogger(__name__)


class Probation:
    def __init__(
        self, batch: Batch, images: ImageCache, planner: Planner, limits: BatchLimits
    ) -> None:
        self._batch = batch
        self._images = images
        self._planner = planner
        self._limits = limits
        self._canary: Request | None = None

    def blame(self, failed: Sequence[Plan]) -> list[Request]:
        """Gives the requests that are found guilty."""
        requests, guilty = {request for plan in failed for request in plan.requests}, []
        for request in (request for request in requests if not request.finished):
            before = request.suspicion or Suspicion()
            lone_failures = before.lone_failures + (len(requests) == 1)
            request.suspicion = Suspicion(failures=before.failures + 1, lone_failures=lone_failures)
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
        self._canary = Request(pack([0]), 3, pb.Sampling(), _Nobody(), suspicion=Suspicion())
        self._batch.line.put_back(self._canary)

    def let_go(self, request: Request, *, in_any_case: bool) -> bool:
        """Whether it may leave for another replica.

        One failure is excused, since running alone would hold up that replica's streams. A request
        that was in a second stays, or it might crash every replica in turn.
        """
        if request is self._canary:
            return False
        if (suspicion := request.suspicion) is None:
            return True
        suspicion.is_excused = suspicion.failures <= _EXCUSED_FAILURES
        return suspicion.is_excused or in_any_case

    def fill(self, plan: Plan, in_flight: Collection[Plan]) -> None:
        """With a suspect's work, or else as usual."""
        encoded = (request for one in in_flight for request in one.encodes_for)
        if self._claims_the_shards(plan, in_flight) or any(r.must_run_alone for r in encoded):
            return
        # An image's steps may be many, so usual ones come between them.
        image = next(self._images.to_encode(), None)
        if not (image and image.suspect and self._planner.images_go_first):
            self._planner.fill(plan)
        if image and image.suspect and not (plan.has_work or in_flight):
            budget = self._planner.budget(Decoding(len(self._batch.seats)))
            self._planner.encode(plan, image, image.suspect, budget)

    def _claims_the_shards(self, plan: Plan, in_flight: Collection[Plan]) -> bool:
        """Plans what it can for a suspect, which may be nothing until a result has come."""
        batch, planner = self._batch, self._planner
        while (newest := batch.newest) and newest.must_run_alone and newest.suspicion:
            seat = batch.seats[newest]
            if seat.unscheduled_tokens > 0:  # with no side page for it, the others must go on
                return planner.prefill(plan, newest, planner.budget(Decoding()))
            owes = newest.awaited_tokens < newest.suspicion.owed_tokens and newest.unplanned_tokens
            if not (owes and batch.for_one_step({newest: seat})):
                return True
            if seats := batch.make_room(plan, {newest: seat}, 1):
                plan.decode(seats, [], Stride())
                return True
        while (first := planner.admissible()) and first.must_run_alone and not batch.cut_prompts():
            # A crash does not tell which of the steps in flight caused it.
            if in_flight or planner.admit(plan, first, planner.budget(Decoding())):
                return True
        return False


class _Nobody:
    def begin(self, cached_tokens: int) -> None:
        pass

    def annotate(self, notes: pb.RowNotes) -> None:
        pass

    def note_drafts(self, drafted: int, accepted: int) -> None:
        pass

    def accept(self, token_id: int, logprob: float) -> bool:
        return True

    def fail(self, reason: str) -> None:
        log.error("the shards fail even on a prompt of one token: %s", reason)

    refuse = fail
