"""Clients that read an answer of megabytes slowly, or not at all."""

import http.client
import logging
import socket
import threading
import time

import pytest
import uvicorn
from starlette.responses import Response, StreamingResponse

from outrider_router.api.library_overrides import guarded_protocol
from outrider_router.api.middleware.request_context import RequestContextMiddleware
from outrider_router.telemetry.spans import SpanSettings
from servers import wait_until

PIECES = [bytes(1 << 20)] * 16  # more than the kernel buffers
ANSWER = b"".join(PIECES)


async def answer(scope, receive, send):
    response = StreamingResponse(PIECES) if scope["path"] == "/stream" else Response(ANSWER)
    await response(scope, receive, send)


@pytest.fixture(scope="module")
def address():
    """The router's HTTP layer, with a client timeout and a keep-alive time of one second."""
    config = uvicorn.Config(
        RequestContextMiddleware(answer, SpanSettings(), {}),
        http=guarded_protocol(1),
        timeout_keep_alive=1,
        ws="none",
        lifespan="off",
        log_config=None,
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        yield listening.getsockname()
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(address):
    client = http.client.HTTPConnection(*address)
    client.sock = socket.socket()
    client.sock.settimeout(60)
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.sock.connect(address)
    yield client
    client.close()


@pytest.fixture
def outcome(caplog):
    caplog.set_level(logging.INFO, "outrider_router")

    def logged():
        lines = wait_until(lambda: [r.fields for r in caplog.records if r.msg == "request"])
        return [lines[0].get(name) for name in ("status", "failure", "cause")]

    return logged


def test_a_slow_reader_gets_its_whole_answer_and_keeps_its_connection(client, outcome):
    client.request("POST", "/whole")
    response, content = client.getresponse(), b""
    for _ in range(50):  # over two timeouts, in which the kernel takes nothing more from the server
        content += response.read(8192)
        time.sleep(0.05)
    assert len(content + response.read()) == len(ANSWER)
    assert outcome() == [200, None, None]
    client.request("HEAD", "/whole")
    assert client.getresponse().status == 200


@pytest.mark.parametrize("path", ["/whole", "/stream"])
def test_a_client_that_reads_nothing_is_dropped_and_the_log_says_so(client, outcome, path):
    client.request("POST", path)
    assert outcome() == [None, "dropped", "the client has read nothing for 1 s (--client-timeout)"]
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        client.getresponse().read()


def test_a_client_that_leaves_in_the_middle_is_not_logged_as_answered(client, outcome):
    client.request("POST", "/whole")
    client.getresponse().read(8192)
    client.close()
    assert outcome() == [None, "dropped", "the client has left"]
