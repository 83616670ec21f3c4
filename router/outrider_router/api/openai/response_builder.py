"""What surrounds the choices on /v1, in a response and in each chunk of a stream."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from outrider_router.api.app_state import AppState
from outrider_router.api.openai.base_body import OpenAIBody
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.detokenizer import FinishReason
from outrider_runtime import __version__

FINISH_REASONS = {
    None: None,
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.REPETITION: "repetition",
}


class ResponseBuilder:
    """Puts one response's id, model and usage around its choices."""

    def __init__(
        self,
        body: OpenAIBody,
        request: GenerateRequest,
        app_state: AppState,
        *,
        id_prefix: str,
        kind: str,
    ) -> None:
        self._choices_per_prompt = request.choices
        self._usage_at_end = body.stream_options.include_usage
        self._usage_in_each = body.stream_options.continuous_usage_stats
        self._head = {
            "id": f"{id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": app_state.engine.client.adapters.name_for(request.model, request.adapter_id)
            or app_state.model_id,
            "system_fingerprint": f"{__version__}-native",
        }

    def chunk(
        self, choice: dict[str, Any], completion: CompletionOutput, sent: int
    ) -> dict[str, Any]:
        """`sent` counts that choice's tokens, up to this chunk's."""
        usage = _usage([completion], sent) if self._usage_in_each else None
        return {**self._head, "choices": [choice], "usage": usage}

    def full_response(
        self, choices: list[dict[str, Any]], output: RequestOutput, *, counts_output: bool = True
    ) -> dict[str, Any]:
        firsts = output.outputs[:: self._choices_per_prompt]
        usage = _usage(firsts, output.generated_tokens if counts_output else 0)
        return {**self._head, "choices": choices, "usage": usage}

    def final_events(
        self, output: RequestOutput, *, counts_output: bool = True
    ) -> Iterator[object]:
        if self._usage_at_end:
            yield self.full_response([], output, counts_output=counts_output)
        yield msgspec.Raw(b"[DONE]")


def _usage(one_for_each_prompt: list[CompletionOutput], output_tokens: int) -> dict[str, Any]:
    prompt_tokens = sum(len(completion.prompt_ids) for completion in one_for_each_prompt)
    cached_tokens = sum(completion.cached_tokens for completion in one_for_each_prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
