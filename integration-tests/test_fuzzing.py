"""Generated requests never get a 5xx."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from servers import launched


@pytest.fixture
def tiny(checkpoint, cache_tokens):
    flags = ("--max-batch-total-tokens", cache_tokens, "--max-batch-prefill-tokens", 96)
    with launched(checkpoint("tiny-llama"), *flags, "--max-concurrent-requests", 24) as server:
        yield server
        assert server.ok("/v1/completions", prompt="A")["choices"]
        assert not re.search("Traceback|failed", server.process.log), server.process.log


@pytest.mark.slow
@pytest.mark.parametrize("cache_tokens", [128])  # most of its requests run until that is full
def test_a_seeded_schemathesis_run_finds_no_server_error_nor_an_undescribed_answer(tiny, tmp_path):
    run = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            str(tiny.base_url.join("/api-doc/openapi.json")),
            *("--checks", "not_a_server_error,response_schema_conformance"),
            *("--seed", "1", "--max-examples", "25", "--phases", "examples,fuzzing"),
            *("--request-timeout", "60", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:]
    assert int(re.search(r"(\d+) generated", run.stdout)[1]) > 200


FORMATS = [
    {"type": "json_object"},
    {"type": "regex", "value": ""},
    {"type": "choice", "value": ["森", "a b"]},
]
SAMPLING = {
    "temperature": [0, 1e-5, 0.7, 1e300],
    "top_k": [1, 7, 10**30],
    "top_p": [1e-300, 0.5, 1],
    "min_p": [1e-300, 1],
    "typical_p": [1e-300, 0.5],
    "repetition_penalty": [1e-300, 1.2, 1e300],
    "frequency_penalty": [-2, 2],
    "watermark": [True],
    "dry_multiplier": [0.8, 100],
    "dry_sequence_breakers": [[], ["a"]],
    "stop": ["a", ["\ufffd", "</s>"]],
}
OPENAI = SAMPLING | {
    "n": [2],
    "seed": [-1, 2**64 - 1],
    "presence_penalty": [-2, 2],
    "logit_bias": [{"2": 100}, {"2": -100, "508": 100}],
    "min_tokens": [3],
    "stop_token_ids": [list(range(509))],
    "ignore_eos": [True],
    "cache_salt": ["a"],
    "priority": [-3, 3],
    "response_format": FORMATS,
    "stream": [True],
    "stream_options": [{"include_usage": True}],
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize("cache_tokens", [640])
@pytest.mark.slow
def test_valid_fields_work_in_any_combination(tiny):
    """Most of what schemathesis makes up is refused. These all run, at once and short of pages."""
    draw = random.Random(0)

    def some(choices):
        return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.3}

    requests = []
    for _ in range(60):
        text = "north east " * draw.randint(1, 30)
        native = SAMPLING | {"grammar": FORMATS, "top_n_tokens": [20], "truncate": [1, 9]}
        native |= {"decoder_input_details": [True], "details": [True]}
        completion = some(OPENAI | {"echo": [True], "logprobs": [0, 20]})
        chat = some(OPENAI | {"logprobs": [True], "top_logprobs": [20], "tools": [TOOLS]})
        requests += [
            ("/generate", {"inputs": text, "parameters": some(native) | {"max_new_tokens": 20}}),
            ("/v1/completions", completion | {"prompt": [text, [5]], "max_tokens": 20}),
            (
                "/v1/chat/completions",
                chat | {"messages": [{"role": "user", "content": "A"}], "max_tokens": 20},
            ),
        ]
    with ThreadPoolExecutor(6) as pool:
        responses = pool.map(lambda request: tiny.post(request[0], json=request[1]), requests)
    for request, response in zip(requests, responses, strict=True):
        assert response.status_code == 200, (request, response.text)
        assert '"error_type"' not in response.text, (request, response.text)
