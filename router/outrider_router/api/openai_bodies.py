"""OpenAI's requests."""

from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field

from outrider_router.api.bodies import Body, Stops
from outrider_router.query import Chat, Prompt, Query, resolve_sampling

_DEFAULT_COMPLETION_TOKENS = 16


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("several prompts in one request are not supported")
        value = value[0]
    if isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int}):
        return value
    raise ValueError("must be a string or a list of token ids")


def _joined_parts(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "".join(part["text"] for part in value)


class StreamOptions(Body):
    include_usage: bool = False


class SharedBody(Body):
    model: str | None = None
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1, description="0 and -1 turn it off, as in vLLM.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar = {
        "frequency_penalty": (0,),
        "logit_bias": ({}, []),
        "min_p": (0,),
        "min_tokens": (0,),
        "n": (1,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "response_format": ({"type": "text"},),
        "stop_token_ids": ([],),
        "cache_salt": (),
    }

    def _query(self, prompt: Prompt, max_tokens: int | None, default: int | None) -> Query:
        top_k = self.top_k if self.top_k > 0 else None
        return Query(
            prompt,
            resolve_sampling(self.temperature, top_k, self.top_p, self.seed),
            max_new_tokens=max_tokens or default,
            required_new_tokens=max_tokens or 1,
            stops=self.stop,
            ignore_eos=self.ignore_eos,
        )


class CompletionBody(SharedBody):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: int | None = Field(default=None, ge=1)
    logprobs: int | None = Field(
        default=None, ge=0, le=1, description="Only the chosen token's is given."
    )

    unsupported: ClassVar = SharedBody.unsupported | {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }

    def to_query(self) -> Query:
        return self._query(self.prompt, self.max_tokens, _DEFAULT_COMPLETION_TOKENS)


class Message(Body):
    role: str = Field(min_length=1)
    content: Annotated[str, BeforeValidator(_joined_parts)]

    unsupported: ClassVar = {"tool_calls": ([],)}


class ChatBody(SharedBody):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False

    unsupported: ClassVar = SharedBody.unsupported | {
        "add_generation_prompt": (True,),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "functions": ([],),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    def to_query(self) -> Query:
        chat = Chat([message.model_dump() for message in self.messages])
        return self._query(chat, self.max_tokens, None)
