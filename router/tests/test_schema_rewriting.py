"""A grammar allows only what fits the schema as the client wrote it, and not too little."""

import enum
import json
import random
import re
import uuid
from datetime import date
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator, validators
from pydantic import BaseModel, Field, TypeAdapter, constr

from outrider_router.inputs.json_schema.keywords import Budget, UnenforceableError
from outrider_router.inputs.json_schema.patterns import PatternRewriter
from outrider_router.inputs.structured_output.grammar import from_json_schema
from schema_walks import Walker

# As the libraries wrote them, less their descriptions.
LIBRARY_SCHEMAS = json.loads((Path(__file__).parent / "library_schemas.json").read_text())
STRING, INTEGER, BOOLEAN = ({"type": name} for name in ("string", "integer", "boolean"))


def closed(*required, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return schema | {"additionalProperties": False}


def assert_enforced(schema, valid, invalid=()):
    validator = validators.validator_for(schema, Draft202012Validator)(schema)
    walker = Walker(from_json_schema(schema))
    for value in valid:
        assert validator.is_valid(value), value
        assert walker.accepts(value), value
    for value in invalid:
        assert not validator.is_valid(value), value
        assert not walker.accepts(value), value
    values = walker.values(6)
    assert values
    for value in values:
        validator.validate(value)


@pytest.mark.parametrize("name", LIBRARY_SCHEMAS)
def test_what_libraries_write_is_enforced(name):
    schema, valid = LIBRARY_SCHEMAS[name].values()
    assert Walker(from_json_schema(schema, strict=False)).accepts(valid)
    if not name.endswith(": set"):
        assert_enforced(schema, [valid])


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, Field(discriminator='kind')]"


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [
        (dict[Colour, int], [{}, {"green": 1}, {"red": 1, "green": 2}], [{"blue": 1}, {"red": ""}]),
        (Annotated[dict[Colour, int], Field(min_length=1)], [{"green": 1}], [{}]),
        (Annotated[dict[Colour, int], Field(max_length=1)], [{"red": 1}], [{"red": 1, "green": 1}]),
        (dict[Literal["a.b", "c"], bool], [{"a.b": True}], [{"axb": True}]),
        (dict[uuid.UUID, bool], [{str(uuid.UUID(int=5)): True}], []),
        (dict[date, bool], [{"2024-12-31": True}], []),
        (dict[constr(pattern="^a", max_length=3), int], [{"abc": 1, "b": ""}], [{"abcd": 1}]),
        (set[Colour], [[], ["green", "red"], ["red", "green"]], [["red", "red"]]),
        (set[bool | None], [[None, True]], [[True, True]]),
        (set[Literal[tuple(range(7))]], [[0, 3, 6]], [[3, 3]]),
        (Annotated[set[str], Field(max_length=1)], [["a"]], [["a", "b"]]),
        (tuple[int, str], [[1, "a"]], [[1], ["a", 1]]),
        (Branch, [{"child": {"kind": "branch", "child": {"kind": "leaf"}}}], [{"child": 1}]),
    ],
)
def test_pydantics_types_are_enforced(kind, valid, invalid):
    assert_enforced(TypeAdapter(kind).json_schema(), valid, invalid)


