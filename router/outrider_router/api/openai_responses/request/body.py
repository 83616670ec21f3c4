"""The request of /v1/responses and /v1/responses/input_tokens."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, at_most, field_error
from outrider_router.api.grammar_fields import parse_constraint
from outrider_router.api.openai_responses.request import refusals
from outrider_router.api.openai_responses.request.input_items import InputItem
from outrider_router.api.openai_responses.request.tools import Choice, Tool, ToolChoice
from outrider_router.api.sampling_fields import V1SamplingFields
from outrider_router.api.tools.names import MAX_TOOLS
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output.grammar import Subgrammar

MAX_ITEMS = 16_384  # in a conversation

Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",  # it always is
    # Parts of items that this server never makes.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class TextFormat(Body):
    """The answer's format. A schema is enforced whatever `strict` says, and not in the prompt."""

    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise field_error("schema", "is required for json_schema")
        if self.type != "json_schema" and self.schema_ is not None:
            raise field_error("schema", "needs the type json_schema")
        return self

    def grammar(self) -> Subgrammar | None:
        """This may take long."""
        return (
            None if self.type == "text" else parse_constraint("text.format", "json", self.schema_)
        )

    def echoed(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude_none=True)


class TextOptions(Body):
    """The form of the answer."""

    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Body):
    """How much the model thinks, and which of its earlier reasoning it sees."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None

    unsupported: ClassVar = refusals.IN_REASONING


class CacheOptions(Body):
    """Hints for a prompt cache. Ours needs none."""

    unsupported: ClassVar = refusals.IN_CACHE_OPTIONS


class ImageOptions(Body):
    """Settings for all of a request's images."""

    unsupported: ClassVar = refusals.IN_IMAGE_OPTIONS


def _text_as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(V1SamplingFields):
    """The body of /v1/responses."""

    model: str | None = Field(default=None, max_length=1024)
    input: Annotated[
        list[InputItem],
        Field(max_length=MAX_ITEMS),
        BeforeValidator(_text_as_items, str | list[InputItem]),
    ] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=256)
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    image: ImageOptions | None = None
    prompt_cache_options: CacheOptions | None = None

    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Choice = None
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)

    # The output's end.
    max_output_tokens: int | None = Field(default=None, ge=1)
    ignore_eos: bool = False

    # What the response has.
    stream: bool = False
    store: bool = True
    include: list[Includable] = []  # noqa: RUF012
    top_logprobs: int = Field(default=0, ge=0)
    include_stop_str_in_output: bool = False
    metadata: _Metadata = {}  # noqa: RUF012
    # These only come back in it.
    max_tool_calls: int | None = Field(default=None, ge=0, lt=2**31)
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    unsupported: ClassVar = refusals.IN_REQUESTS

    @property
    def choice(self) -> ToolChoice:
        return self.tool_choice or ToolChoice("auto", "auto")

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def to_request(self, app_state: AppState, cache_salt: str | None) -> GenerateRequest:
        """All but the prompt. `max_output_tokens` is a bound, so it need not fit the context."""
        at_most("top_logprobs", self.top_logprobs, app_state.config.request.max_top_n_tokens)
        request = self._v1_request([], app_state)
        request.sampling.top_logprobs = self.top_logprobs
        request.sampling.raw_logprobs = self.wants_logprobs
        return replace(
            request,
            max_new_tokens=self.max_output_tokens or app_state.defaults.max_new_tokens,
            keep_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            cache_salt=cache_salt,
            model=self.model,
        )

    def echoed(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        as_given = (
            *("instructions", "max_output_tokens", "max_tool_calls", "metadata", "store", "user"),
            *("parallel_tool_calls", "previous_response_id", "prompt_cache_key", "temperature"),
            *("safety_identifier", "top_logprobs", "truncation"),
        )
        return {name: getattr(self, name) for name in as_given} | {
            "background": False,
            "reasoning": self.reasoning.model_dump() | {"summary": None},
            "service_tier": "default",
            "text": {"format": self.text.format.echoed(), "verbosity": self.text.verbosity},
            "tool_choice": self.choice.given,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools],
            "top_p": 1.0 if self.top_p is None else self.top_p,
        }
