"""The rule for a function's arguments, in whichever syntax the model writes them."""

from typing import Any, NamedTuple

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.json_schema.keywords import Budget, TooComplexError
from outrider_router.inputs.structured_output.custom_tools import may_run_into
from outrider_router.inputs.structured_output.grammar import Subgrammar
from outrider_router.inputs.structured_output.lark import LarkWriter
from outrider_router.inputs.structured_output.literal_arguments import (
    MarkedStringGrammar,
    PythonGrammar,
)
from outrider_router.inputs.structured_output.native_arguments import NativeArguments
from outrider_router.inputs.structured_output.tagged_arguments import TaggedGrammar
from outrider_router.outputs.formats.description import (
    ArgumentSyntax,
    JsonArguments,
    MarkedStringArguments,
    PythonArguments,
    TaggedArguments,
)


class Arguments(NamedTuple):
    """What a function's arguments are held to."""

    function: dict[str, Any]  # as the client sent it
    as_json: Subgrammar
    raw_input: Subgrammar | None = None  # a custom tool's grammar, if `can_hold_input`


def can_hold_input(syntax: ArgumentSyntax, writer: LarkWriter, grammar: Subgrammar) -> bool:
    """The text must be written without escapes, and the grammar must leave its end marker alone."""
    if isinstance(syntax, JsonArguments | PythonArguments):
        return False
    end = syntax.value_end if isinstance(syntax, TaggedArguments) else syntax.quote
    lead = writer.split(end)[0]
    return not any(may_run_into(grammar, first) for first in {*lead[:1], *lead.lstrip()[:1]})


def arguments_rule(
    syntax: ArgumentSyntax, writer: LarkWriter, arguments: Arguments, budget: Budget
) -> tuple[str, bool]:
    """The rule, and whether all that it allows fits the schema."""
    function, schema = arguments.function, arguments.as_json["json_schema"]
    native: NativeArguments
    match syntax:
        case JsonArguments():
            return writer.subgrammar(arguments.as_json), True
        case TaggedArguments():
            native = TaggedGrammar(writer, schema, budget, syntax, function.get("parameters"))
        case MarkedStringArguments(quote):
            native = MarkedStringGrammar(writer, schema, budget, quote)
        case PythonArguments():
            native = PythonGrammar(writer, schema, budget)
    try:
        rule = native.rule(writer.subgrammar(arguments.raw_input) if arguments.raw_input else None)
    except (TooComplexError, RecursionError):
        raise InvalidRequestError(
            f"tools: {function['name']}: its schema is too complex for this model's tool format"
        ) from None
    if rule is None:
        raise InvalidRequestError(f"tools: {function['name']}: no arguments fit its schema")
    return rule, native.is_exact
