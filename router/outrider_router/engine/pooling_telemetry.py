"""What the engine tells telemetry about a pooling request."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from outrider_router.engine import span_messages
from outrider_router.engine.pooling_output import PoolingCollector
from outrider_router.engine.request_output import RequestTimes
from outrider_router.inputs.pooling.request import ImageInput, PoolingRequest, TextPair
from outrider_router.telemetry import metrics
from outrider_router.telemetry.content import Content
from outrider_router.telemetry.request_context import RequestContext
from outrider_router.telemetry.spans import SpanSettings

_TRACED_INPUTS = 16  # of a request that may have thousands


@contextmanager
def observe_pooling(
    context: RequestContext,
    request: PoolingRequest,
    collector: PoolingCollector,
    adapter: str | None,
) -> Iterator[str]:
    """As `observe_request`."""
    context.engine_report = _Report(request, collector, adapter)
    with context.trace.span("schedule") as span:
        try:
            yield context.trace.traceparent(span)
        finally:
            for count in collector.token_counts:
                metrics.INPUT_LENGTH.observe(count)
            metrics.PROMPT_TOKENS.inc(collector.scheduled_tokens)
            metrics.CACHED_TOKENS.inc(collector.cached_tokens)
            context.usage.prompt_tokens += sum(collector.token_counts)
            context.usage.scheduled_prompt_tokens += collector.scheduled_tokens
            context.usage.cached_tokens += collector.cached_tokens
            if span is not None:
                starts = (collector.queued_at, collector.scheduled_at, math.inf)
                ended_at = min(collector.finished_at, time.perf_counter())
                context.trace.add_phases(span, starts, ended_at)


class _Report(NamedTuple):
    request: PoolingRequest
    collector: PoolingCollector
    adapter: str | None

    def durations(self) -> Sequence[float]:
        """The time for each token is that of the inputs' tokens."""
        collector = self.collector
        inference = collector.finished_at - collector.scheduled_at
        return RequestTimes(
            total_time=time.perf_counter() - collector.received_at,
            validation_time=collector.queued_at - collector.received_at,
            queue_time=collector.scheduled_at - collector.queued_at,
            inference_time=inference,
            time_per_token=inference / sum(collector.token_counts),
        )

    def span_attributes(self, settings: SpanSettings) -> dict[str, Any]:
        times = self.durations() if self.collector.finished_at < math.inf else ()
        named = zip(RequestTimes._fields, times, strict=False)
        return {
            "gen_ai.response.model": self.adapter or settings.model_name,
            "outrider.inputs": len(self.request.inputs),
            **{name: f"{seconds * 1000:.3f}ms" for name, seconds in named},
        }

    def content(self, *, with_prompts: bool) -> Content:
        inputs = self.request.inputs[: _TRACED_INPUTS * with_prompts]
        texts = [text for one in inputs for text in (one if isinstance(one, TextPair) else [one])]
        prompts = (one.marked if isinstance(one, ImageInput) else one for one in texts)
        messages = list(map(span_messages.prompt_message, prompts))
        return {"gen_ai.input.messages": messages} if messages else {}
