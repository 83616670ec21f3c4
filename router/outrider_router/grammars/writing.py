"""Grammars in llguidance's JSON form, built from parts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

Part = dict[str, Any]

# Bounded, or a model that favours whitespace would never finish its JSON.
_WHITESPACE = r"( |\n{1,2}[ \t]{0,20})"


def json_part(schema: Mapping[str, Any]) -> Part:
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE}}}


def regex_part(regex: str) -> Part:
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
    return lark_part(grammar["lark_grammar"])


def choice_part(choices: Sequence[str]) -> Part:
    return lark_part("start: " + " | ".join(map(quoted, choices)))


def lark_part(source: str) -> Part:
    return {"lark_grammar": source}


def quoted(text: str) -> str:
    """As a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def grammar_of(main: Part, named: Mapping[str, Part] | None = None) -> str:
    """A Lark `main` refers to the other parts as @name."""
    others = [{"name": name, **part} for name, part in (named or {}).items()]
    return json.dumps({"grammars": [main, *others]}, ensure_ascii=False)
