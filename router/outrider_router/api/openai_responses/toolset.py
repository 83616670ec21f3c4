"""A request's tools as the model sees them: one flat list of functions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from outrider_router.api.openai_responses.request.tools import (
    CustomTool,
    FunctionTool,
    NamespaceTool,
    Tool,
    ToolChoice,
)
from outrider_router.api.tools.custom_format import as_function
from outrider_router.api.tools.names import MAX_TOOLS, by_unique_name
from outrider_router.errors import InvalidRequestError, ToolError
from outrider_router.inputs.json_schema.keywords import Budget
from outrider_router.inputs.structured_output.grammar import Subgrammar
from outrider_router.inputs.structured_output.tool_arguments import arguments_grammar

_NO_PARAMETERS = {"type": "object", "properties": {}}


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool. No chat template has namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class FlatTool(NamedTuple):
    """A tool, and the namespace that it is in."""

    tool: FunctionTool | CustomTool
    namespace: NamespaceTool | None

    def matches(self, reference: dict[str, Any]) -> bool:
        namespace = self.namespace and self.namespace.name
        if reference["type"] == "namespace":
            return bool(reference["name"] == namespace)
        is_named = (reference["type"], reference["name"]) == (self.tool.type, self.tool.name)
        return is_named and reference.get("namespace") in (None, namespace)


class Toolset:
    """The tools that `tool_choice` leaves, by their flat names. Its methods may take long."""

    def __init__(self, tools: Sequence[Tool], added: Sequence[Tool], choice: ToolChoice) -> None:
        """`added` are those of input items. Each replaces an earlier one of its name."""
        by_name = by_unique_name(list(_flattened(tools)))
        by_name.update(_flattened(added))
        if len(by_name) > MAX_TOOLS:
            raise ToolError(f"tools: there are over {MAX_TOOLS}, with those in namespaces")
        if choice.allowed is not None:
            allowed = {name for one in choice.allowed for name in _named(one, by_name)}
            by_name = {name: tool for name, tool in by_name.items() if name in allowed}
        if choice.mode == "required" and not by_name:
            raise ToolError("tool_choice: a call is required, and there are no tools")
        self.offered = {} if choice.mode == "none" else by_name

    def functions(self) -> list[dict[str, Any]]:
        """In the form of chat completions. A namespace is described once, in its first tool."""
        listed, described = [], set()
        for name, (tool, namespace) in self.offered.items():
            description = tool.description or ""
            if namespace and namespace.description and namespace.name not in described:
                described.add(namespace.name)
                about = f"About the {flat_name(namespace.name, '*')} tools: {namespace.description}"
                description = f"{description}\n\n{about}".lstrip()
            if isinstance(tool, CustomTool):
                function = as_function(name, description, tool.format)
            else:
                parameters = _NO_PARAMETERS if tool.parameters is None else tool.parameters
                function = {"name": name, "description": description, "parameters": parameters}
            listed.append({"type": "function", "function": function})
        return listed

    def custom_grammars(self) -> dict[str, Subgrammar | None]:
        return {
            name: tool.format.grammar(f"tools: {name}: format")
            for name, (tool, _) in self.offered.items()
            if isinstance(tool, CustomTool)
        }

    def declared_strict(self) -> set[str]:
        return {name for name, tool in self._function_tools() if tool.strict}

    def strict_by_default(self) -> set[str]:
        """Those that leave `strict` unset, and whose schemas are complete and enforceable."""
        names, budget = set(), Budget()
        for name, tool in self._function_tools():
            if tool.strict is None and tool.parameters and _requires_every_key(tool.parameters):
                with suppress(InvalidRequestError):
                    function = {"name": name, "parameters": tool.parameters}
                    arguments_grammar(function, budget, strict=True)
                    names.add(name)
        return names

    def _function_tools(self) -> list[tuple[str, FunctionTool]]:
        return [
            (n, tool) for n, (tool, _) in self.offered.items() if isinstance(tool, FunctionTool)
        ]


def _flattened(tools: Sequence[Tool]) -> Iterator[tuple[str, FlatTool]]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from ((flat_name(tool.name, one.name), FlatTool(one, tool)) for one in tool.tools)
        else:
            yield tool.name, FlatTool(tool, None)


def _named(reference: dict[str, Any], tools: dict[str, FlatTool]) -> list[str]:
    """A name with no namespace means the tool outside any, or else the only one of that name."""
    names = [name for name, tool in tools.items() if tool.matches(reference)]
    if not names:
        raise ToolError(f"tool_choice: the {reference['type']} {reference['name']} is not offered")
    if len(names) == 1 or reference["type"] == "namespace":
        return names
    if reference["name"] not in names:
        raise ToolError(f"tool_choice: several namespaces have {reference['name']}; give one")
    return [reference["name"]]


def _requires_every_key(schema: Any) -> bool:
    """A grammar fixes the keys' order, so a model could lose an optional or unlisted one."""
    if isinstance(schema, list):
        return all(map(_requires_every_key, schema))
    if not isinstance(schema, dict):
        return True
    if isinstance(properties := schema.get("properties"), dict):
        required = schema.get("required", [])
        if not isinstance(required, list) or properties.keys() - set(map(str, required)):
            return False
        if not properties and schema.get("additionalProperties") is not False:
            return False
        schema = schema | {"properties": list(properties.values())}
    return all(map(_requires_every_key, schema.values()))
