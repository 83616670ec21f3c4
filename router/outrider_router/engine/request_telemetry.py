"""What the engine tells telemetry about a request: token counts, phases and span attributes."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from outrider_router.engine import span_messages
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.chat_events import MessagePart, Text
from outrider_router.outputs.detokenizer import FinishReason
from outrider_router.telemetry import metrics
from outrider_router.telemetry.content import Content
from outrider_router.telemetry.request_context import RequestContext, TokenCounts
from outrider_router.telemetry.spans import SpanSettings

_FINISH_REASONS = {
    None: "error",  # it failed, or the client left
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.REPETITION: "repetition",
    FinishReason.TOOL_CALLS: "tool_call",
}
# Any other effort is a client's own text.
_REASONING_LEVELS = frozenset({"none", "minimal", "low", "medium", "high", "xhigh", "max"})


def observe_chat(context: RequestContext, chat: Chat, *, has_instructions: bool) -> None:
    """Keeps a traced request's chat for its span. See `span_messages.chat_content`."""
    if context.trace.root is not None and not (context.handler and context.handler.is_batch):
        context.chat_report = _ChatReport(chat, has_instructions)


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
        usage.reasoning_tokens += completion.reasoning_tokens
        usage.draft_tokens += completion.draft_tokens
        usage.accepted_draft_tokens += completion.accepted_draft_tokens
        usage.first_token_at = min(usage.first_token_at, completion.first_token_at)


class _ChatReport(NamedTuple):
    chat: Chat
    has_instructions: bool

    def span_attributes(self) -> dict[str, Any]:
        effort, output_format = self.chat.reasoning_effort, self.chat.output_format
        output_type = output_format and ("json" if "json_schema" in output_format else "text")
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.output.type": output_type,
            "gen_ai.request.reasoning.level": effort if effort in _REASONING_LEVELS else None,
        }

    def content(self) -> Content:
        return span_messages.chat_content(self.chat, has_instructions=self.has_instructions)


class _Report(NamedTuple):
    request: GenerateRequest
    output: RequestOutput
    adapter: str | None

    def durations(self) -> Sequence[float]:
        return self.output.times()

    def span_attributes(self, settings: SpanSettings) -> dict[str, Any]:
        """TGI's, and those of OpenTelemetry's GenAI conventions."""
        request, output, adapter = self
        stops = list(request.stops) if settings.with_content else None
        return {
            **_parameters(request, output),
            "gen_ai.response.model": adapter or settings.model_name,
            "gen_ai.request.stop_sequences": stops or None,
            "gen_ai.response.finish_reasons": list(map(_reason, output.outputs)),
            **(_times(output) if output.finished else {}),
        }

    def content(self, *, with_prompts: bool) -> Content:
        outputs = self.output.outputs
        parts = CompletionOutput.parts if self.request.new_parser else _unparsed
        messages = [span_messages.output_message(parts(one), _reason(one)) for one in outputs]
        content = {"gen_ai.output.messages": messages}
        if with_prompts:
            prompts = map(span_messages.prompt_message, self.request.prompts)
            content["gen_ai.input.messages"] = list(prompts)
        return content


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


def _times(output: RequestOutput) -> dict[str, str]:
    return {name: f"{s * 1000:.3f}ms" for name, s in output.times()._asdict().items()}


def _unparsed(completion: CompletionOutput) -> list[MessagePart]:
    return [Text(text)] if (text := completion.text) else []


def _reason(completion: CompletionOutput) -> str:
    return _FINISH_REASONS[completion.tokens[-1].finish if completion.finished else None]
