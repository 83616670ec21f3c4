"""The engine's busy loop: schedules steps ahead of the shards, and applies their results."""

import asyncio
import logging
import math
import time

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.media_sender import MediaSender
from outrider_router.scheduler.encoder_scheduler import AnyScheduler
from outrider_router.scheduler.request import Request
from outrider_router.shard_client.client import StepStream
from outrider_router.telemetry import metrics

_ROUND_TRIP_SECONDS = 0.002
_MAX_STEPS_IN_FLIGHT = 4

log = logging.getLogger(__name__)


class StepLoop:
    """Drives one replica's scheduler. Requests may come at any time, and advance during `run`."""

    def __init__(self, scheduler: AnyScheduler, media: MediaSender | None = None) -> None:
        self._scheduler = scheduler
        self._media = media
        self._stream: StepStream | None = None
        self._step_seconds = _ROUND_TRIP_SECONDS
        self._last_result_at = -math.inf

    def is_sending(self, adapter: str) -> bool:
        """Whether a step in flight brings a row with the adapter of this digest."""
        steps = (scheduled.step for scheduled in self._scheduler.in_flight)
        return any(row.adapter == adapter for step in steps for row in step.new_rows)

    def submit(self, request: Request) -> None:
        self._scheduler.add_request(request)
        # Not at once, so that requests that came at the same time share a step.
        asyncio.get_running_loop().call_soon(self._send_steps)

    def cancel(self, request: Request) -> None:
        self._scheduler.finish_request(request)
        if request.media:  # it may leave room for others', with no step in flight
            asyncio.get_running_loop().call_soon(self._send_steps)

    async def run(self, stream: StepStream) -> None:
        """Raises `ShardLostError` at its end."""
        self._stream = stream
        try:
            self._send_steps()
            await stream.run(self._on_result)
        finally:
            self._stream = None
            if self._media:
                self._media.cancel()
            for scheduled in self._scheduler.in_flight:
                metrics.count_failed_step(scheduled.step)

    def _send_steps(self) -> None:
        # Enough to hide the round trip behind the device's work. More would delay new arrivals.
        depth = min(1 + math.ceil(_ROUND_TRIP_SECONDS / self._step_seconds), _MAX_STEPS_IN_FLIGHT)
        depth += self._scheduler.stage_count - 1
        while self._stream is not None and len(self._scheduler.in_flight) < depth:
            if self._scheduler.in_flight and self._scheduler.in_flight[-1].is_long:
                break
            started_at = time.perf_counter()
            if (scheduled := self._scheduler.schedule()) is None:
                break
            self._stream.send(scheduled.step)
            metrics.count_scheduled_step(scheduled.step, time.perf_counter() - started_at)
        if self._media and self._stream is not None:
            self._media.send_pending(on_done=self._send_steps)

    def _on_result(self, result: pb.StepResult) -> None:
        now = time.perf_counter()
        gap = min(now - self._last_result_at, 2 * _ROUND_TRIP_SECONDS)
        self._step_seconds += (gap - self._step_seconds) / 8
        self._last_result_at = now

        scheduled = self._scheduler.in_flight[0]
        if (result.epoch, result.id) != (scheduled.step.epoch, scheduled.step.id):
            raise RuntimeError(f"got the result of step {result.id}, not of {scheduled.step.id}")
        self._scheduler.update_from_output(scheduled, result)
        if result.HasField("error"):
            log.warning("step %d failed: %s", result.id, result.error)
            metrics.count_failed_step(scheduled.step)
        else:
            metrics.count_finished_step(scheduled.step, result, time.perf_counter() - now)
        self._send_steps()
