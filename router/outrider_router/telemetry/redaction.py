"""Takes the user's text out of an error message, for logs and spans.

A message may quote a prompt, a schema, a URL or a name, and no filter could recognize those. So
nothing of a message is copied. It is looked up among the string literals of the router's source,
and the literal is given in its place, with `*` for each value of an f-string:

    tool_choice: tools has no function get_salary  ->  tool_choice: * has no function *

A value that is itself such a message is given too, and so is the field that a message begins with.
Any other value is hidden even if the source has that word, as it has "yes", "no" and "user".
A new error needs no registering, and one that is not found comes out as `*`.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

HIDDEN = "*"
_MAX_DEPTH = 4  # messages within messages
_END_CHARS = 1000  # of a longer message, only the two ends are searched
_MAX_PATH_STEPS = 8
_NAME = re.compile(r"(--)?[a-z][a-z0-9_-]+")
_PATH = re.compile(r"\w+(\.\w+)*")
_WORD = re.compile(r"[A-Za-z]{2}")

_Template = tuple[str, ...]  # the text before, between and after an f-string's values
_OTHER_TEMPLATES: set[_Template] = {
    ("", ": ", ""),  # a field, and what is wrong with it
    ("the grammar cannot be followed any further: ", ""),  # a shard writes this one
}


class _Literals(NamedTuple):
    names: frozenset[str]
    sentences: frozenset[str]
    templates: list[_Template]  # those with the most text first


def redact(message: str) -> str:
    """`message`, as far as the router's source spells it out."""
    if len(message) > 2 * _END_CHARS:
        message = message[:_END_CHARS] + message[-_END_CHARS:]
    return _redact(message, _MAX_DEPTH, is_first=True)


def redact_path(path: str) -> str:
    """A field's dotted path, without list indexes and the keys that the user chose."""
    names, steps = source_literals().names, path.split(".", _MAX_PATH_STEPS)
    return ".".join(step if step in names else HIDDEN for step in steps)


def _redact(text: str, depth: int, *, is_first: bool) -> str:
    """`is_first` if `text` begins the whole message, where a field is named."""
    literals = source_literals()
    if not text or text in literals.sentences:
        return text
    if _PATH.fullmatch(text):
        is_field = is_first and text.partition(".")[0] in literals.names
        return redact_path(text) if is_field else HIDDEN
    for template in literals.templates if depth else ():
        if text.startswith(template[0]) and (values := _values(template, text)):
            shown = template[0]
            for value, piece in zip(values, template[1:], strict=True):
                shown += _redact(value, depth - 1, is_first=is_first and not shown) + piece
            return shown if is_first or _WORD.search(shown) else HIDDEN
    return HIDDEN


def _values(template: _Template, text: str) -> list[str] | None:
    """What the f-string must have been given to make `text`, which begins as it does."""
    first, *between, last = template
    rest, values = text[len(first) :], []
    if not rest.endswith(last):
        return None
    rest = rest.removesuffix(last)
    for piece in between:
        value, found, rest = rest.partition(piece)
        if not found:
            return None
        values.append(value)
    return [*values, rest]


@cache
def source_literals() -> _Literals:
    """The first call parses the router's source, which is too slow for a request to wait on."""
    names: set[str] = set()
    found = set(_OTHER_TEMPLATES)
    for path in Path(__file__).parents[1].rglob("*.py"):
        for node in _nodes(ast.parse(path.read_bytes())):
            match node:
                case ast.AnnAssign(target=ast.Name(id=name)):  # a field
                    names.add(name)
                case ast.Constant(value=str(text)) if _NAME.fullmatch(text):
                    names.add(text)
                case ast.Constant(value=str()) | ast.JoinedStr():
                    template = _template(node)
                    if " " in (text := "".join(template)) and _WORD.search(text):
                        found.add(template)
    templates = [template for template in found if len(template) > 1]
    templates.sort(key=lambda template: (-sum(map(len, template)), template))
    sentences = frozenset(template[0] for template in found if len(template) == 1)
    return _Literals(frozenset(names), sentences, templates)


def _nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, less the imports and docstrings."""
    pending = [tree]
    while pending:
        node = pending.pop()
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (is_docstring or isinstance(node, ast.Name | ast.ImportFrom)):
            yield node
            pending += ast.iter_child_nodes(node)


def _template(node: ast.Constant | ast.JoinedStr) -> _Template:
    pieces = [""]
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if isinstance(part, ast.Constant):
            pieces[-1] += str(part.value)
        elif pieces[-1] or len(pieces) == 1:  # values side by side count as one
            pieces.append("")
    return tuple(pieces)
