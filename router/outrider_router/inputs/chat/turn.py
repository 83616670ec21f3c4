"""One turn of a chat: its prompt, the grammar that it must follow, and how to read its answer."""

import json
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.answer_grammar import AnswerGrammar
from outrider_router.inputs.chat.history import adapt_messages
from outrider_router.inputs.chat.strict_calls import FirstCallFinder, ValidatingToolParser
from outrider_router.inputs.chat.template import ChatTemplate, Message
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.structured_output.grammar import (
    Subgrammar,
    from_choices,
    serialize_grammar,
)
from outrider_router.inputs.structured_output.schemas.keywords import Budget
from outrider_router.inputs.structured_output.tool_arguments import (
    ANY_ARGUMENTS,
    arguments_grammar,
    outline_grammar,
)
from outrider_router.outputs import reasoning_parser as thinking
from outrider_router.outputs.tool_formats import BARE_JSON
from outrider_router.outputs.tool_parser import ToolParser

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
    answer_format: Subgrammar | None = None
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
        self._is_free = not (self.must_choose or self.is_forced) and turn.answer_format is None
        self._budget = Budget()
        self._strict = {
            name: arguments_grammar(function, self._budget, strict=True)
            for name, function in self._functions.items()
            if name in turn.strict_tools
        }
        self._fallback_grammar = ""
        self.grammar = self._choice_grammar() if self.must_choose else self._answer_grammar()
        markers = (thinking.OPEN, thinking.CLOSE, *(self._form.markers if turn.tools else ()))
        self.visible_ids = {self._tokens[m] for m in markers if m in self._tokens}

    @property
    def id_length(self) -> int | None:
        return 9 if self._form.nine_character_ids else None

    def splitter(self) -> thinking.ReasoningParser:
        return thinking.ReasoningParser(opened=self._opens_thinking)

    def tool_parser(self) -> ToolParser | None:
        if not self._functions:
            return None
        parallel = self._turn.parallel_calls
        # An answer in the caller's format could also read as a call.
        unconstrained = not self.grammar or not (self._is_free or self.is_forced)
        if self._strict and unconstrained:
            return ValidatingToolParser(
                self._form, self._functions, self._strict, parallel=parallel
            )
        return ToolParser(self._form, self._functions, parallel=parallel)

    def call_splitter(self) -> FirstCallFinder | None:
        """One for each choice, if stop strings have to spare its calls."""
        if not self._strict:
            return None
        parser = ToolParser(self._form, self._functions, parallel=True)
        return FirstCallFinder(self.splitter(), parser)

    async def loosen_grammar(self, checker: GrammarChecker) -> None:
        """Gives up the parts of `grammar` that cannot be compiled and can be done without."""
        if self._is_free and not checker.enabled:
            self.grammar = ""  # strict calls are validated instead
        elif self._fallback_grammar:
            try:
                await checker.check(self.grammar)
            except InvalidRequestError:
                self.grammar = self._fallback_grammar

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
        return serialize_grammar(from_choices([f'{{"name": "{name}"' for name in names]))

    def _answer_grammar(self) -> str:
        """Empty if nothing in the answer is constrained."""
        turn = self._turn
        writer = AnswerGrammar(
            self._form,
            self._tokens,
            parallel_calls=turn.parallel_calls,
            opens_thinking=self._opens_thinking,
            asks_for_thinking=turn.variables.get("enable_thinking") is True,
        )
        if self._is_free:
            if not self._strict:
                return ""
            return writer.text_or_calls(
                dict.fromkeys(self._functions, ANY_ARGUMENTS) | self._strict
            )
        answer = None if self.is_forced else turn.answer_format
        parts, outlines = {}, {}
        for name in turn.required_tools or self._functions:
            function, strict = self._functions[name], self._strict.get(name)
            parts[name] = strict or arguments_grammar(function, self._budget, strict=False)
            outlines[name] = strict or outline_grammar(function)
        if outlines != parts:
            self._fallback_grammar = writer.calls_or_format(outlines, answer)
        return writer.calls_or_format(parts, answer)
