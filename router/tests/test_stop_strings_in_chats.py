"""In a chat, stop strings end the answer, and leave reasoning and tool calls alone."""

import pytest

import tiny_tokenizers
from outrider_router.outputs.chat_events import Reasoning, Text, ToolCall, message_parts
from outrider_router.outputs.chat_parser import ParserConfig
from outrider_router.outputs.detokenizer import Detokenizer, FinishReason
from outrider_router.outputs.formats.catalog import HERMES, THINK
from outrider_router.outputs.vocabulary import Vocabulary

THOUGHT = "<think>Is water wet?</think>"
CALL = '<tool_call>{"name": "f", "arguments": {"of": "water"}}</tool_call>'
WET, ARGUMENTS = Reasoning("Is water wet?"), '{"of": "water"}'


@pytest.fixture(scope="module", params=["with_markers", "byte_level"])
def generate(request):
    tokenizer = getattr(tiny_tokenizers, request.param)()
    added = {token.content: i for i, token in tokenizer.get_added_tokens_decoder().items()}
    config, vocabulary = ParserConfig(THINK, HERMES, {"f": {}}, added), Vocabulary(tokenizer)

    def generate(text, stops, *, keep_stop=False, short_by=0):
        ids = [*tokenizer.encode(text, add_special_tokens=False).ids, tiny_tokenizers.EOS]
        detokenizer = Detokenizer(
            vocabulary,
            max_tokens=len(ids) - short_by,
            eos_ids={tiny_tokenizers.EOS},
            stops=stops,
            keep_stop=keep_stop,
            visible_ids=set(config.marker_ids.values()),
            parser=config.parser_factory()(),
        )
        events = []
        for token in (detokenizer.add(one, 0) for one in ids):
            events += token.events
            if token.finish:
                break
        parts = [p.arguments if isinstance(p, ToolCall) else p for p in message_parts(events)]
        return parts, token.finish, detokenizer.stop_string

    return generate


def test_the_model_thinks_past_a_stop_string(generate):
    text, stop = f"{THOUGHT}Yes, water is.", FinishReason.STOP
    assert generate(text, ["water"]) == ([WET, Text("Yes, ")], stop, "water")
    assert generate(text, ["water"], keep_stop=True) == ([WET, Text("Yes, water")], stop, "water")


@pytest.mark.parametrize("stop", ["water", "</think>", "<tool_call>", "?So", "wat<", "watx"])
def test_one_in_a_call_or_a_marker_or_across_sections_does_nothing(generate, stop):
    expected = [WET, Text("So wat"), ARGUMENTS], FinishReason.TOOL_CALLS, None
    assert generate(f"{THOUGHT}So wat{CALL}", [stop]) == expected


def test_one_after_a_call_keeps_the_call(generate):
    assert generate(f"{CALL}A. B.", ["."]) == ([ARGUMENTS, Text("A")], FinishReason.TOOL_CALLS, ".")


def test_a_cut_call_ends_with_length_and_is_left_out(generate):
    result = generate(f"So.{CALL}{CALL.partition('water')[0]}", ["water"], short_by=1)
    assert result == ([Text("So."), ARGUMENTS], FinishReason.LENGTH, None)
