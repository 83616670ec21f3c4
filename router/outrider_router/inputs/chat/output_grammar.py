"""The grammar of a chat's output: reasoning, then tool calls, structured output or free text."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass

from outrider_router.inputs.json_schema.keywords import Budget
from outrider_router.inputs.structured_output.argument_rules import Arguments, arguments_rule
from outrider_router.inputs.structured_output.grammar import Subgrammar, quoted
from outrider_router.inputs.structured_output.lark import ANY_TEXT, LarkWriter, either, plain
from outrider_router.outputs.formats.description import (
    ReasoningFormat,
    Section,
    TaggedArguments,
    ToolFormat,
)

_SPACE = r"/[ \t\r\n]{0,20}/"
_NEWLINES = r'"\n"? "\n"?'
_PLACEHOLDER = re.compile("(NAME|INDEX)")
# With no start token the model is not steered into one spelling of a call, so its usual ones pass.
_BARE_JSON_HEAD = (
    r'_ "{" _ (/"type"/ _ ":" _ /"function"/ _ "," _)? /"name"/ _ ":" _ NAME _ "," _ '
    r'/"(parameters|arguments)"/ _ ":" _'
).replace("_", _SPACE)


@dataclass(frozen=True)
class TurnFormat:
    """How the model writes the rest of its turn, after one prompt."""

    tools: ToolFormat
    reasoning: ReasoningFormat
    added_tokens: Mapping[str, int]
    section: Section
    thinks: bool  # it is a reasoning model, and the request has not turned that off
    parallel_calls: bool
    end_of_turn_ids: Set[int] = frozenset()  # beside the EOS tokens, which any grammar allows

    @property
    def may_open_reasoning(self) -> bool:
        return self.thinks and self.section is Section.START

    def new_writer(self) -> LarkWriter:
        markers, tokens = (*self.tools.markers, *self.reasoning.markers), self.added_tokens
        return LarkWriter({marker: tokens[marker] for marker in markers if marker in tokens})


class OutputGrammar:
    """Builds one grammar, for calls of the functions in `arguments`. Reasoning stays free."""

    def __init__(self, turn: TurnFormat, arguments: Mapping[str, Arguments]) -> None:
        self._turn = turn
        self._writer, budget = turn.new_writer(), Budget()
        self._arguments: dict[str, str] = {}
        self.enforced: set[str] = set()  # the functions whose schemas it enforces in full
        for name, one in arguments.items():
            rule, is_exact = arguments_rule(turn.tools.arguments, self._writer, one, budget)
            self._arguments[name] = rule
            self.enforced |= {name} if is_exact else set()

    def calls_or_format(self, answer_format: Subgrammar | None) -> str:
        writer, turn, options = self._writer, self._turn, []
        if self._arguments:
            lead = _NEWLINES if self._is_in_lines and not self._is_after_reasoning else ""
            if turn.reasoning.channels and turn.section is Section.ANSWER:
                lead = writer.literal(turn.reasoning.end)  # of the message that is continued
            before, after = self._wrapper()
            options.append(f"{lead} {before} {self._calls()} {after}")
        if answer_format is not None:
            answer = writer.subgrammar(answer_format)
            options.append(
                f"{self._answer_start()} {answer} {writer.literal(turn.reasoning.answer_end)}"
            )
        opening = f"{self._gap} {writer.literal(turn.reasoning.start)}"
        return self._after_reasoning(opening, self._gap, either(options))

    def text_or_calls(self) -> str:
        """Any text, but whatever the parser would read as a call is one."""
        writer, turn = self._writer, self._turn
        if turn.reasoning.channels:
            return self._after_reasoning(writer.literal(turn.reasoning.start), "", self._messages())
        start, conditions = turn.reasoning.start, []
        if writer.split(start)[0]:  # it is spelled out, so the lexer has to tell it from text
            opening = writer.lazy(f"{_SPACE} {quoted(start)}")
            if turn.may_open_reasoning:
                conditions.append(f"~({_SPACE} {quoted(start)} {ANY_TEXT})")
        else:
            opening = f"{_SPACE} {writer.literal(start)}"
        if marker := turn.tools.start_token:
            text = writer.terminal(" & ".join([*conditions, writer.text_before(marker)]))
            calls = f"{writer.text_until(marker, conditions)} {self._calls(without=marker)}"
            return self._after_reasoning(opening, "", either([text, calls]))
        return self._after_reasoning(opening, "", self._prose_or_bare_calls(conditions))

    @property
    def _is_after_reasoning(self) -> bool:
        return self._turn.section is Section.REASONING

    @property
    def _is_in_lines(self) -> bool:
        """Templates of the XML-like formats may write line breaks around the calls."""
        tools = self._turn.tools
        return isinstance(tools.arguments, TaggedArguments) and not tools.reasoning

    @property
    def _gap(self) -> str:
        """What may stand around reasoning."""
        return "" if self._turn.reasoning.channels else _NEWLINES

    def _after_reasoning(self, opening: str, gap: str, answer: str) -> str:
        turn, answer = self._turn, self._writer.rule(answer)
        if turn.end_of_turn_ids:
            answer += f" <[{','.join(map(str, sorted(turn.end_of_turn_ids)))}]>?"
        if not (turn.may_open_reasoning or self._is_after_reasoning):
            return self._writer.serialize(answer)
        rest = f"{self._writer.text_until(turn.reasoning.end)} {gap}"
        lead = f"({opening} {rest})?" if turn.may_open_reasoning else rest
        return self._writer.serialize(f"{lead} {answer}")

    def _answer_start(self) -> str:
        is_open = self._turn.section is Section.ANSWER
        return "" if is_open else self._writer.literal(self._turn.reasoning.answer_start)

    def _messages(self) -> str:
        """In a format with channels: an answer in words, calls, or the one and then the other."""
        writer, reasoning, calls = self._writer, self._turn.reasoning, self._calls()
        last = writer.terminal(writer.text_before(reasoning.end))
        if reasoning.answer_end:
            last = writer.text_until(reasoning.answer_end)
        words = either([last, f"{writer.text_until(reasoning.end)} {calls}"])
        if self._turn.section is Section.ANSWER:
            return words
        options = [f"{self._answer_start()} {words}", calls]
        if preamble := reasoning.channels and reasoning.channels.preamble_start:
            options.append(f"{writer.literal(preamble)} {writer.text_until(reasoning.end)} {calls}")
        return either(options)

    def _prose_or_bare_calls(self, conditions: list[str]) -> str:
        """Prose is any text that does not begin as a call does. Up to there, each is one lexeme."""
        writer, tools = self._writer, self._turn.tools
        if tools.name_in_json:
            names = {name: quoted(f'"{name}"') for name in self._arguments}
            like_a_call = rf'/\s*\[?\s*\{{/ {ANY_TEXT} /"name"\s*:\s*/ {either(names.values())}'
            heads = {name: _BARE_JSON_HEAD.replace("NAME", one) for name, one in names.items()}
            tail = f"{_SPACE} {writer.literal(tools.tail)}"
        else:
            heads = {
                name: f"{_SPACE} {quoted(tools.start + tools.head.replace('NAME', name))}"
                for name in self._arguments
            }
            like_a_call, tail = either(heads.values()), writer.literal(tools.tail)
        prose = writer.terminal(" & ".join([ANY_TEXT, *conditions, f"~({like_a_call} {ANY_TEXT})"]))
        first = either(f"{writer.terminal(heads[n])} {rule}" for n, rule in self._arguments.items())
        before, after = self._wrapper()
        return f"{before} ({prose} | {first} {tail} {self._more_calls()} {after})"

    def _wrapper(self) -> list[str]:
        """The tokens that a model may put before and after calls that have no start token."""
        writer = self._writer
        return [
            f"({writer.literal(one)})?" if one and not any(writer.split(one)[::2]) else ""
            for one in self._turn.tools.wrapper
        ]

    def _calls(self, without: str = "") -> str:
        """`without` is a start of the calls that another rule has matched."""
        tools = self._turn.tools
        start = self._writer.literal(tools.start.removeprefix(without))
        first = self._call("" if tools.start else without)
        return self._writer.rule(f"{start} {first} {self._more_calls()}")

    def _more_calls(self) -> str:
        """All that follows the first call."""
        tools, literal, more = self._turn.tools, self._writer.literal, ""
        if tools.separator is not None and self._turn.parallel_calls:
            separator = either([literal(tools.separator), *[""] * self._is_in_lines])
            more = f"({separator} {self._call()})*"
        return f"{more} {literal(tools.end)}" + (r' "\n"?' if self._is_in_lines else "")

    def _call(self, without: str = "") -> str:
        tools = self._turn.tools
        heads = [head.removeprefix(without) for head in (tools.head, tools.head_in_history) if head]
        options = (
            f"{either(self._head(head, name) for head in heads)} {rule}"
            for name, rule in self._arguments.items()
        )
        return self._writer.rule(f"{either(options)} {self._writer.literal(tools.tail)}")

    def _head(self, head: str, name: str) -> str:
        filled = {"NAME": plain(name), "INDEX": "/[0-9]{1,4}/"}
        parts = _PLACEHOLDER.split(head)
        return " ".join(filled.get(part) or self._writer.literal(part) for part in parts)
