"""A web server with one picture, and the ways in which a download goes wrong."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pictures import file_of, picture

FILE = file_of(picture(48, 32, 7))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, _, rest = self.path[1:].partition("/")
        with suppress(OSError):
            if kind == "picture":
                self._answer(200, FILE, {"Content-Length": len(FILE)})
            elif kind == "path":
                self._answer(200, self.path.encode(), {"Link": "x" * 20_000})
            elif kind == "hops":
                self._answer(302, b"", {"Location": f"/hops/{rest[1:]}" if rest else "/picture"})
            elif kind == "to":
                self._answer(302, b"", {"Location": rest})
            elif kind == "short":
                self._answer(200, FILE[:50], {"Content-Length": len(FILE)})
            elif kind == "announced":
                self._answer(200, b"", {"Content-Length": 1 << 40})
                self.server.ending.wait()
            elif kind in ("endless", "dripping"):
                self._answer(200, b"", {})
                while not self.server.ending.wait(0.05 * (kind == "dripping")):
                    self.wfile.write(bytes(1 if kind == "dripping" else 1 << 16))
            else:
                self._answer(404, b"a secret", {})

    def setup(self):
        self.server.connections += 1
        super().setup()

    def log_message(self, *_):
        pass

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@contextmanager
def image_server(address="127.0.0.1", port=0):
    with ThreadingHTTPServer((address, port), _Handler) as server:
        server.url = f"http://{address}:{server.server_port}"
        server.connections, server.ending = 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
