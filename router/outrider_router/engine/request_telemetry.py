"""What the engine tells telemetry about a request: token counts, phases and span attributes."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest, Prompt, TemplatedPrompt
from outrider_router.inputs.media.image_markers import without_images
from outrider_router.outputs.detokenizer import FinishReason
from outrider_router.telemetry import metrics
from outrider_router.telemetry.request_context import RequestContext, TokenCounts
from outrider_router.telemetry.spans import SpanSettings


@contextmanager
def observe_request(
    context: RequestContext, request: GenerateRequest, output: RequestOutput, adapter: str | None
) -> Iterator[str]:
    """Around a request's time in the scheduler. Gives the parent for the shards' spans."""
    context.engine_report = _Report(request, output, adapter)
    with context.trace.span("schedule") as span:
        try:
            yield context.trace.traceparent(span)
        finally:
            _count_tokens(context.usage, request, output)
            if span is not None:
                first = output.outputs[0]
                starts = (output.queued_at, first.scheduled_at, first.first_token_at)
                ended_at = first.last_token_at if first.finished else time.perf_counter()
                context.trace.add_phases(span, starts, ended_at)


def _count_tokens(usage: TokenCounts, request: GenerateRequest, output: RequestOutput) -> None:
    for first in output.outputs[:: request.choices]:
        usage.prompt_tokens += (length := len(first.prompt_ids))
        metrics.INPUT_LENGTH.observe(length)
        metrics.MAX_NEW_TOKENS.observe(first.max_new_tokens)
        if first.scheduled_at < math.inf:
            usage.scheduled_prompt_tokens += length
            usage.cached_tokens += first.cached_tokens
            metrics.PROMPT_TOKENS.inc(length)
            metrics.CACHED_TOKENS.inc(first.cached_tokens)
    metrics.OUTPUT_TOKENS.inc(output.generated_tokens)
    for completion in output.outputs:
        usage.output_tokens += len(completion.tokens)
        usage.draft_tokens += completion.draft_tokens
        usage.accepted_draft_tokens += completion.accepted_draft_tokens
        usage.first_token_at = min(usage.first_token_at, completion.first_token_at)


class _Report(NamedTuple):
    request: GenerateRequest
    output: RequestOutput
    adapter: str | None

    def durations(self) -> Sequence[float]:
        return self.output.times()

    def span_attributes(self, settings: SpanSettings) -> dict[str, Any]:
        """TGI's, and those of OpenTelemetry's GenAI conventions."""
        request, output, adapter = self
        return {
            **_parameters(request, output),
            "gen_ai.response.model": adapter or settings.model_name,
            **(_outcome(output) if output.finished else {}),
            **(_content(request, output) if settings.with_content else {}),
        }


def _parameters(request: GenerateRequest, output: RequestOutput) -> dict[str, Any]:
    """Numbers only."""
    sampling, seed = request.sampling, output.outputs[0].sampling.seed
    parameters = {
        "max_tokens": request.max_new_tokens,
        "temperature": round(sampling.temperature, 6),
        "top_p": round(sampling.top_p, 6) if sampling.HasField("top_p") else None,
        "top_k": sampling.top_k if sampling.HasField("top_k") else None,
        "frequency_penalty": round(sampling.frequency_penalty, 6) or None,
        "presence_penalty": round(sampling.presence_penalty, 6) or None,
        "seed": request.seed,
        "choice.count": request.choices if request.choices > 1 else None,
    }
    given = {name: value for name, value in parameters.items() if value is not None}
    return {
        "parameters": json.dumps(given),
        "seed": f"Some({seed})" if sampling.temperature else "None",
        # OTLP's integers have 64 bits and a sign.
        **{f"gen_ai.request.{name}": value for name, value in given.items() if value < 2**63},
    }


def _outcome(output: RequestOutput) -> dict[str, Any]:
    return {
        **{name: f"{s * 1000:.3f}ms" for name, s in output.times()._asdict().items()},
        "gen_ai.response.finish_reasons": [_reason(one) for one in output.outputs],
    }


def _content(request: GenerateRequest, output: RequestOutput) -> dict[str, Any]:
    """A chat's prompt is given as its template wrote it."""
    prompts = [_message("user", _text(prompt)) for prompt in request.prompts]
    outputs = [
        _message("assistant", completion.text) | {"finish_reason": _reason(completion)}
        for completion in output.outputs
    ]
    return {
        "gen_ai.input.messages": json.dumps(prompts, ensure_ascii=False),
        "gen_ai.output.messages": json.dumps(outputs, ensure_ascii=False),
        "gen_ai.request.stop_sequences": list(request.stops),
    }


def _reason(completion: CompletionOutput) -> str:
    if not completion.finished:
        return "error"
    return "length" if completion.tokens[-1].finish is FinishReason.LENGTH else "stop"


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _text(prompt: Prompt) -> str:
    return without_images(prompt.text if isinstance(prompt, TemplatedPrompt) else str(prompt))
