"""Chooses what constrains a chat's output: its grammar, and the schemas left to validation."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider_router.inputs.chat.output_grammar import OutputGrammar
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.json_schema.keywords import Budget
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
from outrider_router.outputs.reasoning_parser import THINK_START
from outrider_router.outputs.tool_formats import BARE_JSON


class Constraints(NamedTuple):
    """What holds an output to its request."""

    grammar: str  # empty if there is none
    fallback_grammar: str  # a looser one to use if that does not compile, or empty
    unenforced: dict[str, dict[str, Any]]  # the schemas of strict tools whose calls need validating


@dataclass(frozen=True)
class OutputRules:
    """What a chat asks of its output. The fields are `Chat`'s."""

    template: ChatTemplate
    functions: Mapping[str, dict[str, Any]]
    required_tools: Sequence[str] | None
    strict_tools: Set[str]
    custom_tools: Mapping[str, Subgrammar | None]
    parallel_calls: bool
    output_format: Subgrammar | None
    template_variables: Mapping[str, Any]
    name_choices: Sequence[str] = ()  # the output is only the start of a call to one of these

    def constraints(self, prompt: str, *, grammars_enabled: bool) -> Constraints:
        """May take long."""
        budget = Budget()
        strict = {
            name: arguments_grammar(function, budget, strict=True)
            for name, function in self.functions.items()
            if name in self.strict_tools
        }
        builder = OutputGrammar(
            self.template.tool_format or BARE_JSON,
            self.template.added_tokens,
            self.parallel_calls,
            prompt.rstrip().endswith(THINK_START),
            self.template_variables.get("enable_thinking") is True,
        )
        grammar, fallback = self._grammars(builder, strict, budget, grammars_enabled)
        # Output in the caller's format could also read as a call, which no grammar has checked.
        is_enforced = grammar and (self.required_tools or self.output_format is None)
        unenforced = {} if is_enforced else {n: one["json_schema"] for n, one in strict.items()}
        return Constraints(grammar, fallback, unenforced)

    def _grammars(
        self, builder: OutputGrammar, strict: dict[str, Subgrammar], budget: Budget, enabled: bool
    ) -> tuple[str, str]:
        functions = self.functions
        if self.name_choices:
            starts = [f'{{"name": "{name}"' for name in self.name_choices]
            return serialize_grammar(from_choices(starts)), ""
        if not self.required_tools and self.output_format is None:
            if not (strict and enabled):  # without grammars, strict calls are validated instead
                return "", ""
            return builder.text_or_calls(dict.fromkeys(functions, ANY_ARGUMENTS) | strict), ""
        content = None if self.required_tools else self.output_format
        exact, outlines = {}, {}
        for name in self.required_tools or functions:
            function, enforced = functions[name], strict.get(name)
            exact[name] = enforced or arguments_grammar(function, budget, strict=False)
            outlines[name] = enforced or outline_grammar(function)
        fallback = builder.calls_or_format(outlines, content) if outlines != exact else ""
        return builder.calls_or_format(exact, content), fallback
