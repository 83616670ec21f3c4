"""The messages of a chat request, and their content parts."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.input_audio import InputAudio
from outrider_router.api.openai import field_tables
from outrider_router.api.tools.custom_input import as_arguments
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.media.markers import mark_url


def _url_as_object(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _text_as_part(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


class ImageUrl(Body):
    """Any `detail` but low leaves the size to the model's own processor."""

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def to_text(self) -> str:
        return mark_url(self.url, low_detail=self.detail == "low")


class MediaUrl(Body):
    """Of a video or a recording."""

    url: str


_OptionalMediaUrl = Annotated[MediaUrl | None, BeforeValidator(_url_as_object, MediaUrl | str)]


class ContentPart(Body):
    """It is known by the key that it has, since clients name the types differently."""

    type: str | None = None
    text: str | None = Field(default=None, validation_alias=AliasChoices("text", "refusal"))
    thinking: str | None = Field(
        default=None, validation_alias=AliasChoices("thinking", "reasoning")
    )
    image_url: Annotated[ImageUrl | None, BeforeValidator(_url_as_object, ImageUrl | str)] = None
    video_url: _OptionalMediaUrl = None
    audio_url: _OptionalMediaUrl = None
    input_audio: InputAudio | None = None

    unsupported: ClassVar = field_tables.REFUSED_IN_PARTS

    def to_text(self) -> str:
        texts = [self.text or "", self.image_url.to_text() if self.image_url else ""]
        sources = (("video", self.video_url), ("audio", self.audio_url or self.input_audio))
        return "".join(texts + [mark_url(one.url, modality=kind) for kind, one in sources if one])


def _known_parts(parts: list[ContentPart]) -> list[ContentPart]:
    for index, part in enumerate(parts):
        media = part.image_url or part.video_url or part.audio_url or part.input_audio
        if part.text is None and part.thinking is None and not media:
            raise ValueError(
                f"part {index}: "
                'only parts like {"type": "text", "text": "..."} and '
                '{"type": "image_url", "image_url": {"url": "..."}} are supported, '
                "and likewise video_url, audio_url and input_audio"
            )
    return parts


_Part = Annotated[ContentPart, BeforeValidator(_text_as_part, ContentPart | str)]
_Content = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[list[_Part], AfterValidator(_known_parts), Tag("<parts>")],
    Discriminator(lambda content: "<parts>" if isinstance(content, list) else "<text>"),
]


class CalledFunction(Body):
    """A call in the history."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class CustomCall(Body):
    """A custom tool's call in the history."""

    name: str
    input: str = ""


class ToolCall(Body):
    """A call in the history, with the id that its result has."""

    id: str = ""
    type: str = "function"
    function: CalledFunction | None = None
    custom: CustomCall | None = None

    @model_validator(mode="after")
    def _has_a_call(self) -> Self:
        if not (self.function or self.custom):
            raise field_error("custom" if self.type == "custom" else "function", "Field required")
        return self

    def for_template(self) -> dict[str, Any]:
        if self.custom:
            function = {"name": self.custom.name, "arguments": as_arguments(self.custom.input)}
            return {"id": self.id, "function": function}
        return self.model_dump(include={"id", "function"})


class Message(Body):
    """One message, of any role."""

    role: str = Field(min_length=1, examples=["user"])
    content: _Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=256)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None

    unsupported: ClassVar = field_tables.REFUSED_IN_MESSAGES

    def for_template(self, unnamed_call_id: str) -> dict[str, Any]:
        """Templates test for keys, so only those that say something are there."""
        parts = self.content if isinstance(self.content, list) else []
        text = self.content if isinstance(self.content, str) else ""
        text += "".join(part.to_text() for part in parts) + (self.refusal or "")
        reasoning = "".join(part.thinking or "" for part in parts)
        reasoning = self.reasoning or self.reasoning_content or reasoning
        calls = [call.for_template() for call in self.tool_calls]
        if self.function_call and not calls:  # some clients repeat a call in both forms
            calls = [{"id": unnamed_call_id, "function": self.function_call.model_dump()}]
        answered = self.tool_call_id or (unnamed_call_id if self.role == "function" else None)
        fields = {
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_calls": calls,
            "tool_call_id": answered,
        }
        return {"role": self.role, "content": text} | {k: v for k, v in fields.items() if v}


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A `function_call` and the `function` message after it get an id, as templates need one."""
    rendered, call_count = [], 0
    for index, message in enumerate(messages):
        if message.content is None and message.role not in ("assistant", "tool", "function"):
            raise InvalidRequestError(f"messages.{index}.content: Field required")
        call_count += message.function_call is not None
        rendered.append(message.for_template(f"call{call_count:05}"))
    return rendered
