"""The whole server on a GPU, as a user starts it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from driving import Output
from matching import assert_half_precision_match
from outrider_router.text.tokenizer import ModelTokenizer
from servers import launched

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("attention", ["flashinfer", "flashdecoding"])
def test_bfloat16_matches_with_graphs_and_cache_hits(checkpoint, attention):
    folder = checkpoint("gpu-llama")
    tokenizer = ModelTokenizer(folder)
    texts = ["Salt and black pepper, then north! " * 30 + "boat? " * i for i in range(20)]

    def generate(text):
        parameters = {"max_new_tokens": 80, "details": True}
        tokens = client.ok("/generate", inputs=text, parameters=parameters)["details"]["tokens"]
        prompt = tokenizer.encode(text, add_special_tokens=True)
        return Output(prompt, [t["id"] for t in tokens], [t["logprob"] for t in tokens])

    flags = ("--max-batch-prefill-tokens", 128, "--max-batch-total-tokens", 8192)
    with launched(folder, *flags, env={"ATTENTION": attention}) as client:
        info = client.get("/info").json()
        assert (info["attention"], info["dtype"]) == (attention, "bfloat16")
        assert "CUDA graphs: 35" in client.process.log
        outputs = [generate(texts[0])]
        usage = client.ok("/v1/completions", prompt=texts[1], max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 128
        outputs += ThreadPoolExecutor(len(texts)).map(generate, texts)
    assert_half_precision_match(folder, outputs, torch.bfloat16, "cuda")
