"""Detokenizing and stop strings, for any text and any way of cutting it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny_tokenizers
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.detokenizer import Detokenizer
from outrider_router.outputs.stop_strings import StopStringChecker
from outrider_router.outputs.vocabulary import Vocabulary

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return getattr(tiny_tokenizers, request.param)()


def pieces(vocabulary, token_ids):
    output = Detokenizer(
        vocabulary, max_tokens=len(token_ids), eos_ids=set(), stops=(), keep_stop=False
    )
    return [output.add(token_id, 0.0).text for token_id in token_ids]


@seeded
@given(text=st.text(st.sampled_from("🦉ñ森\ufffd\n ") | st.characters(codec="utf-8"), min_size=1))
def test_the_prompt_and_the_pieces_join_to_a_decode_of_all_ids(tokenizer, text):
    prompt = tokenizer.encode("Salt and").ids
    everything = tokenizer.encode(f"Salt and {text}").ids
    assert everything[: len(prompt)] == prompt
    joined = "".join(pieces(Vocabulary(tokenizer), everything[len(prompt) :]))
    assert "Salt and" + joined == tokenizer.decode(everything)


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_any_ids_of_a_real_vocabulary_decode_as_the_tokenizer_decodes_them(checkpoint, name):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(checkpoint(name)).backend_tokenizer
    token_ids = [*range(reference.get_vocab_size()), *random.Random(0).choices(range(300), k=3000)]
    joined = "".join(pieces(ModelTokenizer(checkpoint(name)).vocabulary, token_ids))
    assert joined == reference.decode(token_ids)


def test_an_id_that_the_tokenizer_lacks_has_no_text(tokenizer):
    assert pieces(Vocabulary(tokenizer), [10_000]) == [""]


@seeded
@given(
    parts=st.lists(st.text("ab", max_size=4), min_size=1, max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    keep_stop=st.booleans(),
)
def test_the_text_ends_at_the_first_complete_stop_however_it_is_cut(parts, stops, keep_stop):
    text = "".join(parts)
    expected = (text, False)
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = (text[: end if keep_stop else end - max(lengths)], True)

    scanner, shown = StopStringChecker(stops, keep_stop=keep_stop), ""
    for index, part in enumerate(parts):
        piece, stopped = scanner.feed(part, last=index == len(parts) - 1)
        shown += piece
        if stopped:
            break
    assert (shown, stopped) == expected


def test_only_what_may_start_a_stop_is_held_back():
    scanner = StopStringChecker(["th ea"], keep_stop=False)
    assert scanner.feed("north", last=False) == ("nor", False)
    assert scanner.feed(" side", last=False) == ("th side", False)
