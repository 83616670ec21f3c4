"""The shard's masks against those of a plain llguidance matcher, bit for bit."""

import json
import random
from functools import cache

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import (
    from_json_schema,
    from_lark,
    serialize_grammar,
)
from outrider_shard.sampling import grammar as grammar_module
from outrider_shard.sampling.grammar import GrammarProcessor
from outrider_shard.sampling.host_tokens import Context
from tiny_tokenizers import EOS

FORBIDDEN = 0  # a special token
PIECES = [*'ab~~ 1é森🦉""",:}]\\\n', '\\"', "\\\\", "\\n", "\\u00", "\\u001f", '","b":"', "abab"]
PIECES += ["\\ud83e\\udd89", "\\ud83e", "\\u00e9"]


@cache
def vocabulary(kind):
    """With tokens that cross escapes, characters and the ends of strings."""
    content, draw = json.loads(getattr(tiny_tokenizers, kind)().to_str()), random.Random(0)
    texts = {"".join(draw.choices(PIECES, k=draw.randint(1, 5))) for _ in range(900)}
    texts = sorted(texts | {"a" * count for count in range(2, 80)})
    known = content["model"]["vocab"]
    if kind == "sentencepiece":  # these are second spellings of byte tokens
        spelled = {text.replace(" ", "▁") for text in [*texts, '"', "~"]}
        known += [[text, -9.0] for text in sorted(spelled - {text for text, _ in known})]
    else:
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        letters = {byte: 256 + index for index, byte in enumerate(others)}
        for text in texts:
            spelled = text.encode().decode("latin-1").translate(letters)
            for part in (spelled, spelled[:-1] or spelled, spelled[1:] or spelled):
                known.setdefault(part, len(known))
    text, size = json.dumps(content), len(known) + 5
    asked = pb.GrammarVocabulary(tokenizer_json=text, eos_token_ids=[EOS], vocab_size=size)
    return GrammarProcessor(asked), LLTokenizer(text, size, [EOS], [])


def string(most, **more):
    return {"type": "string", "maxLength": most, **more}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def many(schema, **options):
    items = {"type": "array", "minItems": 4, "items": schema}
    return serialize_grammar(from_json_schema(items, **{"whitespace_pattern": ""} | options))


NARROWED = {
    "record": many(record(a=string(12), b=string(3), c=string(70)), whitespace_pattern=None),
    "alone": serialize_grammar(from_json_schema(string(20))),
    "minimum": many(string(14, minLength=6)),
    "optional": many({"anyOf": [string(9), {"type": "null"}]}),
    "any type": many({"maxLength": 9}),
    "open keys": many(record(a=string(5)) | {"additionalProperties": string(11)}),
    "neighbours": many(
        record(
            a=string(9), b={"enum": ["", "ab"]}, c={"type": "string"}, d=string(10, format="date")
        )
    ),
    "reference": serialize_grammar(
        from_json_schema(record(a={"$ref": "#/$defs/s"}, b=string(7)) | {"$defs": {"s": string(9)}})
    ),
}
# In each, something besides a string's length decides what may come next.
NOT_NARROWED = {
    "pattern": many(string(12, pattern="^[^b]{0,6}b*$")),
    "two readings": many(
        {"anyOf": [record(a=string(4)), record(a=string(12), b={"type": "null"})]}
    ),
    "filler in an enum": many(record(a={"enum": ["", "~~~", "~ab"]}, b=string(3))),
    "filler as whitespace": many(string(5), whitespace_pattern="~{1,3}a?"),
    "inside Lark": serialize_grammar(
        from_lark("start: /[^b]{0,6}b{0,9}/ @json"), {"json": from_json_schema(string(5))}
    ),
}


def allowed_by(matcher):
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()


def walk(kind, grammar, rows, drafts, steps):
    """Compares every mask on seeded walks. Returns how many lines were compared."""
    (processor, tokenizer), draw, width = vocabulary(kind), random.Random(0), drafts + 1
    new = pb.NewRow(token_ids=[1], prompt_tokens=1, sampling=pb.Sampling(grammar=grammar))
    states = [state for _ in range(rows) for state in [processor.new_state(new)] * width]
    matchers = [LLMatcher(tokenizer, grammar) for _ in range(rows)]
    outputs, compared = [[] for _ in range(rows)], 0
    texts = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]

    def choose(matcher):
        """Mostly short tokens, which stay in a string until it is full."""
        options = draw.choices(allowed_by(matcher), k=draw.choice([1, 6]))
        return min(options, key=lambda token: len(texts[token]) + 9 * (b'"' in texts[token]))

    for _ in range(steps):
        contexts, expected, kept = [], [], []
        for matcher, output in zip(matchers, outputs, strict=True):
            ahead, allowed = matcher.deep_copy(), []
            for _ in range(width):
                expected.append(ahead.compute_bitmask()[: -(-len(texts) // 32) * 4])
                allowed.append(choose(ahead))
                assert ahead.consume_token(allowed[-1]), ahead.get_error()
            right = draw.choice([drafts, draw.randint(0, drafts)])
            drafted = allowed[:right] + [FORBIDDEN] * (drafts - right)
            for line in range(right - drafts, 0):
                expected[line] = b"\xff" * len(expected[line])
            for count in range(width):
                contexts.append(
                    Context(output, drafted[:count], [1, *output, *drafted[:count]][-1])
                )
            kept.append(allowed[: draw.randint(1, right + 1)])
        masks = np.zeros((len(states), len(expected[0]) // 4), np.int32)
        assert processor.fill_masks(masks, states, contexts, width) == {}
        for mask, wanted, context in zip(masks, expected, contexts, strict=True):
            assert mask.tobytes() == wanted, tokenizer.decode_bytes(context.output + context.drafts)
        compared += len(masks)
        for matcher, output, tokens in zip(matchers, outputs, kept, strict=True):
            output += tokens
            assert all(map(matcher.consume_token, tokens))
    return compared


@pytest.fixture
def computed(monkeypatch):
    """The lines whose masks llguidance computes."""
    lines, fill = [], grammar_module.fill_next_token_bitmask_par

    def counting(executor, matchers, masks):
        lines.extend(line for _, line in matchers)
        fill(executor, matchers, masks)

    monkeypatch.setattr(grammar_module, "fill_next_token_bitmask_par", counting)
    return lines


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("name", NARROWED)
def test_masks_in_bounded_strings_are_exact_though_many_are_not_computed(name, kind, computed):
    assert walk(kind, NARROWED[name], rows=6, drafts=0, steps=40) > len(computed)


@pytest.mark.parametrize("name", NOT_NARROWED)
def test_masks_are_exact_where_a_strings_text_matters(name, computed):
    assert walk("byte_level", NOT_NARROWED[name], rows=6, drafts=0, steps=30) == len(computed)


@pytest.mark.parametrize("name", ["record", "alone", "minimum"])
@pytest.mark.parametrize("rows", [2, 24], ids=["in turn", "in parallel"])
def test_drafts_get_their_own_masks_and_leave_no_trace(name, rows):
    walk("byte_level", NARROWED[name], rows, drafts=3, steps=12)
