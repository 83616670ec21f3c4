"""Grammars in llguidance's JSON form, built from JSON Schemas, regexes, choices and Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from outrider_router.inputs.json_schema.keywords import Budget
from outrider_router.inputs.json_schema.rewriting import rewrite_schema

Subgrammar = dict[str, Any]

# Bounded, or a model that favours whitespace would never finish its JSON.
_WHITESPACE = r"( |\n{1,2}[ \t]{0,20})"
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s\[]{1,64}>|\[/?[A-Z_]{3,64}\\*\]")


def from_json_schema(
    schema: Mapping[str, Any],
    *,
    strict: bool = True,
    whitespace_pattern: str | None = None,
    budget: Budget | None = None,
) -> Subgrammar:
    """What cannot be enforced raises `UnenforceableError` if `strict`, and is left out if not.

    An empty `whitespace_pattern` allows no whitespace. One request's schemas share a `budget`.
    """
    # Strictly, properties say nothing of a value that is no object. TGI's users mean an object.
    implied = {"type": "object"} if "properties" in schema else {}
    rewritten = rewrite_schema(implied | dict(schema), strict=strict, budget=budget)
    options: dict[str, Any] = {"whitespace_pattern": whitespace_pattern or _WHITESPACE}
    if whitespace_pattern == "":
        options = {"whitespace_flexible": False}
    return {"json_schema": rewritten | {"x-guidance": options}}


def from_regex(regex: str) -> Subgrammar:
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
    return from_lark(grammar["lark_grammar"])


def from_choices(choices: Sequence[str]) -> Subgrammar:
    # As one terminal: the parser allows a rule only 2,000 alternatives.
    return from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices)))


def from_lark(source: str) -> Subgrammar:
    return {"lark_grammar": source}


def quoted(text: str) -> str:
    """As a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def serialize_grammar(main: Subgrammar, named: Mapping[str, Subgrammar] | None = None) -> str:
    """A Lark `main` refers to the other subgrammars as @name."""
    others = [{"name": name, **part} for name, part in (named or {}).items()]
    text = json.dumps({"grammars": [main, *others]}, ensure_ascii=False)
    if not _LIKE_A_SPECIAL_TOKEN.search(text):
        return text
    # llguidance holds fixed text to the tokens that the tokenizer would give it. If one of those
    # is special, it then refuses it, so here the model is left to spell the text its own way.
    outer = from_lark('%llguidance {"no_forcing": true}\nstart: @main')
    return json.dumps({"grammars": [outer, {"name": "main", **main}, *others]}, ensure_ascii=False)