A_B = closed(a=INTEGER, b=BOOLEAN)
TREE = {"type": "array", "maxItems": 1}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
KEYWORD_NAMES = ["not", "if", "format", "pattern", "uniqueItems", "propertyNames", "$ref", "const"]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (A_B | {"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": True}], [{"a": 1}]),
        (A_B | DRAFT_7 | {"dependencies": {"b": {"required": ["a"]}}}, [{"a": 1}], [{"b": True}]),
        (
            A_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": True}],
            [{}, {"a": 1, "b": True}],
        ),
        (A_B | {"not": {"required": ["a", "b"]}}, [{}, {"b": True}], [{"a": 1, "b": True}]),
        (
            A_B
            | {
                "if": {"properties": {"a": {"minimum": 5}}, "required": ["a"]},
                "then": {"required": ["b"]},
                "else": {"properties": {"b": False}},
            },
            [{"a": 5, "b": True}, {"a": 4}, {}],
            [{"a": 5}, {"a": 4, "b": True}],
        ),
        (
            closed("k", k=STRING, n=INTEGER)
            | {
                "allOf": [
                    {"if": {"properties": {"k": {"const": "x"}}}, "then": {"required": ["n"]}}
                ]
            },
            [{"k": "x", "n": 1}, {"k": "xy"}, {"k": ""}],
            [{"k": "x"}],
        ),
        (
            closed(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2},
            [{"a": 1, "c": 1}],
            [{"b": 1}],
        ),
        (
            closed(a=INTEGER, b=INTEGER, c=INTEGER) | {"maxProperties": 2},
            [{}, {"a": 1, "c": 1}],
            [{"a": 1, "b": 1, "c": 1}],
        ),
        ({"properties": {"a": INTEGER}, "minProperties": 1}, [{"a": 1}], [{}]),
        (
            {
                "allOf": [{"properties": {"a": INTEGER}}],
                "properties": {"b": BOOLEAN},
                "unevaluatedProperties": False,
            },
            [{"a": 1, "b": True}],
            [{"c": 1}],
        ),
        (
            {"type": "array", "prefixItems": [BOOLEAN], "unevaluatedItems": False},
            [[True]],
            [[True, 1]],
        ),
        (closed(a={"not": {}}, b=BOOLEAN), [{"b": True}], [{"a": None}]),
        (STRING | {"not": {"enum": ["", "a"]}, "maxLength": 2}, ["b", "ab"], ["", "a"]),
        (INTEGER | {"not": {"const": 0}}, [-1, 1], [0]),
        ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, [2, 6], [3, 5]),
        ({"oneOf": [{"const": n, "title": "x"} for n in range(900)]}, [899], [900]),
        ({"oneOf": [closed("k", k={"const": f"k{n}"}) for n in range(150)]}, [{"k": "k149"}], [{}]),
        (
            {
                "type": "object",
                "propertyNames": {"enum": [f"k{n}" for n in range(300)]},
                "maxProperties": 2,
                "additionalProperties": BOOLEAN,
            },
            [{"k7": True, "k2": True}],
            [{"k": True}],
        ),
        (
            {
                "type": "object",
                "propertyNames": {"not": {"pattern": "^_"}},
                "additionalProperties": BOOLEAN,
            },
            [{"a_": True}],
            [{"_a": True}],
        ),
        (
            {
                "type": "object",
                "patternProperties": {"^(?!x-)": BOOLEAN},
                "additionalProperties": False,
            },
            [{"x": True}],
            [{"x-a": True}],
        ),
        (
            DRAFT_4
            | {
                "type": "number",
                "minimum": 0,
                "exclusiveMinimum": True,
                "maximum": 1,
                "exclusiveMaximum": False,
            },
            [1, 0.5],
            [0],
        ),
        (
            DRAFT_7 | {"type": "array", "items": [BOOLEAN], "additionalItems": False},
            [[True]],
            [[True, True]],
        ),
        (
            {
                "type": "number",
                "minimum": -1.7976931348623157e308,
                "maximum": 1.7976931348623157e308,
            },
            [1.5],
            ["a"],
        ),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**53], [2**64]),
        (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [2**53], [-1]),
        ({"type": "number", "multipleOf": 0.25}, [0.75], [0.3]),
        (STRING | {"minLength": 1.0, "maxLength": 2**31 - 1}, ["a"], [""]),
        (TREE | {"items": {"$ref": "#", "type": "array", "x-order": 1}}, [[[[]]]], [[1]]),
        (
            TREE
            | {
                "$id": "https://example.com/t",
                "items": {"$ref": "t#b"},
                "$defs": {"b": BOOLEAN | {"$anchor": "b"}},
            },
            [[True]],
            [[1]],
        ),
        (
            closed(a={"not": {"type": "null"}, "enum": [1, None]}, b={"$ref": "#/properties/a"}),
            [{"b": 1}],
            [{"b": None}],
        ),
        (
            closed(**dict.fromkeys(KEYWORD_NAMES, BOOLEAN)),
            [dict.fromkeys(KEYWORD_NAMES, True)],
            [{"not": 1}],
        ),
        (
            BOOLEAN
            | {
                "uniqueItems": True,
                "deprecated": True,
                "default": {"not": 1},
                "examples": [{"$ref": "x"}],
                "contentSchema": {},
                "x-guidance": 1,
                "if": STRING,
                "$defs": {"unused": {"contains": STRING}},
            },
            [True],
            [1],
        ),
        (
            TREE | {"uniqueItems": False, "contains": STRING, "minContains": 0, "items": BOOLEAN},
            [[True]],
            [[1]],
        ),
        (STRING | {"pattern": r"^[a-z-]{1,4}(?<!-)$"}, ["a-b"], ["ab-"]),
        (STRING | {"pattern": r"(?i)^ab$"}, ["Ab"], ["b"]),
        (STRING | {"pattern": r"^(a|^b)(,|$)c?$"}, ["b", "a,c"], ["ac"]),
    ],
)
def test_keywords_are_rewritten_or_dropped(schema, valid, invalid):
    assert_enforced(schema, valid, invalid)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"nullable": True}, None, 1),
        ({"type": "object", "propertyNames": {"type": "number"}}, {"-1.5": 1}, {"a": 1}),
        (
            {
                "type": "OBJECT",
                "properties": {"a": {"type": "STRING", "required": True, "enum": None}},
            },
            {"a": ""},
            {},
        ),
        (
            TypeAdapter(dict[enum.IntEnum("Level", "LOW HIGH"), bool]).json_schema(),
            {"2": True},
            {"3": True},
        ),
        ({"allOf": [closed("a", a=INTEGER), closed("b", b=INTEGER)]}, {"a": 1, "b": 1}, {"a": 1}),
        (STRING | {"pattern": r"^[\w-.]+[^]\/{x}\ud83d\ude00$"}, "a-.\n/{x}😀", "+\n/{x}😀"),
        (STRING | {"pattern": r"^(?=.*\p{Lu})[\p{L} ]+$"}, "é É", "é é"),
        (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, "10:15", "10"),
    ],
)
def test_dialects_mean_what_their_writers_mean(schema, valid, invalid):
    walker = Walker(from_json_schema(schema))
    assert walker.accepts(valid)
    assert not walker.accepts(invalid)


