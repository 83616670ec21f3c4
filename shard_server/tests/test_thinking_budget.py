"""The thinking budget forces the end of reasoning, and changes nothing else."""

import pytest

import tiny_tokenizers
from driving import ALWAYS_DRAFTS, FAST_DEVICE
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import from_lark, serialize_grammar

START, WORD, END, CALL = 30, 31, [40, 41, 42], 50
PROMPT = [7, 8, 9, *END, WORD, WORD, WORD]


def pattern(*token_ids):
    return pb.TokenPattern(positions=[pb.TokenIds(ids=[5, one]) for one in token_ids])


def budget(max_tokens, start=()):
    ends = [pattern(*END), pattern(CALL)]
    return pb.ThinkingBudget(
        max_tokens=max_tokens, start=pattern(*start), ends=ends, forced_ids=END
    )


def writing(beginning, thinking_budget):
    """A model that writes `beginning`, and then WORD for ever."""
    rule = " ".join(f"<[{token}]>" for token in beginning)
    return pb.Sampling(
        grammar=serialize_grammar(from_lark(f"start: {rule} <[20-60]>*")),
        logit_bias={WORD: 100},
        thinking_budget=thinking_budget,
    )


CASES = [
    ([], budget(0), END),
    ([], budget(21), [WORD] * 21 + END),
    ([START], budget(0, [START]), [START, *END]),
    ([20, START, 21], budget(17, [START, 21]), [20, START, 21, *[WORD] * 17, *END]),
    ([WORD, END[0]], budget(2), [WORD, *END]),  # the model had begun the end
    ([END[0], WORD], budget(3), [END[0], WORD, WORD, *END]),
    ([WORD, *END], budget(9), [WORD, *END]),
    ([WORD, CALL], budget(4), [WORD, CALL]),
    ([], budget(2, [START]), []),  # it does not reason
    ([WORD] * 5 + [START], budget(2, [START]), [WORD] * 5 + [START]),
    ([WORD], None, []),
]


@pytest.mark.parametrize(
    "settings",
    [{}, {"speculate": 4, "costs": FAST_DEVICE, **ALWAYS_DRAFTS}],
    ids=["plain", "drafts"],
)
def test_reasoning_ends_at_its_budget_through_preemption_and_drafts(serve, checkpoint, settings):
    driver = serve(checkpoint("tiny-llama"), page_count=9, **settings)
    outputs = [driver.add(PROMPT, 30, writing(*case[:2])).sink for case in CASES]
    driver.finish_all()
    assert driver.resumptions
    assert bool(settings) == any(output.accepted for output in outputs)
    for output, (*_, expected) in zip(outputs, CASES, strict=True):
        assert output.token_ids == (expected + [WORD] * 30)[:30]


def test_the_end_waits_until_the_grammar_allows_it(serve, checkpoint):
    lark = f'start: /é*/ <[{tiny_tokenizers.END}]> "yes"'
    first_byte, second_byte = tiny_tokenizers.byte_level().encode("é").ids[1:]
    sampling = pb.Sampling(
        grammar=serialize_grammar(from_lark(lark)),
        logit_bias={first_byte: 100},
        thinking_budget=pb.ThinkingBudget(max_tokens=3, forced_ids=[tiny_tokenizers.END]),
    )
    (output,) = serve(checkpoint("tiny-llama")).generate([PROMPT], 8, sampling)
    assert output.token_ids[:5] == [first_byte, second_byte] * 2 + [tiny_tokenizers.END]
    assert tiny_tokenizers.byte_level().decode(output.token_ids[5:]) == "yes"
