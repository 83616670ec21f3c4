"""Requests that do not run to their end: disconnects, overload, failures and shutdown."""

import math
import socket

import pytest

from servers import open_request, parse_events, wait_until

MAX_STEPS_IN_FLIGHT = 4


@pytest.fixture
def shard(router):
    router.force(" north")
    router.ok("/v1/completions", prompt="A", max_tokens=1)  # flushes earlier tests' steps
    router.shard.steps.clear()
    yield router.shard
    router.shard.before_step = lambda step: None
    router.shard.logprob = -0.5
    router.shard.gate.set()


def is_full(router):
    """The limit on requests is checked before their content."""
    return router.post("/generate", json={"inputs": ""}).status_code == 429


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"inputs": "A"}),
        ("/generate_stream", {"inputs": "A"}),
        ("/v1/completions", {"prompt": "A", "max_tokens": 2000}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "A"}], "stream": True}),
    ],
)
def test_a_disconnect_stops_running_and_queued_work_and_frees_its_pages(router, shard, path, body):
    shard.hold_at(20)
    with open_request(router, path, **body):
        wait_until(lambda: not shard.gate.is_set())
        with open_request(router, path, **body):  # it stays queued, since no step can be sent
            wait_until(lambda: router.metrics()["tgi_queue_size"])
            assert is_full(router)
        wait_until(lambda: not is_full(router))
    with open_request(router, "/v1/completions", prompt=[9] * 4095, max_tokens=1) as whole_pool:
        shard.gate.set()
        assert whole_pool.recv(100).startswith(b"HTTP/1.1 200")

    assert sum(bool(step.decode.rows) for step in shard.steps) <= 20 + 2 * MAX_STEPS_IN_FLIGHT
    assert sum(len(step.new_rows) for step in shard.steps) == 2


def test_surplus_requests_get_429_while_health_stays_200(router, shard):
    shard.gate.clear()
    body = {"prompt": "A", "max_tokens": 1}
    with (
        open_request(router, "/v1/completions", **body) as first,
        open_request(router, "/v1/completions", **body) as second,
    ):
        wait_until(lambda: is_full(router))
        refused = router.post("/v1/completions", json=body | {"stream": True})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
        assert refused.headers["retry-after"] == "1"
        assert router.get("/health").status_code == 200
        shard.gate.set()
        assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_does_not_read_holds_up_no_step(router, shard):
    router.force("x")
    body = {"prompt": "A", "max_tokens": 4000, "stream": True, "logprobs": 0}
    with open_request(router, "/v1/completions", **body):
        wait_until(lambda: len(shard.steps) == 4000)
        assert router.ok("/v1/completions", prompt="A", max_tokens=2)["choices"][0]["text"] == "xx"


def test_a_stream_goes_on_after_a_failed_step(router, shard):
    router.force(" north south east")
    shard.before_step = lambda step: setattr(shard, "fail_next", len(shard.steps) == 5)
    *chunks, _ = router.events("/v1/completions", prompt="A", max_tokens=12, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " north south east" * 4
    assert shard.steps[-1].epoch == shard.steps[0].epoch + 1


def test_an_error_before_the_first_token_gets_its_status(router, shard):
    shard.before_step = lambda step: setattr(shard, "fail_next", True)
    response = router.post("/generate_stream", json={"inputs": "A"})
    assert response.status_code == 424
    assert response.json() == {"error": "boom", "error_type": "generation"}


def test_logits_that_are_not_finite_end_the_stream_with_an_error(router, shard):
    shard.before_step = lambda step: len(shard.steps) == 3 and setattr(shard, "logprob", math.nan)
    *tokens, last = router.events("/generate_stream", inputs="A")
    assert len(tokens) == 2
    assert "not finite" in last["error"]


@pytest.mark.parametrize(("ending", "exit_code"), [("sigterm", 0), ("shard lost", 1)])
def test_an_open_stream_gets_an_error_event_when_the_server_must_end(own_router, ending, exit_code):
    own_router.force(" north")
    own_router.shard.hold_at(5)
    with own_router.stream("POST", "/generate_stream", json={"inputs": "A"}) as response:
        if ending == "sigterm":
            own_router.process.popen.terminate()
        else:
            own_router.shard.stop()
        *_, last = parse_events(response.iter_text())
    assert last["error_type"] == "incomplete_generation"
    assert own_router.process.popen.wait(30) == exit_code
    assert "Traceback" not in own_router.process.log


def test_a_body_still_arriving_at_the_end_of_the_drain_gets_a_json_503(own_router):
    with socket.create_connection((own_router.base_url.host, own_router.base_url.port)) as slow:
        head = "POST /generate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 99"
        slow.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        own_router.process.popen.terminate()
        answer = slow.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 503")
    assert b'"error_type":"incomplete_generation"' in answer
    assert "Traceback" not in own_router.process.log