@pytest.mark.parametrize(
    ("keyword", "schema", "valid"),
    [
        ("uniqueItems", TypeAdapter(set[str]).json_schema(), ["b", "a"]),
        ("contains", {"type": "array", "contains": INTEGER}, ["a", 1]),
        ("pattern", STRING | {"pattern": r"(a)\1"}, "aa"),
        ("pattern", STRING | {"pattern": r"\bcat\b"}, "a cat"),
        ("pattern", STRING | {"pattern": "("}, "a"),
        ("pattern", STRING | {"pattern": "(?!.*a.{40}$)x"}, "x"),
        ("not", INTEGER | {"not": {"multipleOf": 2}}, 3),
        ("if", INTEGER | {"if": {"multipleOf": 2}, "then": {"minimum": 4}}, 3),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5),
        ("propertyNames", {"type": "object", "propertyNames": {"format": "email"}}, {"a@b.c": 1}),
        ("propertyNames", {"type": "object", "propertyNames": {"pattern": r"\ba"}}, {"a": 1}),
        ("patternProperties", closed() | {"patternProperties": {r"\ba": INTEGER}}, {"a": 1}),
        ("$ref", {"$ref": "elsewhere.json"}, 1),
        ("$ref", {"$ref": "#/$defs/missing"}, 1),
        ("type", {"type": "dict"}, {}),
        ("required", {"required": "a"}, {}),
    ],
)
def test_the_rest_is_refused_by_name_or_is_only_a_hint(keyword, schema, valid):
    whole = closed("v", "n", v=schema, n=INTEGER)
    with pytest.raises(UnenforceableError, match=f"schema's {re.escape(keyword)} cannot"):
        from_json_schema(whole)
    walker = Walker(from_json_schema(whole, strict=False))
    assert walker.accepts({"v": valid, "n": 1})
    assert not walker.accepts({"v": valid, "n": "1"})


