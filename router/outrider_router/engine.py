"""Keeps the shards supplied with steps."""

import asyncio
import logging
import math
import time
from collections import deque

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduling.plan import Plan
from outrider_router.scheduling.request import Request
from outrider_router.scheduling.scheduler import Scheduler
from outrider_router.shards import Shards

_ROUND_TRIP_SECONDS = 0.002
_MAX_DEPTH = 4

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, scheduler: Scheduler, shards: Shards) -> None:
        self._scheduler = scheduler
        self._shards = shards
        self._in_flight: deque[Plan] = deque()
        self._step_seconds = _ROUND_TRIP_SECONDS
        self._last_result_at = -math.inf

    def submit(self, request: Request) -> None:
        self._scheduler.add(request)
        asyncio.get_running_loop().call_soon(self._top_up)  # with those that came at the same time

    def cancel(self, request: Request) -> None:
        self._scheduler.finish(request)

    async def run(self) -> None:
        """Raises `ShardLostError` at its end."""
        await self._shards.run(self._settle)

    def _top_up(self) -> None:
        # Enough to hide the round trip behind the device's work. More would delay new arrivals.
        depth = min(1 + math.ceil(_ROUND_TRIP_SECONDS / self._step_seconds), _MAX_DEPTH)
        while len(self._in_flight) < depth and (plan := self._scheduler.plan()):
            self._in_flight.append(plan)
            self._shards.send(plan.step)

    def _settle(self, result: pb.StepResult) -> None:
        now = time.perf_counter()
        gap = min(now - self._last_result_at, 2 * _ROUND_TRIP_SECONDS)
        self._step_seconds += (gap - self._step_seconds) / 8
        self._last_result_at = now

        plan = self._in_flight.popleft()
        if (result.epoch, result.id) != (plan.step.epoch, plan.step.id):
            raise RuntimeError(f"got the result of step {result.id}, not of {plan.step.id}")
        if result.HasField("error"):
            log.warning("step %d failed: %s", result.id, result.error)
        self._scheduler.settle(plan, result)
        self._top_up()
