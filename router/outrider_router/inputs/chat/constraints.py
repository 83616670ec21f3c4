"""Chooses what constrains a chat's output: a grammar, a thinking budget and strict schemas."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.output_grammar import OutputGrammar, TurnFormat
from outrider_router.inputs.json_schema.keywords import Budget
from outrider_router.inputs.structured_output.argument_rules import Arguments, can_hold_input
from outrider_router.inputs.structured_output.custom_tools import as_pattern
from outrider_router.inputs.structured_output.grammar import (
    Subgrammar,
    from_choices,
    serialize_grammar,
)
from outrider_router.inputs.structured_output.tool_arguments import (
    ANY_ARGUMENTS,
    arguments_grammar,
    outline_grammar,
)
from outrider_router.inputs.thinking_budget import ThinkingBudget
from outrider_router.outputs.formats.description import Section


class Constraints(NamedTuple):
    """What holds an output to its request."""

    grammar: str  # empty if there is none
    fallback_grammar: str  # a looser one to use if that does not compile, or empty
    strict: dict[str, dict[str, Any]]  # the schemas that calls must fit, by function
    strict_is_enforced: bool  # by the grammar; if not, the parser validates those calls
    thinking_budget: ThinkingBudget | None


class _Grammars(NamedTuple):
    exact: str
    fallback: str = ""
    enforced: Set[str] = frozenset()  # the functions whose every call fits its schema


@dataclass(frozen=True)
class OutputRules:
    """What a chat asks of its output. Most fields are `Chat`'s."""

    turn: TurnFormat
    functions: Mapping[str, dict[str, Any]]
    required_tools: Sequence[str] | None
    strict_tools: Set[str]
    custom_tools: Mapping[str, Subgrammar | None]
    output_format: Subgrammar | None
    thinking_budget: int | None
    name_choices: Sequence[str] = ()  # the output is only the start of a call to one of these

    def constraints(self, *, grammars_enabled: bool) -> Constraints:
        """May take long."""
        budget = Budget()
        held = {n: one for n in self.functions if (one := self._held_arguments(n, budget))}
        strict = {n: one.as_json["json_schema"] for n, one in held.items() if not one.raw_input}
        if self.name_choices:
            starts = [f'{{"name": "{name}"' for name in self.name_choices]
            return Constraints(serialize_grammar(from_choices(starts)), "", strict, False, None)
        if self.required_tools or self.output_format is not None:
            grammars = self._forced(held, budget)
        else:
            grammars = self._free(held) if held and grammars_enabled else _Grammars("")
        is_enforced = strict.keys() & (self.required_tools or strict) <= grammars.enforced
        return Constraints(*grammars[:2], strict, is_enforced, self._thinking_budget())

    def _held_arguments(self, name: str, budget: Budget) -> Arguments | None:
        """Those of a function that is held to its schema or grammar even if no call is forced."""
        function, is_strict, raw_input = self.functions[name], name in self.strict_tools, None
        if grammar := self.custom_tools.get(name):
            if pattern := as_pattern(grammar):
                properties = {"input": {"type": "string", "pattern": pattern}}
                parameters = {"properties": properties, "required": ["input"]}
                function, is_strict = function | {"parameters": parameters}, True
            elif can_hold_input(self.turn.tools.arguments, self.turn.new_writer(), grammar):
                raw_input = grammar
        if not (is_strict or raw_input):
            return None
        return Arguments(function, arguments_grammar(function, budget, strict=True), raw_input)

    def _free(self, held: dict[str, Arguments]) -> _Grammars:
        anything = {name: Arguments(one, ANY_ARGUMENTS) for name, one in self.functions.items()}
        # Where text is free, the model is steered neither into reasoning nor away from it.
        builder = OutputGrammar(replace(self.turn, thinks=True), anything | held)
        return _Grammars(builder.text_or_calls(), enforced=builder.enforced)

    def _forced(self, held: dict[str, Arguments], budget: Budget) -> _Grammars:
        answer_format = None if self.required_tools else self.output_format
        exact, outlines = {}, {}
        for name in self.required_tools or self.functions:
            function = self.functions[name]
            exact[name] = held.get(name) or Arguments(
                function, arguments_grammar(function, budget, strict=False)
            )
            outlines[name] = held.get(name) or Arguments(function, outline_grammar(function))
        try:
            builder = OutputGrammar(self.turn, exact)
        except InvalidRequestError:
            builder, exact = OutputGrammar(self.turn, outlines), outlines
        fallback = ""
        if outlines != exact:
            fallback = OutputGrammar(self.turn, outlines).calls_or_format(answer_format)
        # Output in the caller's format could also read as a call, which no grammar has checked.
        enforced = builder.enforced if answer_format is None else set()
        return _Grammars(builder.calls_or_format(answer_format), fallback, enforced)

    def _thinking_budget(self) -> ThinkingBudget | None:
        turn, reasoning = self.turn, self.turn.reasoning
        is_open = turn.section is Section.REASONING
        # A model may reason though only its tokenizer shows it.
        may_reason = is_open or turn.thinks or reasoning.start in turn.added_tokens
        if self.thinking_budget is None or turn.section is Section.ANSWER or not may_reason:
            return None
        return ThinkingBudget(
            self.thinking_budget,
            "" if is_open else reasoning.start,
            reasoning.end,
            after_end="" if self.functions else reasoning.answer_start,
        )
