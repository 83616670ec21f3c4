"""The rest of TGI's routes, headers and guards, and what each field sends to a shard."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider_proto import generate_pb2 as pb
from tiny_tokenizers import BOS

HELLO = [{"role": "user", "content": "Hello"}]
TWO = {"max_new_tokens": 2}


@pytest.fixture
def server(tool_router):
    tool_router.force(" north south")
    return tool_router


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_the_root_answers_with_a_list_and_the_full_text(server, path):
    assert server.ok(path, inputs="A", parameters=TWO) == [{"generated_text": "A north south"}]
    *_, last = server.events(
        path, inputs="A", parameters=TWO | {"return_full_text": False}, stream=True
    )
    assert (last["index"], last["generated_text"], last["details"]) == (2, " north south", None)


def test_the_platform_routes_take_either_dialect(server):
    assert server.ok("/invocations", messages=HELLO, max_tokens=1)["object"] == "chat.completion"
    assert server.ok("/invocations", prompt="A", max_tokens=1)["choices"][0]["text"] == " north"
    instances = [{"inputs": "A", "parameters": TWO}, {"messages": HELLO, "max_tokens": 1}]
    assert server.ok("/vertex", instances=instances) == {"predictions": [" north south", " north"]}
    for path, body in [("/invocations", {}), ("/vertex", {"instances": [{"inputs": ""}]})]:
        assert server.post(path, json=body).status_code == 422


def test_tokenize_gives_byte_offsets(server):
    first, *tokens = server.ok("/tokenize", inputs="é north", parameters={"truncate": 1})
    assert first == {"id": BOS, "text": "", "start": 0, "stop": 0}
    assert [(t["text"], t["start"], t["stop"]) for t in tokens] == [
        ("é", 0, 2),
        ("é", 0, 2),
        (" north", 2, 8),
    ]
    chat = server.ok("/chat_tokenize", messages=HELLO)
    assert "".join(token["text"] for token in chat["tokenize_response"]) == chat["templated_text"]
    assert chat["tokenize_response"][0]["id"] != BOS


@pytest.mark.parametrize(("count", "kept"), [(3, " south east"), (1, " east"), (50, None)])
def test_truncate_keeps_the_last_tokens_and_the_bos(server, count, kept):
    text = " north south east" if kept is None else "pebble " * 200_000 + " north south east"
    server.ok("/generate", inputs=text, parameters=TWO | {"truncate": count})
    expected = server.tokenizer.encode(kept or text).ids
    assert list(server.shard.last_row.token_ids) == expected[-count:]


def test_answers_have_tgis_headers(server):
    headers = server.post("/generate", json={"inputs": "🦉!", "parameters": TWO}).headers
    counts = ("x-compute-characters", "x-prompt-tokens", "x-generated-tokens")
    assert [headers[name] for name in counts] == ["2", "6", "2"]
    parts = ("validation-time", "queue-time", "inference-time")
    assert int(headers["x-total-time"]) >= sum(int(headers[f"x-{name}"]) for name in parts)
    assert int(headers["x-time-per-token"]) <= float(headers["x-compute-time"]) * 1000

    body = {"prompt": ["ab", "c"], "max_tokens": 2, "n": 2}
    headers = server.post("/v1/completions", json=body).headers
    assert [headers[name] for name in counts] == ["3", "5", "8"]
    headers = server.post("/v1/completions", json=body | {"stream": True}).headers
    assert {n for n in headers if n.startswith("x-")} == {
        "x-compute-type",
        "x-compute-characters",
        "x-accel-buffering",
        "x-request-id",
    }


def test_the_open_routes_answer(server):
    for path in ("/", "/ping", "/health"):
        assert (server.get(path).status_code, server.head(path).status_code) == (200, 200)
    assert server.get("/v1/models").json()["data"] == [
        {"id": "fake", "object": "model", "created": 0, "owned_by": "fake"}
    ]
    assert server.get("/v1/models/org/name").json()["id"] == "fake"
    assert "/api-doc/openapi.json" in server.get("/docs").text
    assert "/generate_stream" in server.get("/api-doc/openapi.json").json()["paths"]


def test_each_dialects_fields_reach_the_shard_with_their_own_meaning(server):
    shared = {"frequency_penalty": 0.5, "repetition_penalty": 1.5, "typical_p": 0.5, "seed": 3}
    expected = {"repetition_penalty": 1.5, "typical_p": 0.5, "seed": 3, "temperature": 1}
    server.ok("/generate", inputs="A", parameters=TWO | shared | {"watermark": True})
    watermark = pb.Watermark(gamma=0.5, delta=2)
    assert server.shard.last_row.sampling == pb.Sampling(
        **expected, tgi_frequency_penalty=0.5, watermark=watermark
    )

    extras = {"presence_penalty": -1, "min_p": 0.25, "min_tokens": 1}
    dry = {"dry_multiplier": 1, "dry_sequence_breakers": ["nort"]}
    server.ok(
        "/v1/completions",
        prompt="A",
        logit_bias={"7": 2},
        stop_token_ids=[9],
        ignore_eos=True,
        **shared,
        **extras,
        **dry,
    )
    got = server.shard.last_row.sampling
    assert all("nort" in server.tokenizer.decode([i]) for i in got.dry.breaker_ids)
    assert server.shard.script[0] in got.dry.breaker_ids
    dry = pb.Dry(multiplier=1, base=1.75, allowed_length=2, breaker_ids=got.dry.breaker_ids)
    assert got == pb.Sampling(
        **expected, **extras, frequency_penalty=0.5, logit_bias={7: 2}, end_token_ids=[9], dry=dry
    )


def test_stop_token_ids_end_the_output_and_min_tokens_defers_stop_strings(server):
    def text(**fields):
        return server.ok("/v1/completions", prompt="A", **fields)["choices"][0]["text"]

    assert text(stop_token_ids=server.shard.script[1:]) == " north"
    assert text(stop=" south", min_tokens=2) == " north south north"
    assert text(stop="sou", include_stop_str_in_output=True) == " north sou"


def test_a_salt_keeps_cached_pages_apart(server):
    def cached(**salt):
        usage = server.ok("/v1/completions", prompt=[77] * 40, max_tokens=1, **salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [
        cached(),
        cached(cache_salt="a"),
        cached(cache_salt="b"),
        cached(cache_salt="a"),
        cached(),
    ] == [0, 0, 0, 32, 32]


def test_prompt_lists_and_choices_are_indexed_in_order(server):
    body = {"prompt": ["A", [70, 71]], "n": 2, "max_tokens": 2, "echo": True}
    whole = server.ok("/v1/completions", **body)
    second = server.tokenizer.decode([70, 71])
    expected = [f"{prompt} north south" for prompt in ("A", "A", second, second)]
    assert [(c["index"], c["text"]) for c in whole["choices"]] == list(enumerate(expected))
    *chunks, last, done = server.events(
        "/v1/completions", **body, stream=True, stream_options={"include_usage": True}
    )
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert (texts, last["choices"], last["usage"], done) == (expected, [], whole["usage"], "[DONE]")
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (4, 8)


def test_text_offsets_hold_while_a_possible_stop_is_held_back(server):
    body = {"prompt": "A", "max_tokens": 3, "logprobs": 0, "stop": [" north south pole", ""]}
    assert server.ok("/v1/completions", **body)["choices"][0]["logprobs"]["text_offset"] == [
        0,
        6,
        12,
    ]


def test_a_large_body_is_read_like_a_small_one(server):
    body = {"messages": HELLO, "padding": "x" * 500_000}
    assert server.ok("/invocations", **body, max_tokens=1)["object"] == "chat.completion"
    assert (
        server.post("/invocations", json=body | {"max_tokens": 0})
        .json()["error"]
        .startswith("max_tokens:")
    )


def nested_one_of(depth):
    if depth == 0:
        return {"type": "integer"}
    inner = nested_one_of(depth - 1)
    return {
        "oneOf": [
            {
                "type": "object",
                "properties": {k: inner},
                "required": [k],
                "additionalProperties": False,
            }
            for k in "ab"
        ]
    }


CHAIN = {f"r{i}": {"type": "array", "items": {"$ref": f"#/$defs/r{i + 1}"}} for i in range(20_000)}


def with_grammar(kind, value):
    return {"inputs": "A", "parameters": TWO | {"grammar": {"type": kind, "value": value}}}


RULES = "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(100_000)) + 'a100000: "x"'
REFS = {"$ref": "#/$defs/r0", "$defs": CHAIN | {"r20000": {}}}


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"inputs": "pebble " * 215_000}, id="prompt"),
        pytest.param(with_grammar("json", nested_one_of(12)), id="oneOf", marks=pytest.mark.slow),
        pytest.param(with_grammar("regex", "(a{1000}{1000}){1000}"), id="regex"),
        pytest.param(with_grammar("lark", RULES), id="rules"),
        pytest.param(with_grammar("json", REFS), id="refs", marks=pytest.mark.slow),
    ],
)
def test_a_heavy_request_gets_an_answer_or_a_4xx_while_others_are_served(server, body):
    with ThreadPoolExecutor(1) as pool:
        heavy = pool.submit(server.post, "/generate", json=body)
        while not heavy.done():
            assert server.get("/health").status_code == 200
            assert len(list(server.events("/generate_stream", inputs="A", parameters=TWO))) == 2
    assert heavy.result().status_code in (200, 400, 422), heavy.result().text
    server.ok(
        "/generate",
        inputs="A",
        parameters=TWO | {"grammar": {"type": "regex", "value": str(id(body))}},
    )


def test_the_key_the_origins_and_the_caps_are_the_operators(start_router):
    flags = (
        "--cors-allow-origin",
        "https://a.example",
        "--disable-grammar-support",
        "--payload-limit",
        500,
        "--max-stop-sequences",
        1,
    )
    env = {
        "API_KEY": "Secret",
        "COMPUTE_TYPE": "big",
        "AIP_PREDICT_ROUTE": "/p",
        "AIP_HEALTH_ROUTE": "/h",
    }
    with start_router("byte_level", *flags, env=env) as router:
        router.force(" north")
        body = {"inputs": "A", "parameters": TWO}
        for path in ("/", "/generate", "/chat_tokenize", "/v1/completions", "/p"):
            for key in ("", "Bearer secret", "Secret"):
                assert (
                    router.post(path, json=body, headers={"authorization": key}).status_code == 401
                )
        assert (router.get("/h").status_code, router.get("/info").status_code) == (200, 401)

        router.headers["authorization"] = "Bearer Secret"
        assert router.ok("/p", instances=[body]) == {"predictions": [" north north"]}
        headers = router.post(
            "/generate", json=body, headers={"origin": "https://a.example"}
        ).headers
        assert headers["access-control-allow-origin"] == "https://a.example"
        assert headers["x-compute-type"] == "big"
        for more, status in [
            ({"grammar": {"type": "regex", "value": "a"}}, 422),
            ({"stop": ["a", "b"]}, 422),
            ({"x": "x" * 500}, 413),
        ]:
            assert (
                router.post("/generate", json=body | {"parameters": TWO | more}).status_code
                == status
            )


def test_adapters_are_fixed_without_the_flag(router):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        refused = router.post(path, json={"lora_name": "a", "lora_path": "b"})
        assert refused.status_code == 403
        assert "--runtime-adapters" in refused.json()["error"]["message"]
