"""Grammars in llguidance's JSON form, built from parts."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

Part = dict[str, Any]

# Bounded, or a model that favours whitespace would never finish its JSON.
_WHITESPACE = r"( |\n{1,2}[ \t]{0,20})"
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s\[]{1,64}>|\[/?[A-Z_]{3,64}\\*\]")
_FORMATS = {"date", "date-time", "duration", "time"} | {
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
}


def json_part(schema: Mapping[str, Any]) -> Part:
    # Strictly, properties say nothing of a value that is no object. TGI's users mean an object.
    implied = {"type": "object"} if "properties" in schema else {}
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    return {"json_schema": implied | _without_unknown_formats(dict(schema)) | options}


def _without_unknown_formats(value: Any) -> Any:
    """A format is only an annotation, but llguidance refuses those that it cannot enforce."""
    if isinstance(value, list):
        return [_without_unknown_formats(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("const", "enum") else _without_unknown_formats(item)
        for key, item in value.items()
        if not (key == "format" and isinstance(item, str) and item not in _FORMATS)
    }


def regex_part(regex: str) -> Part:
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
    return lark_part(grammar["lark_grammar"])


def choice_part(choices: Sequence[str]) -> Part:
    # As one terminal: the parser allows a rule only 2,000 alternatives.
    return lark_part("start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices)))


def lark_part(source: str) -> Part:
    return {"lark_grammar": source}


def quoted(text: str) -> str:
    """As a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def grammar_of(main: Part, named: Mapping[str, Part] | None = None) -> str:
    """A Lark `main` refers to the other parts as @name."""
    others = [{"name": name, **part} for name, part in (named or {}).items()]
    text = json.dumps({"grammars": [main, *others]}, ensure_ascii=False)
    if not _LIKE_A_SPECIAL_TOKEN.search(text):
        return text
    # llguidance holds fixed text to the tokens that the tokenizer would give it. If one of those
    # is special, it then refuses it, so here the model is left to spell the text its own way.
    outer = lark_part('%llguidance {"no_forcing": true}\nstart: @main')
    return json.dumps({"grammars": [outer, {"name": "main", **main}, *others]}, ensure_ascii=False)
