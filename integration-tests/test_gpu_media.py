"""Pictures, video and audio on a GPU, as a user starts them."""

import pytest
import torch

from driving import Output
from matching import assert_half_precision_match
from pictures import markdown, picture
from seeing import Processor
from servers import launched

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["gpu-qwen3-vl", "gpu-qwen3.5-vl"])
def test_deepstack_and_interleaved_mrope_match_in_graphs(checkpoint, device, name):
    folder, outputs = checkpoint(name), []
    wide, tall = picture(90, 57), picture(41, 100, 1)
    flags = ("--dtype", "bfloat16", "--max-batch-total-tokens", 8192, "--cuda-graphs", "1,8")
    with launched(folder, *flags) as client:
        for parts in ([wide, "North?"], [wide, "South?"], ["A", tall, wide, "?"], ["A boat"]):
            parameters = {"max_new_tokens": 20, "details": True}
            found = client.ok("/generate", inputs=markdown(*parts), parameters=parameters)
            tokens = found["details"]["tokens"]
            ids, logprobs = ([token[key] for token in tokens] for key in ("id", "logprob"))
            prompt, inputs = Processor(folder).of_parts(parts)
            outputs.append(Output(prompt, ids, logprobs, inputs=inputs))
        assert client.metrics()["outrider_cached_tokens_total"] > 0
        assert "warm-up missed" not in client.process.log
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)
