"""Prompt logprobs that start from the prefix cache, against transformers."""

import pytest
import torch

from driving import random_prompts
from matching import Reference
from outrider_proto import generate_pb2 as pb


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gemma2", "tiny-qwen3.5"])
def test_prompts_with_one_preamble_get_the_models_scores(serve, checkpoint, name):
    """With a full cache, a window and a state; one after another, and at once."""
    driver, reference = serve(checkpoint(name)), Reference(checkpoint(name))
    preamble, *endings = random_prompts([64, 9, 20, 1, 16, 5])
    sampling, outputs = pb.Sampling(top_logprobs=2), []
    for together in (endings[:2], endings[2:]):
        for ending in together:
            outputs.append(driver.add(preamble + ending, 2, sampling, score_prompt=True).sink)
        driver.finish_all()
    assert [output.cached_tokens for output in outputs[2:]] == [48] * 3
    for output in outputs:
        prompt, whole = output.prompt, reference.prompt_logprobs(output.prompt)
        logprobs, tops = zip(*output.scores, strict=True)
        expected = whole[range(len(prompt) - 1), prompt[1:]]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        at_tops = whole.gather(1, torch.tensor(tops))
        torch.testing.assert_close(at_tops, whole.topk(2).values, atol=1e-3, rtol=0)
