"""A Hub of our own on loopback, with one repository: org/model."""

import hashlib
import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT, UNLISTED = "a" * 40, "b" * 40


class StaticBuffer(BaseHTTPRequestHandler):
    """Its API names another commit than its files do."""

    def do_GET(self):
        hub, body = self.server, self.do_HEAD()
        name = self.path.split("/", 5)[-1]
        hub.downloads.append((name, self._start))
        with suppress(ConnectionError):
            if (cut := hub.cuts.pop(name, None)) is not None:
                self.wfile.write(body[:cut])
                hub.go_on.wait()
            else:
                self.wfile.write(body)

    def do_HEAD(self):
        commit, files = self.server.commit, self.server.files
        is_refused = self.server.refused and self.server.refused in self.path
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
            for name, content in files.items()
        ]
        routes = {
            "/api/models/org/model/revision/main": {"id": "org/model", "sha": UNLISTED},
            f"/api/models/org/model/revision/{commit}": {"id": "org/model", "sha": commit},
            f"/api/models/org/model/tree/{commit}": listing,
        }
        routes = {path: json.dumps(answer).encode() for path, answer in routes.items()}
        for revision in ("main", commit):
            routes |= {f"/org/model/resolve/{revision}/{name}": files[name] for name in files}
        body = b"" if is_refused else routes.get(unquote(urlsplit(self.path).path), b"")
        start = self._start
        self.send_response(403 if is_refused else 206 if start else 200 if body else 404)
        if not (body or is_refused):
            self.send_header(
                "X-Error-Code", f"{'Revision' if 'v9' in self.path else 'Entry'}NotFound"
            )
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        return body[start:]

    @property
    def _start(self):
        return int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def mock_hub(files, monkeypatch):
    """Paths that contain `refused` get 403. A file in `cuts` stops once after so many bytes, and
    its connection drops when `go_on` is set. `downloads` has each GET's file and first byte.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), StaticBuffer) as hub:
        hub.commit, hub.files, hub.refused = COMMIT, files, None
        hub.downloads, hub.cuts, hub.go_on = [], {}, Event()
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield hub
        finally:
            hub.go_on.set()
            hub.shutdown()
