"""Clients that are slow, stalled or too many, and shards that go away."""

import json
import socket
from contextlib import ExitStack

import pytest

import tiny_tokenizers
from servers import Process, open_request, parse_events, wait_until

LIMIT = 200_000
HEAD = "POST /generate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n"


@pytest.fixture(scope="module")
def guarded_router(start_router):
    flags = ("--client-timeout", 1, "--stream-keep-alive", 1, "--payload-limit", LIMIT)
    with start_router("byte_level", *flags) as router:
        yield router


@pytest.fixture
def strict(guarded_router):
    guarded_router.force(" north south east")
    guarded_router.shard.steps.clear()
    yield guarded_router
    guarded_router.shard.before_step = lambda step: None
    assert "Traceback" not in guarded_router.process.log


def connect(router, sent=""):
    connection = socket.create_connection((router.base_url.host, router.base_url.port), 60)
    connection.sendall(sent.encode())
    return connection


def refusal(connection):
    """The status and the message, once the server has closed the connection."""
    head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]


def test_a_client_that_stops_sending_is_cut_off(strict):
    with (
        connect(strict) as silent,
        connect(strict, "POST /generate HTTP/1.1\r\nHost") as in_head,
        connect(strict, HEAD.format(99) + "{") as in_body,
    ):
        assert silent.recv(1) == b""
        assert refusal(in_head) == (408, "the headers arrive too slowly")
        assert refusal(in_body) == (408, "the body arrives too slowly")


@pytest.mark.parametrize("start", ["POST /generate HTTP/1.1\r\nX: ", HEAD.format(9999)])
def test_a_trickle_does_not_keep_a_connection_open(strict, start):
    with connect(strict, start) as connection:
        connection.settimeout(0.05)
        for _ in range(1000):
            try:
                connection.sendall(b" ")
                answer = connection.recv(12)
                break
            except TimeoutError:
                pass
        assert answer == b"HTTP/1.1 408"


def test_what_is_not_http_or_has_endless_headers_gets_json(strict):
    with connect(strict, "hello\r\n\r\n") as junk:
        assert refusal(junk) == (400, "the request is not valid HTTP")
    with connect(strict, "GET / HTTP/1.1\r\nX: ".ljust(2**16 + 1, "a")) as endless:
        assert refusal(endless)[0] == 431


def test_a_client_that_stops_reading_loses_its_place(strict):
    def dropped():
        return strict.metrics()['tgi_request_failure{err="dropped"}']

    before = dropped()
    body = {"prompt": "A", "max_tokens": 3000, "stream": True, "n": 16, "logprobs": 0}
    with open_request(strict, "/v1/completions", **body):
        wait_until(lambda: dropped() > before)
    assert strict.metrics()['outrider_kv_pages{state="held"}'] == 0


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(start_router):
    large = {"inputs": "A", "parameters": {"max_new_tokens": 1}, "padding": "x" * 150_000}
    with start_router("byte_level", "--payload-limit", LIMIT) as router:
        with ExitStack() as stack:

            def is_refused_after_one_more():
                stack.enter_context(connect(router, HEAD.format(LIMIT) + " " * (LIMIT - 1)))
                return router.post("/generate", json=large).status_code == 429

            wait_until(is_refused_after_one_more)
            router.ok("/generate", **large | {"padding": ""})
        wait_until(lambda: router.post("/generate", json=large).status_code == 200)


def test_a_stream_is_kept_alive_until_lost_shards_are_back(strict):
    shard, body = strict.shard, {"prompt": "A", "max_tokens": 12, "stream": True}
    shard.hold_at(5)
    with strict.stream("POST", "/v1/completions", json=body) as response:
        wait_until(lambda: not shard.gate.is_set())
        shard.stop()
        wait_until(lambda: strict.get("/health").status_code == 503)
        assert (strict.get("/live").status_code, strict.metrics()["outrider_ready"]) == (200, 0)
        chunks, text = response.iter_text(), ""
        while not text.endswith("\n:\n\n"):
            text += next(chunks)
        with open_request(strict, "/v1/completions", prompt="A", max_tokens=1) as newcomer:
            shard.start()
            assert newcomer.recv(12) == b"HTTP/1.1 200"
        *events, _ = parse_events([text, *chunks])
    assert "".join(event["choices"][0]["text"] for event in events) == " north south east" * 4
    assert strict.get("/health").status_code == 200
    assert strict.metrics()['outrider_restarts_total{component="shards"}'] == 1


def test_shards_that_come_back_with_another_model_end_the_router(start_router):
    with start_router("byte_level") as router:
        router.shard.hold_at(5)
        events = router.events("/generate_stream", inputs="A")
        next(events)
        router.shard.stop()
        router.shard.VOCAB_SIZE = 600
        router.shard.start()
        assert list(events)[-1]["error"] == "the server has lost its model"
        assert router.process.popen.wait(30) == 1
        assert "another vocab_size" in router.process.log.splitlines()[-1]


def test_a_models_own_code_runs_only_when_asked(tmp_path):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise ValueError('the code has run')")

    def last_words(*flags):
        arguments = (tmp_path, "--socket", tmp_path / "s", "--port", 0, *flags)
        env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
        with Process("outrider_router", *arguments, env=env) as process:
            assert process.popen.wait(60) == 1
            return process.log.splitlines()[-1]

    assert "--trust-remote-code" in last_words()
    assert "the code has run" in last_words("--trust-remote-code")
