"""Embedding, reranking and speech on a GPU, as a user starts them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from driving import random_prompts
from encoder_decoders import complete_all
from matching import assert_half_precision_match
from servers import launched

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "mode"), [("gpu-qwen3", "last-token"), ("gpu-qwen3", "mean"), ("gpu-qwen3.5", "mean")]
)
def test_a_decoder_embeds_in_graphs_in_chunks_and_from_its_prefix_cache(checkpoint, name, mode):
    folder, inputs = checkpoint(name), random_prompts([3, 40, 300, 900, 900, 900, *[17] * 40])

    @torch.no_grad()
    def by_transformers(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).model
        states = [model(torch.tensor([ids]))[0][0].float() for ids in inputs]
        return torch.stack([one.mean(0) if mode == "mean" else one[-1] for one in states]).to(dtype)

    exact = by_transformers(torch.float32)
    allowed = 2 * (by_transformers(torch.bfloat16) - exact).abs()
    flags = ("--pooling", mode, "--dtype", "bfloat16", "--max-batch-prefill-tokens", 2048)
    with launched(folder, *flags, "--max-batch-total-tokens", 16384) as client:
        for count in (2, len(inputs), len(inputs)):
            answer = client.ok("/v1/embeddings", input=inputs[:count], add_special_tokens=False)
            found = torch.tensor([one["embedding"] for one in answer["data"]])
            errors = (found - exact[:count]).abs()
            assert errors.mean() <= allowed[:count].mean()
            assert errors.max() <= allowed.max()
        assert client.metrics()["outrider_cached_tokens_total"] > 2000
        assert "warm-up missed" not in client.process.log


@pytest.mark.parametrize("name", ["gpu-bart", "gpu-t5"])
def test_an_encoder_decoder_matches_and_no_request_waits_for_a_compile(checkpoint, name):
    with launched(checkpoint(name), "--cuda-graphs", "1,4,32") as client:
        assert client.get("/info").json()["tier"] == "native"
        outputs = complete_all(client, random_prompts([7]), 20)
        outputs += complete_all(client, random_prompts(range(1, 400, 20), seed=1), 40)
        assert "WARNING" not in client.process.log
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, "cuda")
