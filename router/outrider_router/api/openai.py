"""What OpenAI's completions and chat have in common."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import BeforeValidator, Field

from outrider_router import __version__
from outrider_router.api.bodies import Body
from outrider_router.api.output_format import OutputFormat
from outrider_router.api.sampling_fields import SamplingFields
from outrider_router.generation import Answer
from outrider_router.options import Settings
from outrider_router.query import Prompt, Query
from outrider_router.text.output import Finish

MAX_CHOICES = 128
FINISH_REASONS = {None: None, Finish.EOS: "stop", Finish.STOP: "stop", Finish.LENGTH: "length"}

_LogitBias = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=4096),
    # TGI took a list here, and ignored it.
    BeforeValidator(lambda value: {} if isinstance(value, list) else value),
]


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIBody(SamplingFields):
    model: str | None = Field(default=None, max_length=1024)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    top_k: int | None = Field(default=None, ge=-1, description="0 and -1 turn it off.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: _LogitBias = {}  # noqa: RUF012
    response_format: OutputFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31, description="Lower is sooner.")

    unsupported: ClassVar = dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()
    ) | {
        "use_beam_search": (False,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "truncate_prompt_tokens": (),
        "skip_special_tokens": (True,),
    }

    def _openai_query(
        self, prompts: list[Prompt], max_tokens: int | None, settings: Settings
    ) -> Query:
        query = self._query(prompts, self.temperature, settings)
        query.sampling.frequency_penalty = self.frequency_penalty
        query.sampling.presence_penalty = self.presence_penalty
        query.sampling.logit_bias.update({int(i): bias for i, bias in self.logit_bias.items()})
        query.sampling.min_tokens = self.min_tokens
        return replace(
            query,
            choices=self.n,
            max_new_tokens=max_tokens,
            required_new_tokens=max_tokens or 1,
            keep_stop=self.include_stop_str_in_output,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            model=self.model,
        )


class Envelope:
    """What surrounds the choices, in an answer and in each chunk of a stream."""

    def __init__(
        self, body: OpenAIBody, query: Query, model_id: str, *, id_prefix: str, kind: str
    ) -> None:
        self._choices_per_prompt = query.choices
        self._with_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.adapter_id
            or (model_id if body.model in (None, "", "tgi") else body.model),
            "system_fingerprint": f"{__version__}-native",
        }

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "choices": [choice], "usage": None}

    def whole(
        self, choices: list[dict[str, Any]], answer: Answer, *, counts_output: bool = True
    ) -> dict[str, Any]:
        firsts = answer.generations[:: self._choices_per_prompt]
        prompt_tokens = sum(len(first.choice.prompt_ids) for first in firsts)
        output_tokens = sum(len(g.tokens) for g in answer.generations) if counts_output else 0
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(first.cached_tokens for first in firsts)
            },
        }
        return {**self._head, "choices": choices, "usage": usage}

    def last_events(self, answer: Answer, *, counts_output: bool = True) -> Iterator[object]:
        if self._with_usage:
            yield self.whole([], answer, counts_output=counts_output)
        yield msgspec.Raw(b"[DONE]")


def token_name(raw: bytes) -> str:
    """Part of a character is written as escapes, which keeps tokens apart."""
    return raw.decode(errors="backslashreplace")
