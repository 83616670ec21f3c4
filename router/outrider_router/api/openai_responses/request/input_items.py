"""The items of a request's `input`.

`normalized` gives each the form in which the API lists it, which is also that of the output's
items. Only that form is stored and rendered.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, Tag, model_validator

from outrider_router.api.bodies import Body
from outrider_router.api.input_audio import InputAudio
from outrider_router.api.openai_responses.request import refusals
from outrider_router.api.openai_responses.request.tools import Tool
from outrider_router.api.openai_responses.request.unions import by_type
from outrider_router.api.tools.names import MAX_TOOLS

Item = dict[str, Any]


class TextPart(Body):
    """Text, from either side."""

    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _bare_url(value: Any) -> Any:
    return value.get("url") if isinstance(value, dict) else value


class ImagePart(Body):
    """Any `detail` but low leaves the size to the model's own processor."""

    type: Literal["input_image"]
    image_url: Annotated[str, BeforeValidator(_bare_url)]
    detail: Literal["auto", "low", "high", "original"] = "auto"

    unsupported: ClassVar = refusals.IN_IMAGES


class VideoPart(Body):
    """A video."""

    type: Literal["input_video"]
    video_url: Annotated[str, BeforeValidator(_bare_url)]


class AudioFormat(Body):
    """The file's content decides. Raw samples are not taken."""

    type: Literal["audio/wav", "audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg"]


class AudioPart(Body):
    """A recording, by its URL or in the form of Chat Completions."""

    type: Literal["input_audio"]
    audio_url: Annotated[str, BeforeValidator(_bare_url)] = ""
    input_audio: InputAudio | None = Field(default=None, exclude=True)
    format: AudioFormat | None = Field(default=None, exclude=True)

    unsupported: ClassVar = refusals.IN_AUDIO

    @model_validator(mode="after")
    def _as_url(self) -> Self:
        if self.input_audio:
            self.audio_url = self.input_audio.url
        if not self.audio_url:
            raise ValueError("must have an audio_url")
        return self


def _type_of_part(part: dict[str, Any]) -> str:
    kinds = {"image_url": "input_image", "video_url": "input_video", "audio_url": "input_audio"}
    return next((kind for key, kind in kinds.items() if key in part), "input_text")


_Part = Annotated[
    Annotated[TextPart, Tag("<input_text>")]
    | Annotated[TextPart, Tag("<output_text>")]
    | Annotated[TextPart, Tag("<text>")]
    | Annotated[TextPart, Tag("<refusal>")]
    | Annotated[ImagePart, Tag("<input_image>")]
    | Annotated[VideoPart, Tag("<input_video>")]
    | Annotated[AudioPart, Tag("<input_audio>")],
    *by_type(
        (
            "input_text",
            "input_image",
            "input_video",
            "input_audio",
            "output_text",
            "refusal",
            "text",
        ),
        _type_of_part,
    ),
]


def _text_as_parts(value: Any) -> Any:
    return [{"text": value}] if isinstance(value, str) else value


_Content = Annotated[list[_Part], BeforeValidator(_text_as_parts, str | list[_Part])]


def _input_parts(parts: list[_Part]) -> list[dict[str, Any]]:
    return [
        {"type": "input_text", "text": one.text} if isinstance(one, TextPart) else one.model_dump()
        for one in parts
    ]


class _Item(Body):
    id: str | None = Field(default=None, max_length=256)
    status: Literal["in_progress", "completed", "incomplete"] = "completed"

    def normalized(self) -> Item:
        return self.model_dump(exclude_none=True)


class Message(_Item):
    """A message of any role."""

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content
    phase: Literal["commentary", "final_answer"] | None = None

    unsupported: ClassVar = refusals.IN_MESSAGES

    def normalized(self) -> Item:
        parts = _input_parts(self.content)
        if self.role == "assistant":
            as_output = {"type": "output_text", "annotations": []}
            parts = [part | as_output if "text" in part else part for part in parts]
        return self.model_dump(exclude_none=True, exclude={"content"}) | {"content": parts}


class _Call(_Item):
    call_id: str
    name: str
    namespace: str | None = None

    unsupported: ClassVar = refusals.IN_CALLS


class FunctionCall(_Call):
    """A call that the model has made."""

    type: Literal["function_call"]
    arguments: str


class CustomToolCall(_Call):
    """A call of a custom tool that the model has made."""

    type: Literal["custom_tool_call"]
    input: str


class CallOutput(_Item):
    """What a call of either kind has returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: _Content

    unsupported: ClassVar = refusals.IN_CALLS

    def normalized(self) -> Item:
        parts = _input_parts(self.output)
        output = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
        return self.model_dump(exclude_none=True, exclude={"output"}) | {"output": output}


class SummaryText(Body):
    """Part of a summary of reasoning."""

    type: Literal["summary_text"] = "summary_text"
    text: str


class ReasoningText(Body):
    """Part of the reasoning itself."""

    type: Literal["reasoning_text", "text"] = "reasoning_text"
    text: str


class ReasoningItem(_Item):
    """The model's reasoning in an earlier response."""

    type: Literal["reasoning"]
    summary: list[SummaryText] = []  # noqa: RUF012
    content: list[ReasoningText] = []  # noqa: RUF012
    encrypted_content: str | None = None

    def normalized(self) -> Item:
        content = [{"type": "reasoning_text", "text": part.text} for part in self.content]
        return super().normalized() | {"content": content}


class AdditionalTools(_Item):
    """Tools that join the request's own from here on."""

    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class ItemReference(_Item):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"]
    id: str = Field(max_length=256)


InputItem = Annotated[
    Annotated[Message, Tag("<message>")]
    | Annotated[FunctionCall, Tag("<function_call>")]
    | Annotated[CallOutput, Tag("<function_call_output>")]
    | Annotated[CustomToolCall, Tag("<custom_tool_call>")]
    | Annotated[CallOutput, Tag("<custom_tool_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[AdditionalTools, Tag("<additional_tools>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    *by_type(
        (
            *("message", "function_call", "function_call_output", "custom_tool_call"),
            *("custom_tool_call_output", "reasoning", "additional_tools", "item_reference"),
        ),
        lambda item: "item_reference" if item.keys() - {"type"} == {"id"} else "message",
    ),
]
