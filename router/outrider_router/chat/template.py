"""A model's chat template, and what it tells of the model's habits."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from outrider_router.chat.content import ContentForm, ImageMarks, Message
from outrider_router.chat.tool_formats import detect_format
from outrider_router.errors import StartupError, TemplateError
from outrider_router.text.tokenizer import ModelTokenizer, read_config

__all__ = ["ChatTemplate", "Message"]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        folder: Path,
        override: Path | None,
        marks: ImageMarks | None = None,
        no_vision_reason: str = "",
    ) -> None:
        """`override` is a tokenizer config whose template replaces the model's."""
        self._pretrained = tokenizer.pretrained
        self._sources = _find_sources(self._pretrained.chat_template, folder, override)
        self.tool_format = detect_format(self._source(with_tools=True) or "")
        self.writes_calls = "tool_calls" in (self._source(with_tools=True) or "")
        self.knows_developer = "developer" in (self._source(with_tools=False) or "")
        self.added_tokens: dict[str, int] = self._pretrained.get_added_vocab()
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        probe = partial(self._apply, tools=[], variables={})
        self.content = ContentForm(probe, marks, no_vision_reason)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        **options: bool,
    ) -> str:
        """This may take long, and may be called from any thread."""

        def apply(ready: list[Message], tools: Any, variables: Any) -> str:
            return self._apply(ready, tools, variables, **options)

        return self.content.render(messages, apply, tools, variables)

    def _apply(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        **options: bool,
    ) -> str:
        source = self._source(with_tools=bool(tools))
        if source is None:
            raise TemplateError("this model has no chat template; use a completion route")
        if reserved := self._reserved & variables.keys():
            raise TemplateError(f"chat_template_kwargs may not set {min(reserved)}")
        try:
            text: str = self._pretrained.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                tokenize=False,
                **options,
                **variables,
            )
        except Exception as error:  # a template is a program, and the messages are its input
            raise TemplateError(f"the chat template refused the messages: {error}") from error
        return text

    def _source(self, *, with_tools: bool) -> str | None:
        return (with_tools and self._sources.get("tool_use")) or self._sources.get("default")


def _find_sources(own: Any, folder: Path, override: Path | None) -> dict[str, str]:
    def template_in(path: Path) -> Any:
        return read_config(path).get("chat_template")

    if override is not None:
        if not (found := template_in(override)):
            raise StartupError(f"{override} has no chat_template")
    else:
        found = (
            template_in(folder / "chat_template.json")
            or own
            or template_in(folder / "processor_config.json")
        )
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found or {})
