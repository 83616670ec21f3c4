"""SmolLM2-135M-Instruct behind the real launcher, used through real clients."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from checkpoints import HUB_IDS
from driving import Output
from matching import Reference, assert_greedy_match

MODEL = HUB_IDS["smollm2"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def generate(server, tokenizer, text, **parameters):
    answer = server.ok("/generate", inputs=text, parameters=parameters | {"details": True})
    tokens = answer["details"]["tokens"]
    output = Output(
        tokenizer(text)["input_ids"], [t["id"] for t in tokens], [t["logprob"] for t in tokens]
    )
    assert answer["generated_text"] == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    return output


def test_the_printed_request_works_as_pasted(server):
    command = re.search(r"^curl .*", server.process.log, re.MULTILINE)[0]
    answer = subprocess.run(command, shell=True, capture_output=True, check=True).stdout
    assert "Paris" in json.loads(answer)["generated_text"]


def test_limits_size_themselves_and_the_address_is_loopback(server):
    info = server.get("/info").json()
    assert server.get("/health").status_code == 200
    assert server.base_url.host == "127.0.0.1"
    assert (info["model_id"], len(info["model_sha"]), info["dtype"]) == (MODEL, 40, "float32")
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (8191, 8192)
    assert info["max_batch_total_tokens"] >= 8192


def test_only_the_shard_loads_torch(server):
    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    server.ok("/generate", inputs="A", parameters={"grammar": {"type": "regex", "value": "b"}})
    loaded = {child.cmdline()[3]: has_torch(child.pid) for child in server.process.children()}
    assert loaded == {
        "outrider_shard": True,
        "outrider_router": False,
        "outrider_router.inputs.structured_output.worker": False,
    }
    assert not has_torch(server.process.popen.pid)


def test_concurrent_requests_match_transformers_beside_bad_ones(server, tokenizer, checkpoint):
    texts = ["def fibonacci(n):", "Once upon a time", "1, 2, 3, " * 90, "🦉 means"]
    with ThreadPoolExecutor(len(texts)) as pool:
        jobs = [pool.submit(generate, server, tokenizer, t, max_new_tokens=12) for t in texts]
        for body in ({"inputs": ""}, {"inputs": "pebble " * 9000}):
            assert server.post("/generate", json=body).status_code == 422
    assert_greedy_match(Reference(checkpoint("smollm2")), [job.result() for job in jobs])


def test_a_seed_gives_the_same_tokens_alone_and_among_others(server, tokenizer):
    def sample(**parameters):
        parameters |= {"do_sample": True, "max_new_tokens": 16}
        return generate(server, tokenizer, "A small boat", **parameters).token_ids

    alone = sample(seed=913)
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(sample, top_p=0.9), pool.submit(sample), pool.submit(sample, top_k=9)]
        assert pool.submit(sample, seed=913).result() == alone
    assert all(other.result() for other in others)
    assert sample(seed=914) != alone


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-12}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(server, tokenizer, narrow):
    greedy = generate(server, tokenizer, "A small boat", max_new_tokens=5)
    sampled = generate(server, tokenizer, "A small boat", max_new_tokens=5, **narrow)
    assert sampled.token_ids == greedy.token_ids


def test_openais_client_chats_streamed_and_not(client, tokenizer):
    request = {"model": MODEL, "messages": QUESTION, "temperature": 0, "logprobs": True}
    whole = client.chat.completions.create(**request)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert whole.usage.prompt_tokens == len(prompt)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content

    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
def test_openais_client_completes_token_ids_with_logprobs(server, client, tokenizer):
    expected = generate(server, tokenizer, "Salt and", max_new_tokens=4)
    (choice,) = client.completions.create(
        model=MODEL, prompt=expected.prompt, max_tokens=4, temperature=0, logprobs=0
    ).choices
    assert "".join(choice.logprobs.tokens) == choice.text == tokenizer.decode(expected.token_ids)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="limit of 8192"):
        client.completions.create(model=MODEL, prompt="Salt", max_tokens=8192, stream=True)
