"""What the responses of completions and chat share: the id, the model, usage and logprobs."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from outrider_router.api.app_state import AppState
from outrider_router.api.generation import ResponseFormatter
from outrider_router.api.openai.base_body import OpenAIBody
from outrider_router.api.openai.logprobs import LogprobsFormatter
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.detokenizer import FinishReason
from outrider_router.telemetry.request_context import current_request_context
from outrider_runtime import __version__

FINISH_REASONS = {
    None: None,
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.REPETITION: "repetition",
    FinishReason.TOOL_CALLS: "tool_calls",
}


class OpenAIFormatter(ResponseFormatter):
    """The base of both routes' formatters. It puts the common fields around their choices."""

    _keeps_output = True  # a completion with max_tokens=0 does not
    _counts_reasoning = False  # a chat does

    def __init__(
        self, body: OpenAIBody, request: GenerateRequest, app_state: AppState, tag: str, kind: str
    ) -> None:
        """`tag` begins the response's `id`, and `kind` is its `object`."""
        self._request, self._vocabulary = request, app_state.engine.tokenizer.vocabulary
        self._logprobs = LogprobsFormatter(body, self._vocabulary, request.choices)
        self._with_logprobs = body.top_count is not None
        self._sent = [0] * (len(request.prompts) * request.choices)  # each choice's tokens
        self._usage_at_end = body.stream_options.include_usage
        self._usage_in_each = body.stream_options.continuous_usage_stats
        response_id = f"{tag}-{body.request_id or uuid.uuid4().hex}"
        current_request_context().note_response(response_id, conversation_id=body.session_id)
        self._head = {
            "id": response_id,
            "object": kind,
            "created": int(time.time()),
            "model": app_state.engine.client.adapters.name_for(request.model, request.adapter_id)
            or app_state.model_id,
            "system_fingerprint": f"{__version__}-native",
        }

    def prepare_prompt(self, completion: CompletionOutput) -> None:
        self._logprobs.prompt_fields(completion)

    def final_events(self, output: RequestOutput) -> Iterator[object]:
        if self._usage_at_end:
            yield self._response([], output)
        yield msgspec.Raw(b"[DONE]")

    def _chunk(self, choice: dict[str, Any], completion: CompletionOutput) -> dict[str, Any]:
        usage = None
        if self._usage_in_each:
            sent = self._sent[completion.index]  # the engine may be further on
            usage = self._usage([completion], sent, min(completion.reasoning_tokens, sent))
        return {**self._head, "choices": [choice], "usage": usage}

    def _response(self, choices: list[dict[str, Any]], output: RequestOutput) -> dict[str, Any]:
        usage = self._usage(
            output.outputs[:: self._request.choices],
            output.generated_tokens if self._keeps_output else 0,
            sum(completion.reasoning_tokens for completion in output.outputs),
        )
        return {**self._head, "choices": choices, "usage": usage}

    def _usage(
        self, one_for_each_prompt: list[CompletionOutput], output_tokens: int, reasoning_tokens: int
    ) -> dict[str, Any]:
        prompt_tokens = sum(len(completion.prompt_ids) for completion in one_for_each_prompt)
        cached_tokens = sum(completion.cached_tokens for completion in one_for_each_prompt)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        if self._counts_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage
