"""The grammar of arguments between tags, with raw strings: Qwen's XML, GLM, DSML and MiniMax."""

from typing import Any

from outrider_router.inputs.json_schema.alternatives import Alternative
from outrider_router.inputs.json_schema.keywords import Budget, Node, Schema
from outrider_router.inputs.structured_output.lark import LarkWriter, either
from outrider_router.inputs.structured_output.native_arguments import NativeArguments, constants
from outrider_router.outputs.formats.description import TaggedArguments
from outrider_router.outputs.formats.value_types import ANY_TYPE, argument_types


class TaggedGrammar(NativeArguments):
    """A string is raw text, and any other value is JSON."""

    def __init__(
        self,
        writer: LarkWriter,
        schema: Node,
        budget: Budget,
        syntax: TaggedArguments,
        parameters: Any,
    ) -> None:
        """`parameters` is the schema as the client sent it, by which the parser types a value."""
        super().__init__(writer, schema, budget)
        self._syntax = syntax
        self._parameters = parameters

    def _arguments(self, arguments: Alternative) -> str | None:
        members = self._members(arguments, self._argument, "")
        if members is None or any(arguments.each("required")):
            return members
        return either([members, self._writer.literal(self._syntax.after)])  # as DSML writes none

    def _argument(self, name: str | None, key: str, schema: Schema) -> str | None:
        literal, alternatives = self._writer.literal, self._splitter.alternatives(schema)
        before, _, after = self._syntax.key.partition("KEY")
        if "IS_STRING" in after:
            groups = {
                "true": [one for one in alternatives if one.kind == "string"],
                "false": [one for one in alternatives if one.kind != "string"],
            }
        else:
            groups = {"": alternatives}
            self._is_exact &= self._strings_keep_fitting(name, alternatives)
        options = [
            f"{literal(after.replace('IS_STRING', flag))} {self._value(group)}"
            for flag, group in groups.items()
            if group
        ]
        if not options:
            return None
        return f"{literal(before)} {key} {either(options)} {literal(self._syntax.after)}"

    def _value(self, alternatives: list[Alternative]) -> str:
        """With its end tag."""
        writer, end = self._writer, self._syntax.value_end
        strings = [self._string_conditions(one) for one in alternatives if one.kind == "string"]
        if strings and self._raw_input:
            return f"{self._raw_input} {writer.literal(end)}"
        if [] in strings:
            return writer.text_until(end)  # which has the other types' spellings too
        words = [
            w for one in alternatives if one.kind in ("boolean", "null") for w in constants(one)
        ]
        others = [
            self._json(one) for one in alternatives if one.kind not in ("string", "boolean", "null")
        ]
        if len(writer.split(end)) == 1:  # a string within JSON could spell the end tag
            self._is_exact &= all(one.kind not in ("array", "object") for one in alternatives)
        # The lexer does not go back from a string to a shorter word, so they are one lexeme.
        options = [writer.text_until(end, one, " | ".join(words)) for one in strings]
        if others := others if strings else [*others, *words]:
            options.append(f"{either(others)} {writer.literal(end)}")
        return either(options)

    def _strings_keep_fitting(self, name: str | None, alternatives: list[Alternative]) -> bool:
        """The parser reads `7` as a number if the argument may be one, whatever its bounds."""
        if all(one.kind != "string" for one in alternatives):
            return True
        free = {one.kind for one in alternatives if not one.nodes and one.values is None}
        read_as = ANY_TYPE if name is None else argument_types(self._parameters, name)
        return read_as - {"string"} <= free
