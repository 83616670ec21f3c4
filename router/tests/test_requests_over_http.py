"""How request bodies are read, and refused."""

import json

import pytest

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import ServerConfig

JSON = {"content-type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
NESTED = json.loads('{"a":' * 150 + "1" + "}" * 150)


@pytest.fixture(autouse=True)
def _endless_output(router):
    router.force(" north")


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, {}),
        ({"seed": 5, "temperature": 1.0, "top_p": 1, "top_k": None}, {}),
        ({"do_sample": True, "temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 1e-30}, {}),
        ({"do_sample": True, "seed": 2**64 - 1}, {"temperature": 1, "seed": 2**64 - 1}),
        ({"top_p": 0.5, "seed": 0}, {"temperature": 1, "top_p": 0.5}),
        ({"top_k": 5_000_000_000, "seed": 1}, {"temperature": 1, "top_k": 2**32 - 1, "seed": 1}),
        ({"temperature": 1e300, "seed": 1}, {"temperature": 1e9, "seed": 1}),
    ],
)
def test_tgis_rules_decide_whether_to_sample(router, parameters, expected):
    parameters = parameters | {"max_new_tokens": 1, "details": True}
    details = router.ok("/generate", inputs="A", parameters=parameters)["details"]
    assert router.shard.last_row.sampling == pb.Sampling(**expected)
    assert details["seed"] == (expected.get("seed", 0) if expected else None)


def test_unseeded_requests_get_seeds_of_their_own(router):
    seeds = set()
    for _ in range(3):
        assert router.ok("/v1/completions", prompt="A")["usage"]["completion_tokens"] == 16
        seeds.add(router.shard.last_row.sampling.seed)
    assert len(seeds) == 3


def test_tgi_cuts_a_long_output_short_where_the_context_ends(router):
    parameters = {"max_new_tokens": 10**6, "details": True, "return_full_text": True}
    answer = router.ok("/generate", inputs="x" * 3000, parameters=parameters)
    assert answer["details"]["generated_tokens"] == 4096 - 3001
    assert answer["generated_text"].startswith("x" * 3000 + " north")


