"""Ordinary HTTP clients, however they frame a request."""

import gzip
import http.client
import json
import shutil
import socket
import ssl
import subprocess

import pytest

from servers import parse_events, wait_until

BODY = json.dumps({"inputs": "A", "parameters": {"max_new_tokens": 2}}).encode()
ANSWER = {"generated_text": " north north"}
JSON = {"content-type": "application/json"}
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
JAVA = """
import java.net.URI;
import java.net.http.*;
class Post {
  public static void main(String[] arguments) throws Exception {
    var client = HttpClient.newHttpClient();
    var sized = HttpRequest.BodyPublishers.ofString(arguments[1]);
    var chunked = HttpRequest.BodyPublishers.fromPublisher(sized);
    for (var body : java.util.List.of(sized, chunked)) {
      var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body)
          .header("Content-Type", "application/json").expectContinue(body == chunked).build();
      System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
  }
}
"""


@pytest.fixture(scope="module")
def server(start_router):
    with start_router("byte_level", "--json-output") as router:
        router.force(" north")
        yield router
        assert "Traceback" not in router.process.log


def connect(server):
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect((server.base_url.host, server.base_url.port))
    return connection


def request(path="/generate", body=BODY, more="", *, chunked=False, version="1.1"):
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    head = f"POST {path} HTTP/{version}\r\nHost: x\r\nContent-Type: application/json\r\n"
    content = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    return f"{head}{more}{framing}\r\n\r\n".encode() + content


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def logged(server, **fields):
    def found():
        entries = map(json.loads, server.process.log.splitlines())
        return [entry for entry in entries if fields.items() <= entry.items()]

    (entry,) = wait_until(found)
    return entry


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("upgrade", [H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"])
def test_an_upgrade_is_ignored_wherever_the_packets_end(server, upgrade, chunked):
    sent = request(more=upgrade, chunked=chunked)
    body_at = sent.index(b"\r\n\r\n") + 4
    with connect(server) as connection:
        for cut in (0, sent.index(b"pgrade:"), body_at - 1, body_at, body_at + 9):
            connection.sendall(sent[:cut])
            server.get("/live")  # the router has read that part
            connection.sendall(sent[cut:])
            assert json.load(response_on(connection)) == ANSWER


def test_an_upgrade_goes_with_expect_pipelining_and_close(server):
    with connect(server) as connection:
        connection.sendall(request(more=f"{H2C}Expect: 100-continue\r\n").removesuffix(BODY))
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        get = f"GET /live HTTP/1.1\r\n{H2C}\r\n".encode()
        connection.sendall(BODY + get + request(more=f"{H2C}Connection: close\r\n"))
        answers = connection.makefile("rb").read()
    assert (answers.count(b"HTTP/1.1 200"), answers.count(b" north north")) == (3, 2)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("version", ["--http2", "--http1.0"])
def test_curl_is_answered(server, version):
    command = ["curl", "-s", "--noproxy", "*", version, "-H", "Content-Type: application/json"]
    output = subprocess.check_output([*command, "-d", BODY, f"{server.base_url}/generate"])
    assert json.loads(output) == ANSWER


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client_is_answered(server, tmp_path):
    (source := tmp_path / "Post.java").write_text(JAVA)
    output = subprocess.check_output(["java", source, f"{server.base_url}/generate", BODY])
    assert list(map(json.loads, output.splitlines())) == [ANSWER, ANSWER]


def test_a_stream_over_http_1_0_has_no_chunks(server):
    with connect(server) as connection:
        connection.sendall(request("/generate_stream", version="1.0"))
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert [event["token"]["text"] for event in parse_events([body.decode()])] == [" north"] * 2


@pytest.mark.parametrize(
    ("headers", "content", "status", "words"),
    [
        ({"content-encoding": "gzip"}, gzip.compress(BODY, mtime=0), 415, "Content-Encoding: gzip"),
        ({"content-encoding": "identity, BR"}, b"\x1b", 415, "Content-Encoding: br"),
        ({"content-encoding": "identity"}, BODY, 200, "north"),
        ({"content-encoding": "UTF-8"}, BODY, 200, "north"),
        ({"content-type": "application/json; charset=ISO-8859-1"}, BODY, 200, "north"),
        ({}, '{"inputs": "café"}'.encode("latin-1"), 400, "not UTF-8 (byte 15)"),
        ({}, BODY.decode().encode("utf-16"), 400, "UTF-16"),
        ({}, BODY.decode().encode("utf-16-be"), 400, "UTF-16"),
        ({}, gzip.compress(BODY, mtime=0), 400, "uncompressed"),
        ({}, b"", 400, "the body is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_gets_the_real_reason(server, headers, content, status, words):
    response = server.post("/generate", content=content, headers=JSON | headers)
    assert (response.status_code, words in response.text) == (status, True), response.text


def test_a_wrong_method_or_protocol_is_named(server):
    response = server.get("/v1/chat/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert logged(server, method="GET", status=405)["cause"] == "Method Not Allowed"
    for sent, status, words in [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "use HTTP/1.1"),
        (b"CONNECT /live HTTP/1.1\r\n\r\n", 400, "proxy"),
    ]:
        with connect(server) as connection:
            connection.sendall(sent)
            message = json.load(response := response_on(connection))["error"]
        assert (response.status, words in message) == (status, True)
        assert logged(server, cause=message)["status"] == status
    with connect(server) as connection, pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(connection, server_hostname="localhost")
    wait_until(lambda: "use http://, not https://" in server.process.log)
