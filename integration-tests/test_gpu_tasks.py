"""Embedding, reranking and speech on a GPU, as a user starts them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from driving import random_prompts
from encoder_decoders import complete_all
from matching import assert_half_precision_match
from servers import launched
from tiny_encoders import one_by_one, random_texts, save_encoder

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


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("bert", "float16"), ("mpnet", "float16")),
        *(("modernbert", "bfloat16"), ("gemma3_text", "bfloat16")),
    ],
)
def test_an_encoder_matches_in_short_and_long_steps(device, tmp_path, name, dtype):
    exact = save_encoder(name, tmp_path)
    rounded = AutoModel.from_pretrained(tmp_path, dtype=dtype).to(device)
    texts = random_texts([1, 2, 17, 64, 130, 198, *range(100, 190)])
    inputs = [ids.tolist() for ids, _ in texts]

    def embed(inputs):
        return torch.tensor(
            client.ok("/embed", inputs=inputs, normalize=False, add_special_tokens=False)
        )

    def means(model):
        return torch.stack([hidden.mean(0) for hidden in one_by_one(model, texts)])

    with launched(tmp_path, "--pooling", "mean") as client, ThreadPoolExecutor(4) as threads:
        assert client.get("/info").json()["dtype"] == dtype
        results = [embed(inputs), torch.cat([*threads.map(embed, ([one] for one in inputs))])]
        assert "WARNING" not in client.process.log
    expected = means(exact)
    theirs = (means(rounded) - expected).abs()
    for ours in ((found - expected).abs() for found in results):
        assert ours.mean() <= 2 * theirs.mean()
        assert ours.max() <= 2 * theirs.max()
