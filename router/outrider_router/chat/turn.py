"""One turn of a chat: its prompt, the grammar that it must follow, and how to read its answer."""

import json
import re
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

from outrider_router.chat import thinking
from outrider_router.chat.calls import CallParser
from outrider_router.chat.history import adapt_messages
from outrider_router.chat.template import ChatTemplate, Message
from outrider_router.chat.tool_formats import BARE_JSON, ToolFormat
from outrider_router.grammars.writing import (
    Part,
    choice_part,
    grammar_of,
    json_part,
    lark_part,
    quoted,
)

NO_TOOL = "no_tool"
_NO_TOOL = {
    "type": "function",
    "function": {"name": NO_TOOL, "description": "Answer in words; no function is needed."},
}
_TOOL_PROMPT = (
    "Choose the one of these functions that best answers the request, and reply only with "
    'its call, as JSON: {"name": the function\'s name, "parameters": its arguments}.'
)


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    required_tools: list[str] | None = None  # one of these must be called
    strict_tools: Set[str] = frozenset()  # their arguments must fit their schemas
    parallel_calls: bool = True
    tool_prompt: str | None = None
    answer_format: Part | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = field(default_factory=dict)


class PreparedTurn:
    """Making one may take long."""

    def __init__(self, turn: Turn, template: ChatTemplate) -> None:
        self._turn = turn
        self._tokens = template.added_tokens
        self._form = template.tool_format or BARE_JSON
        self._functions = {tool["function"]["name"]: tool["function"] for tool in turn.tools}
        # Such a model cannot be left to choose freely. It is first asked for a name alone.
        self.must_choose = bool(turn.tools) and not (template.tool_format or turn.required_tools)
        self.text = self._render(template)
        self._opens_thinking = self.text.rstrip().endswith(thinking.OPEN)
        if self.must_choose and self._opens_thinking:  # it thinks once, when it answers
            self.text, self._opens_thinking = f"{self.text}\n{thinking.CLOSE}\n\n", False
        self.is_forced = bool(turn.required_tools)
        self.grammar = self._choice_grammar() if self.must_choose else self._answer_grammar()
        markers = (thinking.OPEN, thinking.CLOSE, *(self._form.markers if turn.tools else ()))
        self.visible_ids = {self._tokens[m] for m in markers if m in self._tokens}

    @property
    def id_length(self) -> int | None:
        return 9 if self._form.nine_character_ids else None

    def splitter(self) -> thinking.ThinkingSplitter:
        return thinking.ThinkingSplitter(opened=self._opens_thinking)

    def call_parser(self) -> CallParser | None:
        if not self._functions:
            return None
        return CallParser(self._form, self._functions, parallel=self._turn.parallel_calls)

    def after_choice(self, answer: str) -> Turn:
        """The turn to take, given the answer to one that `must_choose`."""
        name = answer.removesuffix('"').rpartition('"')[2]
        if name in self._functions:
            return replace(self._turn, required_tools=[name])
        return replace(self._turn, tools=[])

    def _render(self, template: ChatTemplate) -> str:
        turn = self._turn
        messages = adapt_messages(template.content.with_markdown_images(turn.messages), template)
        tools, note = turn.tools, turn.tool_prompt
        if tools and template.tool_format is None:
            listing = json.dumps([*tools, *[_NO_TOOL] * self.must_choose], ensure_ascii=False)
            tools, note = [], f"{listing}\n{note or _TOOL_PROMPT}"
        if turn.tools and note:
            askers = [message for message in messages if message["role"] != "assistant"]
            (askers or messages)[-1]["content"] += f"\n---\n{note}"
        return template.render(
            messages,
            tools,
            turn.variables,
            add_generation_prompt=turn.add_generation_prompt,
            continue_final_message=turn.continue_final_message,
        )

    def _choice_grammar(self) -> str:
        names = (*self._functions, NO_TOOL)
        return grammar_of(choice_part([f'{{"name": "{name}"' for name in names]))

    def _answer_grammar(self) -> str:
        """Empty if the answer is free."""
        turn = self._turn
        if not turn.required_tools and turn.answer_format is None:
            return ""
        names = turn.required_tools or list(self._functions)
        parts = {f"tool{i}": _arguments_part(self._functions[name]) for i, name in enumerate(names)}
        options = [self._calls_rule(self._form, names)] if names else []
        if turn.answer_format is not None and not turn.required_tools:
            parts["answer"] = turn.answer_format
            options.append("@answer")
        return self._after_thinking(" | ".join(options), parts)

    def _calls_rule(self, form: ToolFormat, names: list[str]) -> str:
        heads = (self._literal(form.head.replace("NAME", name)) for name in names)
        either = " | ".join(f"{head} @tool{i}" for i, head in enumerate(heads))
        calls = call = f"({either}) {self._literal(form.tail)}"
        if form.separator is not None and self._turn.parallel_calls:
            calls += f" ({self._literal(form.separator)} {call})*"
        return f"{self._literal(form.start)} {calls} {self._literal(form.end)}"

    def _after_thinking(self, rule: str, parts: dict[str, Part]) -> str:
        """Thinking stays free where the prompt has opened it, or the caller has asked for it."""
        if thinking.CLOSE in self._tokens:
            thought = f"thought: /(?s:.*)/ {self._literal(thinking.CLOSE)}"
        else:
            thought = f"thought[lazy]: /(?s:.*)/ {quoted(thinking.CLOSE)}"
        lead = ""
        if self._opens_thinking:
            lead = r"thought /\n{0,2}/"
        elif self._turn.variables.get("enable_thinking") is True:
            lead = rf"({self._literal(thinking.OPEN)} thought /\n{{0,2}}/)?"
        source = f"start: {lead} ({rule})\n{thought}" if lead else f"start: {rule}"
        return grammar_of(lark_part(source), parts)

    def _literal(self, text: str) -> str:
        """In Lark, with each marker as the token that the model knows it by."""
        pieces = re.split(
            f"({'|'.join(map(re.escape, (*self._form.markers, thinking.OPEN, thinking.CLOSE)))})",
            text,
        )
        return " ".join(
            f"<[{self._tokens[piece]}]>" if index % 2 and piece in self._tokens else quoted(piece)
            for index, piece in enumerate(pieces)
            if piece
        )


def _arguments_part(function: dict[str, Any]) -> Part:
    schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    # JSON Schema allows other keys unless told not to, but a function that lists its own has
    # no use for them.
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    ):
        schema.setdefault("additionalProperties", False)
    return json_part(schema)
