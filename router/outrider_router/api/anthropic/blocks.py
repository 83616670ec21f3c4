"""The content blocks of a request, and the text that the model reads for each."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from outrider_router.api.anthropic.signatures import thinking_in
from outrider_router.api.bodies import Body, Unsupported, field_error
from outrider_router.inputs.media.markers import mark_url

BY_TYPE = Field(discriminator="type")
_NO_CITATIONS = {"citations": Unsupported("answers have no citations", ({}, {"enabled": False}))}
_NO_TOOLSETS = {"toolset_name": Unsupported("there are no toolsets")}


def only(*types: str) -> BeforeValidator:
    """Refuses an object of any other `type`, by name."""

    def check(value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and kind not in types:
            raise ValueError(
                f"the type {kind[:64]!r} is not supported here, only {', '.join(types)}"
            )
        return value

    return BeforeValidator(check)


def or_string(block: Any) -> BeforeValidator:
    """For a list of `block`, where a string stands for one text block."""

    def listed(value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    return BeforeValidator(listed, str | list[block])


class Block(Body):
    """The base of the blocks that the model reads as text."""

    def to_text(self) -> str:
        """Images are marked in it."""
        raise NotImplementedError


def joined(blocks: Sequence[Block]) -> str:
    """With a blank line between two texts. A template spaces images as its model expects."""
    texts = [(text, isinstance(one, ImageBlock)) for one in blocks if (text := one.to_text())]
    return "".join(
        text if is_image or follows_image else f"\n\n{text}"
        for (_, follows_image), (text, is_image) in pairwise([("", True), *texts])
    )


class TextBlock(Block):
    """Plain text."""

    type: Literal["text"]
    text: str

    def to_text(self) -> str:
        return self.text


Texts = Annotated[list[Annotated[TextBlock, only("text")]], or_string(TextBlock)]


class Base64Source(Body):
    """An image's file."""

    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[\w.+-]{1,32}$")
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    """Where to fetch an image."""

    type: Literal["url"]
    url: str


class ImageBlock(Block):
    """An image."""

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE, only("base64", "url")]

    unsupported: ClassVar = {
        "transformations": Unsupported(
            "images are resized as the model's own files say", ({}, {"oversized_image": "downsize"})
        )
    }

    def to_text(self) -> str:
        return mark_url(self.source.url)


class TextSource(Body):
    """A document's plain text."""

    type: Literal["text"]
    data: str


_TextOrImage = Annotated[TextBlock | ImageBlock, BY_TYPE, only("text", "image")]


class ContentSource(Body):
    """A document's blocks."""

    type: Literal["content"]
    content: Annotated[list[_TextOrImage], or_string(_TextOrImage)]


def _no_pdf(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") in ("base64", "url"):
        raise ValueError("PDF documents are not supported; send their text, or pages as images")
    return source


def _tagged(tag: str, text: str, **labels: str) -> str:
    head = "".join(f"<{name}>{label}</{name}>\n" for name, label in labels.items() if label)
    return f"<{tag}>\n{head}{text}\n</{tag}>"


class DocumentBlock(Block):
    """A document of text and images."""

    type: Literal["document"]
    source: Annotated[
        TextSource | ContentSource, BY_TYPE, only("text", "content"), BeforeValidator(_no_pdf)
    ]
    title: str = ""
    context: str = ""

    unsupported: ClassVar = _NO_CITATIONS

    def to_text(self) -> str:
        source = self.source
        text = source.data if isinstance(source, TextSource) else joined(source.content)
        return _tagged("document", text, title=self.title, context=self.context)


class SearchResultBlock(Block):
    """A passage that the client has retrieved."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    unsupported: ClassVar = _NO_CITATIONS

    def to_text(self) -> str:
        return _tagged("search_result", joined(self.content), title=self.title, source=self.source)


class ToolReferenceBlock(Block):
    """Loads a tool that has `defer_loading`. A client's tool search returns these."""

    type: Literal["tool_reference"]
    tool_name: str

    def to_text(self) -> str:
        return f"The tool {self.tool_name} is now available."


_InResult = Annotated[
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock,
    BY_TYPE,
    only("text", "image", "document", "search_result", "tool_reference"),
]


class ToolResultBlock(Block):
    """What a call has returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_InResult], or_string(_InResult)] = []  # noqa: RUF012
    is_error: bool = False
    status: Literal["completed", "failed"] | None = None

    unsupported: ClassVar = _NO_TOOLSETS

    def to_text(self) -> str:
        """Chat templates have no field for a failure."""
        has_failed = self.is_error or self.status == "failed"
        return ("Error: " if has_failed else "") + joined(self.content)


class ToolUseBlock(Body):
    """A call in the history."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}  # noqa: RUF012

    unsupported: ClassVar = _NO_TOOLSETS


class ThinkingBlock(Body):
    """Reasoning in the history."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _restore_omitted(self) -> Self:
        try:
            self.thinking = self.thinking or thinking_in(self.signature)
        except ValueError:
            raise field_error("signature", "is damaged; send it back as it came") from None
        return self


class RedactedThinkingBlock(Body):
    """Reasoning that only Anthropic can decrypt. The model does not see it."""

    type: Literal["redacted_thinking"]


class ChangedTool(Body):
    """Names an entry of `tools`."""

    type: Literal["tool_reference"]
    name: str


class ToolChangeBlock(Body):
    """Offers or withdraws a tool in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ChangedTool, only("tool_reference")]


UserBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolResultBlock,
    BY_TYPE,
    only("text", "image", "document", "search_result", "tool_result"),
]
AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock,
    BY_TYPE,
    only("text", "thinking", "redacted_thinking", "tool_use"),
]
SystemBlock = Annotated[
    TextBlock | ToolChangeBlock, BY_TYPE, only("text", "tool_addition", "tool_removal")
]
