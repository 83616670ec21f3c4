"""Two spans for each traced row, its prefill and its decode, however many steps they take."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from opentelemetry.trace import NoOpTracer, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider_proto import generate_pb2 as pb
from outrider_runtime.tracing import wall_ns

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 1  # a row's release comes with the next step, which may never come
_MAX_ROWS = 1 << 16


class _FinishedStep(NamedTuple):
    step: pb.Step
    error: str | None
    begun_at: float
    ended_at: float


@dataclass
class _Phase:
    traceparent: str
    name: str
    begun_at: float
    prompt_tokens_left: int = 0


class RowSpans:
    """Makes the spans in a background thread, from finished steps, so that no step waits."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._finished: deque[_FinishedStep] = deque()
        self._phases: dict[int, _Phase] = {}
        # For each row's phase so far.
        self._steps, self._tokens = np.zeros((2, _MAX_ROWS), np.int64)
        self._ended_at = np.zeros(_MAX_ROWS)
        self._epoch = 0
        self._idle_from = math.inf
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="spans", daemon=True)
        self._is_on = not isinstance(tracer, NoOpTracer)
        if self._is_on:
            self._thread.start()

    def note_step_begun(self) -> None:
        self._idle_from = math.inf

    def add(self, step: pb.Step, result: pb.StepResult, begun_at: float, ended_at: float) -> None:
        if self._is_on:
            self._finished.append(_FinishedStep(step, result.error or None, begun_at, ended_at))
            self._idle_from = ended_at + _IDLE_SECONDS

    def close(self) -> None:
        self._closed.set()
        if self._is_on:
            self._thread.join()

    def _follow(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_POLL_SECONDS)
            while self._finished:
                self._read(self._finished.popleft())
            if is_last or time.perf_counter() > self._idle_from:
                self._end_all()

    def _read(self, finished: _FinishedStep) -> None:
        step = finished.step
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            self._end_all()
        for traceparent, tokens in step.sequences.traced_tokens.items():
            self._begin(0, _Phase(traceparent, "prefill", finished.begun_at))
            self._count([0], tokens, finished.ended_at)
            self._end(0, finished.error)
        for row in step.released_rows:
            self._end(row)
        for new in step.new_rows:
            if new.traceparent:
                left = len(new.token_ids) - new.cached_tokens
                self._begin(new.row, _Phase(new.traceparent, "prefill", finished.begun_at, left))
        decoded = (1 + step.decode.extra_passes) * (1 + step.decode.draft_tokens)
        self._count(list(step.decode.rows), decoded, finished.ended_at)
        for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
            if phase := self._phases.get(row):
                self._count([row], count, finished.ended_at)
                phase.prompt_tokens_left -= count
                if phase.prompt_tokens_left == 0 and finished.error is None:
                    self._end(row)
                    self._begin(row, _Phase(phase.traceparent, "decode", finished.ended_at))
        if finished.error is not None:
            self._end_all(finished.error)

    def _count(self, rows: list[int], tokens: int, ended_at: float) -> None:
        indices = np.array(rows, np.intp)
        self._steps[indices] += 1
        self._tokens[indices] += tokens
        self._ended_at[indices] = ended_at

    def _begin(self, row: int, phase: _Phase) -> None:
        self._phases[row] = phase
        self._steps[row] = self._tokens[row] = 0

    def _end_all(self, error: str | None = None) -> None:
        for row in list(self._phases):
            self._end(row, error)

    def _end(self, row: int, error: str | None = None) -> None:
        phase = self._phases.pop(row, None)
        if phase is None or not self._steps[row]:
            return
        span = self._tracer.start_span(
            "generate_token",
            TraceContextTextMapPropagator().extract({"traceparent": phase.traceparent}),
            SpanKind.SERVER,
            {
                "outrider.phase": phase.name,
                "outrider.steps": int(self._steps[row]),
                "outrider.computed_tokens": int(self._tokens[row]),
            },
            start_time=wall_ns(phase.begun_at),
        )
        if error is not None:
            span.set_status(StatusCode.ERROR, error)
        span.end(wall_ns(float(self._ended_at[row])))
