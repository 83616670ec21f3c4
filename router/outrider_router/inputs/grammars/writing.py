"""Grammars in llguidance's JSON form, built from parts."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from outrider_router.inputs.grammars.schemas.keywords import Budget
from outrider_router.inputs.grammars.schemas.rewriting import rewrite_schema

Part = dict[str, Any]

# Bounded, or a model that favours whitespace would never finish its JSON.
_WHITESPACE = r"( |\n{1,2}[ \t]{0,20})"
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s\[]{1,64}>|\[/?[A-Z_]{3,64}\\*\]")


def json_part(
    schema: Mapping[str, Any],
    *,
    strict: bool = True,
    whitespace_pattern: str | None = None,
    budget: Budget | None = None,
) -> Part:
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