def test_content_parts_and_prompt_lists_of_one_mean_the_plain_form(router):
    def prompt_of(path, **body):
        router.ok(path, max_tokens=1, **body)
        return list(router.shard.last_row.token_ids)

    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    chat = "/v1/chat/completions"
    assert prompt_of(chat, messages=[{"role": "user", "content": parts}]) == prompt_of(
        chat, messages=HELLO
    )
    assert prompt_of("/v1/completions", prompt=["A"]) == prompt_of("/v1/completions", prompt="A")
    assert prompt_of("/v1/completions", prompt=[[7, 8]]) == [7, 8]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "empty"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": "x" * 4095}, "4096 tokens, and the limit is 4095"),
        ({"inputs": "pebble " * 200_000}, "limit of 4095 tokens"),
        ({"inputs": "x" * 4000, "parameters": {"max_new_tokens": 96}}, "limit of 4096"),
        ({"inputs": "A", "parameters": []}, "parameters"),
        *(
            ({"inputs": "A", "parameters": {key: value}}, key)
            for key, value in [
                ("temperature", -1),
                ("temperature", "hot"),
                ("top_k", 0),
                ("top_k", 1.5),
                ("top_p", 0),
                ("top_p", 1.5),
                ("seed", -1),
                ("seed", 2**64),
                ("max_new_tokens", 0),
                ("max_new_tokens", True),
                ("stop", [5]),
                ("stop", ["a"] * 17),
                ("repetition_penalty", 0),
                ("frequency_penalty", 3),
                ("typical_p", 0),
                ("top_n_tokens", 21),
                ("truncate", 4096),
                ("best_of", 2),
                ("best_of", 9),
                ("dry_base", 0.5),
                ("adapter_id", "pirate"),
                ("grammar", {"type": "regex", "value": "(ab["}),
                ("grammar", {"type": "regex"}),
                ("grammar", {"type": "json", "value": {"type": "banana"}}),
                ("grammar", {"type": "json", "value": "{"}),
                ("grammar", {"type": "choice", "value": []}),
                ("grammar", {"type": "lark", "value": "start: missing"}),
            ]
        ),
    ],
)
def test_a_bad_native_request_gets_422_and_its_cause(router, path, body, cause):
    steps = len(router.shard.steps)
    response = router.post(path, json=body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert cause in response.json()["error"]
    assert not any(step.new_rows for step in router.shard.steps[steps:])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": []}, "empty"),
        ("completions", {"prompt": [1, 509]}, "token id 509"),
        ("completions", {"prompt": [-1]}, "token id -1"),
        ("completions", {"prompt": [2**70]}, "token id"),
        ("completions", {"prompt": [1, "a"]}, "prompt"),
        ("completions", {"prompt": [True]}, "prompt"),
        ("completions", {"prompt": ["a"] * 129}, "limit of 128"),
        ("completions", {"prompt": "A", "logit_bias": {"509": 1}}, "logit_bias has the token id"),
        ("completions", {"prompt": "A", "logit_bias": {"5": 101}}, "logit_bias.5"),
        ("completions", {"prompt": "A", "logit_bias": {"x": 1}}, "logit_bias"),
        ("completions", {"prompt": "A", "stop_token_ids": [-1]}, "stop_token_ids"),
        ("completions", {"prompt": "A", "min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ("completions", {"prompt": "A", "logprobs": 21}, "logprobs: 21 is over"),
        ("completions", {"prompt": "A", "n": 2, "best_of": 1}, "best_of"),
        ("completions", {"prompt": "A", "suffix": "B"}, "suffix"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"messages": HELLO, "tools": TOOLS, "tool_choice": "g"}, "function g"),
        ("chat/completions", {"messages": HELLO, "tools": TOOLS * 2}, "same name"),
        (
            "chat/completions",
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            "may not set chat_template",
        ),
        ("chat/completions", {"messages": HELLO, "chat_template_kwargs": NESTED}, "nested over"),
        (
            "chat/completions",
            {"messages": HELLO, "continue_final_message": True, "add_generation_prompt": True},
            "excludes",
        ),
        ("completions", {"prompt": [5] * 4096}, "limit is 4095"),
        ("completions", {"prompt": "A", "max_tokens": 4095}, "limit of 4096"),
        ("completions", {"prompt": "A", "top_p": 2}, "top_p"),
        ("completions", {"prompt": ["A"] * 9, "n": 128}, "1152 outputs; the limit is 1024"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages.0.content"),
        ("chat/completions", {"messages": [{"role": "judge", "content": "A"}]}, "no judges"),
        ("chat/completions", {"messages": HELLO, "max_completion_tokens": 0}, "max_completion"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "part 0: only parts like",
        ),
    ],
)
def test_a_bad_openai_request_gets_400_and_its_cause(router, stream, route, body, cause):
    response = router.post(f"/v1/{route}", json=body | {"stream": stream})
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"", JSON, 400),
        pytest.param(b'{"inputs": "A", "x": [%b[]]}' % (b"[]," * 200_000), JSON, 400, id="wide"),
        (b"{", JSON, 400),
        (b"[]", JSON, 422),
        (b'{"inputs": "\\ud83d"}', JSON, 400),
        (b'{"inputs": "\xff"}', JSON, 400),
        (b'{"inputs": "A", "parameters": {"temperature": NaN}}', JSON, 400),
        pytest.param(b"[" * 100_000, JSON, 400, id="deep"),
        pytest.param(b" " * (ServerConfig.payload_limit + 1), JSON, 413, id="large"),
        (b'{"inputs": "A"}', {"content-type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_body_that_cannot_be_read_gets_a_json_error(router, content, headers, status):
    response = router.post("/generate", content=content, headers=headers)
    assert response.status_code == status
    assert response.json()["error"]


def test_a_byte_order_mark_a_charset_and_a_whole_float_are_accepted(router):
    content = json.dumps({"prompt": "A", "max_tokens": 1.0}).encode("utf-8-sig")
    headers = {"content-type": "application/json; charset=utf-8"}
    assert router.post("/v1/completions", content=content, headers=headers).status_code == 200


def test_unknown_routes_and_methods_get_json_errors(router):
    assert router.get("/nowhere").json()["error"] == "Not Found"
    assert router.get("/v1/completions").json()["error"]["message"] == "Method Not Allowed"
