"""A large batch is sampled in slices of rows, which changes no result."""

import pytest

from driving import random_prompts
from outrider_proto import generate_pb2 as pb
from outrider_shard.runner import model_runner

SAMPLINGS = [
    pb.Sampling(temperature=1, seed=1),
    pb.Sampling(temperature=1, seed=2, top_p=0.7, top_logprobs=2, raw_logprobs=True),
    pb.Sampling(repetition_penalty=3, top_logprobs=1),
    pb.Sampling(),
]


def test_slices_give_each_row_its_own_tokens_and_logprobs(serve, checkpoint, monkeypatch):
    def generate():
        driver, prompts = serve(checkpoint("tiny-llama"), grammars=False), random_prompts([9] * 8)
        outputs = [driver.add(p, 6, s).sink for p, s in zip(prompts, SAMPLINGS * 2, strict=True)]
        driver.finish_all()
        return outputs

    def top_ids(output):
        return [top.token_ids for extras in output.extras for top in extras.top]

    whole = generate()
    monkeypatch.setattr(model_runner, "_SLICE_LOGITS", 0)
    monkeypatch.setattr(model_runner, "_MIN_SLICE_ROWS", 3)
    for sliced, expected in zip(generate(), whole, strict=True):
        assert (sliced.token_ids, top_ids(sliced)) == (expected.token_ids, top_ids(expected))
        assert sliced.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
