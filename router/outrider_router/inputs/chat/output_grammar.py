"""The grammar of a chat's output: reasoning, then tool calls, structured output or free text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from outrider_router.inputs.structured_output.grammar import (
    Subgrammar,
    from_lark,
    quoted,
    serialize_grammar,
)
from outrider_router.outputs.reasoning_parser import THINK_END, THINK_START
from outrider_router.outputs.tool_formats import ToolFormat

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \t\r\n]{0,20}/"
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
# With no start token the model is not steered into one spelling of a call, so its usual ones pass.
_BARE_HEAD = (
    r'_ "{" _ (/"type"/ _ ":" _ /"function"/ _ "," _)? /"name"/ _ ":" _ NAME _ "," _ '
    r'/"(parameters|arguments)"/ _ ":" _'
)


@dataclass(frozen=True)
class OutputGrammar:
    """Builds grammars for one prompt. `arguments` has a subgrammar for each callable tool."""

    tool_format: ToolFormat
    added_tokens: Mapping[str, int]
    parallel_calls: bool
    starts_in_reasoning: bool  # the prompt has opened the reasoning block
    reasoning_requested: bool

    def calls_or_format(self, arguments: Mapping[str, Subgrammar], text: Subgrammar | None) -> str:
        """Reasoning stays free where the prompt has opened it, or the caller has asked for it."""
        parts = _numbered(arguments)
        options = [self._calls(list(arguments))] if arguments else []
        if text is not None:
            parts["answer"] = text
            options.append("@answer")
        rule = " | ".join(options)
        if self.starts_in_reasoning:
            lead = r"reasoning /\n{0,2}/"
        elif self.reasoning_requested:
            lead = rf"({self._literal(THINK_START)} reasoning /\n{{0,2}}/)?"
        else:
            return serialize_grammar(from_lark(f"start: {rule}"), parts)
        rules = [f"start: {lead} ({rule})", *self._up_to("reasoning", THINK_END)]
        return serialize_grammar(from_lark("\n".join(rules)), parts)

    def text_or_calls(self, arguments: Mapping[str, Subgrammar]) -> str:
        """Any reasoning and any text, but whatever `ToolParser` would read as a call is one."""
        names = list(arguments)
        start_token = self.tool_format.start_token
        rules = self._marked_calls(names, start_token) if start_token else self._bare_calls(names)
        rules += self._up_to("reasoning", THINK_END)
        rules.append(rf"TEXT: {_ANY} & ~(/\s*/ {quoted(THINK_START)} {_ANY})")
        if self.starts_in_reasoning:
            rules.append("start: reasoning answer")
        else:
            rules.append("start: (opening reasoning)? answer")
            opening = "opening: spelled_opening"
            if THINK_START in self.added_tokens:
                opening += f" | {_SPACE} {self._literal(THINK_START)}"
            rules += [opening, rf"spelled_opening[lazy]: /\s*/ {quoted(THINK_START)}"]
        return serialize_grammar(from_lark("\n".join(rules)), _numbered(arguments))

    def _marked_calls(self, names: list[str], start_token: str) -> list[str]:
        return [
            f"answer: TEXT | preamble {self._calls(names, without=start_token)}",
            *self._up_to("preamble", start_token, text="TEXT"),
        ]

    def _bare_calls(self, names: list[str]) -> list[str]:
        """Prose is any text but JSON that names a tool, which has to be a call."""
        quoted_names = [quoted(f'"{name}"') for name in names]
        tag = f"<[{self.added_tokens[_PYTHON_TAG]}]>? " if _PYTHON_TAG in self.added_tokens else ""
        calls = " | ".join(f"HEAD{i} @tool{i}" for i in range(len(names)))
        head = _BARE_HEAD.replace("_", _SPACE)
        return [
            f'answer: {tag}(PROSE | ({calls}) {_SPACE} "}}")',
            *(f"HEAD{i}: {head.replace('NAME', name)}" for i, name in enumerate(quoted_names)),
            rf'PROSE: TEXT & ~(/\s*\[?\s*\{{/ {_ANY} /"name"\s*:\s*/ NAMES {_ANY})',
            f"NAMES: {' | '.join(quoted_names)}",
        ]

    def _calls(self, names: list[str], without: str = "") -> str:
        """`without` is a start of the calls that another rule has matched."""
        tool_format = self.tool_format

        def call(before: str) -> str:
            heads = (tool_format.head.replace("NAME", name).removeprefix(before) for name in names)
            either = " | ".join(f"{self._literal(one)} @tool{i}" for i, one in enumerate(heads))
            return f"({either}) {self._literal(tool_format.tail)}"

        calls = call(without)
        if tool_format.separator is not None and self.parallel_calls:
            calls += f" ({self._literal(tool_format.separator)} {call('')})*"
        start = tool_format.start.removeprefix(without)
        return f"{self._literal(start)} {calls} {self._literal(tool_format.end)}"

    def _up_to(self, rule: str, marker: str, text: str = _ANY) -> list[str]:
        """Text up to the first `marker`, whether that is its token or is spelled out."""
        as_token = f" | {text} {self._literal(marker)}" if marker in self.added_tokens else ""
        return [
            f"{rule}: spelled_{rule}{as_token}",
            f"spelled_{rule}[lazy]: {text} {quoted(marker)}",
        ]

    def _literal(self, text: str) -> str:
        """In Lark, with each marker as the token that the model knows it by."""
        markers = (*self.tool_format.markers, THINK_START, THINK_END)
        tokens = self.added_tokens
        return " ".join(
            f"<[{tokens[piece]}]>" if index % 2 and piece in tokens else quoted(piece)
            for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, markers))})", text))
            if piece
        )


def _numbered(arguments: Mapping[str, Subgrammar]) -> dict[str, Subgrammar]:
    return {f"tool{i}": part for i, part in enumerate(arguments.values())}
