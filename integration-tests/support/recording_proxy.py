"""Stands between a client and a server of ours, and keeps the responses as they were sent."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit


class Recorded(NamedTuple):
    path: str
    status: int
    is_stream: bool
    text: str


@contextmanager
def recording_proxy(server):
    """Yields its URL and a list of `Recorded`, which is complete once the block is left."""
    responses = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            headers = self.headers.items()
            with server.stream("POST", self.path, content=body, headers=headers) as response:
                content_type, content = response.headers["content-type"], b""
                self.send_response(response.status_code)
                self.send_header("content-type", content_type)
                self.end_headers()
                for chunk in response.iter_bytes():
                    content += chunk
                    self.wfile.write(chunk)
            path, is_stream = urlsplit(self.path).path, "event-stream" in content_type
            responses.append(Recorded(path, response.status_code, is_stream, content.decode()))

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", responses
        finally:
            proxy.shutdown()
