"""Gives a template the messages' content in the form that it reads: a string, or parts."""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from outrider_router.errors import InvalidRequestError, TemplateError
from outrider_router.inputs.media import markers

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

_PROBE = "outrider probe"
_ESCAPE = secrets.token_hex(16)


class Placeholders(NamedTuple):
    """What stands for a media item in a prompt: see `MediaLayout`."""

    placeholder: str
    framed: str


class ContentFormat:
    """Detects whether a chat template reads strings or content parts, and passes it those."""

    def __init__(
        self, probe: Render, media: Mapping[str, Placeholders] | None, no_vision_reason: str
    ) -> None:
        """`media` has the modalities that the model takes."""
        self._probe = probe
        self._media = media or {}
        self._no_vision_reason = no_vision_reason

    def with_markdown_images(self, messages: list[Message]) -> list[Message]:
        """Only a user's: what a tool or the model has written must not make the server fetch."""
        return [
            m | {"content": markers.from_markdown(m["content"], needs_scheme=True)}
            if "image" in self._media and m["role"] == "user"
            else m
            for m in messages
        ]

    def render(self, messages: list[Message], render: Callable[..., str], *more: Any) -> str:
        """The markers come back at the places where the template has put them.

        `render` gets `more` too, which is whatever else the template may write.
        """
        items = [item for m in messages for item in markers.split(m["content"])[1]]
        if not items:
            ready = [_with_content(m, self._text_content) for m in messages]
            return render(ready, *more)
        # A template may move one modality before another, but keeps the order within each.
        by_placeholder: dict[str, list[str]] = {}
        for item in items:
            if (modality := markers.modality_of(item)) not in self._media:
                causes = [markers.refusal(modality), self._no_vision_reason]
                raise InvalidRequestError(": ".join(filter(None, causes)))
            by_placeholder.setdefault(self._media[modality].placeholder, []).append(item)
        escapes = {one: f"{_ESCAPE}{index}" for index, one in enumerate(by_placeholder)}
        ready = [_with_content(m, self._with_media) for m in _escaped(messages, escapes)]
        text = render(ready, *_escaped(more, escapes))
        pieces = re.split(f"({'|'.join(map(re.escape, by_placeholder))})", text)
        segments, written = pieces[::2], pieces[1::2]
        for placeholder, own in by_placeholder.items():
            if (count := written.count(placeholder)) != len(own):
                modality = markers.modality_of(own[0])
                raise TemplateError(
                    f"the messages have {len(own)} {modality} parts, and the chat template wrote "
                    f"{placeholder} {count} times; it may allow them only in a user's, and "
                    "a message that is continued cannot end in one"
                )
            segments = [segment.replace(escapes[placeholder], placeholder) for segment in segments]
        return markers.join(segments, [markers.mark(by_placeholder[one].pop(0)) for one in written])

    def _text_content(self, text: str) -> Any:
        return [_text_part(text)] if self._reads_only_parts else text

    def _with_media(self, text: str) -> Any:
        segments, items = markers.split(text)
        modalities = list(map(markers.modality_of, items))
        if self._rendered_modalities.isdisjoint(modalities):
            framed = [self._media[modality].framed for modality in modalities]
            return self._text_content(markers.join(segments, framed))
        parts = [_text_part(segments[0])]
        for modality, segment in zip(modalities, segments[1:], strict=True):
            if modality in self._rendered_modalities:
                parts += [_media_part(modality), _text_part(segment)]
            else:
                parts.append(_text_part(self._media[modality].framed + segment))
        return [part for part in parts if part.get("text") != ""]

    @cached_property
    def _reads_only_parts(self) -> bool:
        parts = [_text_part(_PROBE)]
        return _PROBE not in self._output_for(_PROBE) and _PROBE in self._output_for(parts)

    @cached_property
    def _rendered_modalities(self) -> set[str]:
        return {
            modality
            for modality, (placeholder, _) in self._media.items()
            if self._output_for([_media_part(modality), _text_part(_PROBE)]).count(placeholder) == 1
        }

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


def _escaped(value: Any, escapes: dict[str, str]) -> Any:
    match value:
        case str():
            for placeholder, escape in escapes.items():
                value = value.replace(placeholder, escape)
        case list() | tuple():
            return [_escaped(item, escapes) for item in value]
        case dict():
            return dict(_escaped(list(value.items()), escapes))
    return value


def _media_part(modality: str) -> dict[str, str]:
    """Some templates know a part by its type, and some by its key."""
    return {"type": modality, modality: ""}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
