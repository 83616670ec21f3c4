"""A model's chat template, and the formats in which the model writes calls and reasoning."""

import inspect
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Self

from outrider_router.errors import TemplateError
from outrider_router.inputs.chat.content import ContentFormat, Message, Placeholders
from outrider_router.inputs.chat.conversation.probe import Probes
from outrider_router.inputs.chat.detection.chooser import FormatChooser
from outrider_router.inputs.chat.template_files import find_sources
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.formats.response_template import from_response_template


class ChatTemplate:
    """Renders messages and tools to a prompt, with transformers' `apply_chat_template`."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        folder: Path,
        override: Path | None,
        placeholders: dict[str, Placeholders] | None = None,
        no_vision_reason: str = "",
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """`override` is a tokenizer config whose template replaces the model's."""
        self._pretrained = tokenizer.pretrained
        self._placeholders, self._no_vision_reason = placeholders, no_vision_reason
        self.added_tokens: dict[str, int] = self._pretrained.get_added_vocab()
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        self._chooser = FormatChooser(
            self.added_tokens,
            tokenizer.eos_ids,
            tool_call_parser,
            reasoning_parser,
            from_response_template(getattr(self._pretrained, "response_template", None)),
        )
        self._use(find_sources(self._pretrained, folder, override))

    def with_source(self, source: str) -> Self:
        """Another template, for the same model. This runs it, and so may take long."""
        other = copy(self)
        other._use({"default": source})
        return other

    def _use(self, sources: dict[str, str]) -> None:
        self._sources = sources
        probe = partial(self._apply, tools=[], variables={})
        self.content = ContentFormat(probe, self._placeholders, self._no_vision_reason)
        self.probes = Probes(self.render)
        self.formats = self._chooser.choose(self.render, self._source(with_tools=True) or "")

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
            raise TemplateError(
                "this model has no chat template; send text in place of messages, "
                "or give the server one with --tokenizer-config-path"
            )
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
