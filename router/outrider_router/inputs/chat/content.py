"""Gives a template the messages' content in the form that it reads: a string, or parts."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from outrider_router.errors import InvalidRequestError, TemplateError
from outrider_router.inputs.media import image_markers

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

_PROBE = "outrider probe"
_ESCAPE = secrets.token_hex(16)


class ImagePlaceholders(NamedTuple):
    """What stands for an image in a prompt: see `ImageLayout`."""

    placeholder: str
    framed: str


class ContentFormat:
    """Detects whether a chat template reads strings or content parts, and passes it those."""

    def __init__(
        self, probe: Render, images: ImagePlaceholders | None, no_vision_reason: str
    ) -> None:
        self._probe = probe
        self._images = images
        self._refusal = ": ".join(filter(None, ["this model takes no images", no_vision_reason]))

    def with_markdown_images(self, messages: list[Message]) -> list[Message]:
        """Only a user's: what a tool or the model has written must not make the server fetch."""
        return [
            m | {"content": image_markers.from_markdown(m["content"], needs_scheme=True)}
            if self._images and m["role"] == "user"
            else m
            for m in messages
        ]

    def render(self, messages: list[Message], render: Callable[..., str], *more: Any) -> str:
        """The image markers come back at the places where the template has put them.

        `render` gets `more` too, which is whatever else the template may write.
        """
        urls = [url for m in messages for url in image_markers.split(m["content"])[1]]
        if not urls:
            ready = [_with_content(m, self._text_content) for m in messages]
            return render(ready, *more)
        if self._images is None:
            raise InvalidRequestError(self._refusal)
        placeholder = self._images.placeholder
        with_images = partial(self._with_images, images=self._images)
        ready = [_with_content(m, with_images) for m in _escaped(messages, placeholder)]
        text = render(ready, *_escaped(more, placeholder))
        segments = [segment.replace(_ESCAPE, placeholder) for segment in text.split(placeholder)]
        if len(segments) != 1 + len(urls):
            raise TemplateError(
                f"the messages have {len(urls)} images, and the chat template wrote "
                f"{placeholder} {len(segments) - 1} times; it may allow them only in a user's, and "
                "a message that is continued cannot end in one"
            )
        return image_markers.join(segments, list(map(image_markers.mark_url, urls)))

    def _text_content(self, text: str) -> Any:
        return [_text_part(text)] if self._reads_only_parts else text

    def _with_images(self, text: str, images: ImagePlaceholders) -> Any:
        segments = image_markers.split(text)[0]
        if len(segments) == 1 or not self._renders_images:
            return self._text_content(images.framed.join(segments))
        parts = [part for segment in segments for part in ({"type": "image"}, _text_part(segment))]
        return [part for part in parts[1:] if part.get("text") != ""]

    @cached_property
    def _reads_only_parts(self) -> bool:
        parts = [_text_part(_PROBE)]
        return _PROBE not in self._output_for(_PROBE) and _PROBE in self._output_for(parts)

    @cached_property
    def _renders_images(self) -> bool:
        rendered = self._output_for([{"type": "image"}, _text_part(_PROBE)])
        return self._images is not None and rendered.count(self._images.placeholder) == 1

    def _output_for(self, content: Any) -> str:
        with suppress(TemplateError):
            return self._probe([{"role": "user", "content": content}])
        return ""


def _with_content(message: Message, convert: Callable[[str], Any]) -> Message:
    """A message's `leading_parts`, such as its thinking, go before its text."""
    ready = dict(message)
    content = convert(message["content"])
    if parts := ready.pop("leading_parts", None):
        rest = [_text_part(content)] if content and isinstance(content, str) else content
        content = [*parts, *(rest or ())]
    return ready | {"content": content}


def _escaped(value: Any, placeholder: str) -> Any:
    match value:
        case str():
            return value.replace(placeholder, _ESCAPE)
        case list() | tuple():
            return [_escaped(item, placeholder) for item in value]
        case dict():
            return dict(_escaped(list(value.items()), placeholder))
    return value


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
