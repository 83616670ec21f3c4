"""The model's own logprobs under every sampler, and the lists that forbid tokens."""

import pytest
import torch
import transformers as hf

from driving import FAST_DEVICE
from matching import NEAR_TIE, Reference
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import from_regex, serialize_grammar

PROMPT = [7, 8, 9, 20, 7, 8, 9, 21, 30, 7, 8, 9, 20, 7, 8]
LOOP = {7: 9.0, 8: 9.0, 9: 9.0, 20: 8.0}
SAMPLERS = [
    {},
    {"temperature": 0.2, "top_p": 0.5},
    {"temperature": 1.5, "top_k": 2, "min_p": 0.2, "typical_p": 0.6},
    {"repetition_penalty": 1.5, "presence_penalty": 1, "logit_bias": LOOP},
    {"temperature": 0.7, "grammar": serialize_grammar(from_regex("[a-z]{200}"))},
    {
        "temperature": 1,
        "allowed_token_ids": [11, 12],
        "watermark": pb.Watermark(gamma=0.5, delta=2),
    },
]


def rankings(output):
    return [top for extras in output.extras for top in extras.top]


@pytest.mark.parametrize("rows_at_once", [128, 2])
@pytest.mark.parametrize("beside_others", [False, True])
def test_raw_logprobs_are_the_models_own_and_change_no_token(
    serve, checkpoint, monkeypatch, rows_at_once, beside_others
):
    monkeypatch.setattr("outrider_shard.sampling.sampler._ROWS_PER_CHUNK", rows_at_once)
    reference = Reference(checkpoint("tiny-llama"))
    driver = serve(checkpoint("tiny-llama"), page_count=14, costs=FAST_DEVICE)
    raw, usual = [], []
    for index, asked in enumerate(SAMPLERS):
        sampling = pb.Sampling(**asked, raw_logprobs=True, top_logprobs=index)
        raw.append(driver.add(PROMPT, 24, sampling).sink)
        if not beside_others:
            continue
        usual.append(driver.add(PROMPT, 24, pb.Sampling(**asked)).sink)
    driver.finish_all()

    for count, output in enumerate(raw):
        expected = reference.logits(output).log_softmax(-1)
        chosen = expected[range(24), output.token_ids].tolist()
        assert output.logprobs == pytest.approx(chosen, abs=1e-3)
        tops = rankings(output)
        assert len(tops) == (24 if count else 0)
        for top, own in zip(tops, expected, strict=False):
            assert list(top.logprobs) == pytest.approx(own.topk(count).values.tolist(), abs=1e-3)
            assert list(top.logprobs) == pytest.approx(own[list(top.token_ids)].tolist(), abs=1e-3)
    if beside_others:
        assert [one.token_ids for one in usual] == [one.token_ids for one in raw]
        assert usual[1].logprobs != pytest.approx(raw[1].logprobs, abs=0.1)


def test_named_tokens_are_reported_best_first_in_place_of_the_likeliest(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"))
    lists = [[300, 5, 41, 5], [], [0]]
    outputs = [
        driver.add(
            PROMPT, 3, pb.Sampling(raw_logprobs=True, top_logprobs=2, logprob_token_ids=ids)
        ).sink
        for ids in lists
    ]
    driver.finish_all()
    expected = Reference(checkpoint("tiny-llama")).logits(outputs[0]).log_softmax(-1)
    for ids, output in zip(lists, outputs, strict=True):
        for top, own in zip(rankings(output), expected, strict=True):
            wanted = sorted(set(ids), key=lambda i: -own[i]) or own.topk(2).indices.tolist()
            assert list(top.token_ids) == wanted
            assert list(top.logprobs) == pytest.approx(own[wanted].tolist(), abs=1e-3)


@pytest.mark.parametrize("costs", [None, FAST_DEVICE], ids=["one-pass", "repeats"])
def test_bad_words_and_allowed_tokens_choose_as_transformers_does(serve, checkpoint, costs):
    reference = Reference(checkpoint("tiny-llama"))
    driver = serve(checkpoint("tiny-llama"), page_count=9, costs=costs)
    allowed = [7, 8, 9, 20, 21]
    (free,) = driver.generate([PROMPT], 40, pb.Sampling(allowed_token_ids=allowed))
    said = free.token_ids
    # The last would ban the first token, if the prompt counted.
    all_bans = [[said[:1]], [said[2:4], said[5:8]], [said[20:24]], [[PROMPT[-1], said[0]]]]
    outputs = []
    for bans in all_bans:
        banned = [pb.TokenIds(ids=ids) for ids in bans]
        sampling = pb.Sampling(allowed_token_ids=allowed, banned_sequences=banned)
        outputs.append(driver.add(PROMPT, 40, sampling).sink)
    driver.finish_all()
    assert driver.resumptions
    assert all(output.token_ids != said for output in outputs[:3])

    for bans, output in zip(all_bans, outputs, strict=True):
        ban = hf.NoBadWordsLogitsProcessor(bans)
        for index, scores in enumerate(reference.logits(output)):
            so_far = torch.tensor([[0] * 4 + output.token_ids[:index]])
            scores = ban(so_far, scores[None])[0]
            token = output.token_ids[index]
            assert token in allowed
            assert scores[allowed].max() - scores[token] < NEAR_TIE


def test_lists_that_leave_no_token_are_an_error_of_their_row_alone(serve, checkpoint):
    driver = serve(checkpoint("tiny-llama"), costs=FAST_DEVICE)
    run = pb.TokenIds(ids=[9] * 7)
    six_at_most = pb.Sampling(allowed_token_ids=[9], banned_sequences=[run])
    against_grammar = pb.Sampling(
        allowed_token_ids=[0], grammar=serialize_grammar(from_regex("a+"))
    )
    first, second = (driver.add(PROMPT, 9, one).sink for one in (six_at_most, against_grammar))
    neighbour = driver.add(PROMPT, 9).sink
    while not first.extras:
        earlier = len(first.token_ids)
        driver.schedule(), driver.update()
    driver.finish_all()
    assert first.extras[0].error.startswith("bad_words leaves no token")
    assert earlier < earlier + first.extras[0].tokens_before_error == 6
    assert second.extras[0].error.startswith("allowed_token_ids leaves no token")
    assert not neighbour.extras
