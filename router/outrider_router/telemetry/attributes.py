"""What a handler's span says of a query: TGI's attributes, and the GenAI conventions'."""

import json
from typing import Any

from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest, Prompt, TemplatedPrompt
from outrider_router.inputs.media.image_markers import without_images
from outrider_router.outputs.detokenizer import FinishReason


def of_query(query: GenerateRequest, answer: RequestOutput) -> dict[str, Any]:
    """Numbers only."""
    sampling, seed = query.sampling, answer.generations[0].choice.sampling.seed
    parameters = {
        "max_tokens": query.max_new_tokens,
        "temperature": round(sampling.temperature, 6),
        "top_p": round(sampling.top_p, 6) if sampling.HasField("top_p") else None,
        "top_k": sampling.top_k if sampling.HasField("top_k") else None,
        "frequency_penalty": round(sampling.frequency_penalty, 6) or None,
        "presence_penalty": round(sampling.presence_penalty, 6) or None,
        "seed": query.seed,
        "choice.count": query.choices if query.choices > 1 else None,
    }
    given = {name: value for name, value in parameters.items() if value is not None}
    return {
        "parameters": json.dumps(given),
        "seed": f"Some({seed})" if sampling.temperature else "None",
        # OTLP's integers have 64 bits and a sign.
        **{f"gen_ai.request.{name}": value for name, value in given.items() if value < 2**63},
    }


def of_outcome(answer: RequestOutput) -> dict[str, Any]:
    """Of a finished answer."""
    return {
        **{name: f"{time * 1000:.3f}ms" for name, time in answer.times()._asdict().items()},
        "gen_ai.response.finish_reasons": [_reason(g) for g in answer.generations],
    }


def of_content(query: GenerateRequest, answer: RequestOutput) -> dict[str, Any]:
    """A chat's prompt is given as its template wrote it."""
    prompts = [_message("user", _text(prompt)) for prompt in query.prompts]
    outputs = [
        _message("assistant", generation.text) | {"finish_reason": _reason(generation)}
        for generation in answer.generations
    ]
    return {
        "gen_ai.input.messages": json.dumps(prompts, ensure_ascii=False),
        "gen_ai.output.messages": json.dumps(outputs, ensure_ascii=False),
        "gen_ai.request.stop_sequences": list(query.stops),
    }


def _reason(generation: CompletionOutput) -> str:
    if not generation.finished:
        return "error"
    return "length" if generation.tokens[-1].finish is FinishReason.LENGTH else "stop"


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _text(prompt: Prompt) -> str:
    return without_images(prompt.text if isinstance(prompt, TemplatedPrompt) else str(prompt))