def test_many_conditions_cannot_make_a_grammar_explode():
    names = [f"p{n}" for n in range(40)]
    schema = closed(**dict.fromkeys(names, BOOLEAN))
    schema["allOf"] = [{"if": {"required": [n]}, "then": {"required": ["p0"]}} for n in names]
    with pytest.raises(UnenforceableError, match="if cannot be enforced: it is too complex"):
        from_json_schema(schema)
    assert Walker(from_json_schema(schema, strict=False)).accepts(dict.fromkeys(names, True))


def random_pattern(draw, depth=0):
    def item():
        if depth < 2 and draw.random() < 0.4:
            kind = draw.choice(["?:", "?:", "?=", "?!"])
            repeat = draw.choice(["", "*", "?", "{1,2}"]) if kind == "?:" else ""
            return f"({kind}{random_pattern(draw, depth + 1)}){repeat}"
        atom = draw.choice(["a", "b", ".", "[^a]", "^", "$"])
        return atom if atom in "^$" else atom + draw.choice(["", "", "*", "+?", "{2}"])

    branches = range(draw.choice([1, 1, 2]))
    return "|".join("".join(item() for _ in range(draw.randint(1, 3))) for _ in branches)


def test_a_rewritten_pattern_matches_the_same_texts():
    texts = ["".join(letters) for size in range(5) for letters in product("abc", repeat=size)]
    for seed in range(150):
        pattern = random_pattern(random.Random(seed))
        rewritten = PatternRewriter(Budget()).conjunction(pattern)
        assert not re.search(r"\(\?[=!]", "".join(rewritten))
        for text in texts:
            expected = re.search(pattern, text) is not None
            assert all(re.search(each, text) for each in rewritten) == expected, (pattern, text)


def random_schema(draw, depth=0):
    def inner():
        return random_schema(draw, depth + 1)

    simple = [
        lambda: {"type": draw.choice(["string", "number", "object", ["null", "boolean"]])},
        lambda: {"enum": draw.sample(["a", "ab", 1, 3, True, None], 2)},
        lambda: {draw.choice(["minimum", "exclusiveMaximum", "maxLength", "minLength"]): 2},
        lambda: {"required": [draw.choice("xy")]},
        lambda: {"pattern": "b"},
    ]
    nested = [
        lambda: {"not": inner()},
        lambda: {"properties": {"x": inner()}},
        lambda: {draw.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: {"if": inner(), draw.choice(["then", "else"]): inner()},
        lambda: {"dependentSchemas": {"x": inner()}},
    ]
    makers = draw.sample(simple + nested * 2 if depth < 2 else simple, draw.choice([1, 2]))
    return {key: value for make in makers for key, value in make().items()}


def test_random_combinations_of_keywords_allow_nothing_that_does_not_fit():
    scalars = ["", "a", "ab", "ccc", 1, 2, 2.5, 3, True, False, None, []]
    values = [*scalars, {}, *({"x": x} for x in scalars), {"y": 1}]
    enforced = valid = accepted = 0
    for seed in range(120):
        # The last member keeps the schema satisfiable.
        schema = {"anyOf": [random_schema(random.Random(seed)), {"const": "other"}]}
        try:
            walker = Walker(from_json_schema(schema))
        except UnenforceableError:
            continue
        enforced += 1
        for value in values:
            fits, allowed = Draft202012Validator(schema).is_valid(value), walker.accepts(value)
            assert fits or not allowed, (schema, value)
            valid, accepted = valid + fits, accepted + allowed
    assert enforced > 100
    assert accepted > 0.99 * valid  # a oneOf may forbid another member's keys
