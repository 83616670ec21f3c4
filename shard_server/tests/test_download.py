"""Fetching a model from a Hub of our own, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from outrider_shard.errors import StartupError
from outrider_shard.weights.download import fetch_model

COMMIT, UNLISTED = "a" * 40, "b" * 40
WANTED = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
FILES = WANTED | {"pytorch_model.bin": b"pickle", "onnx/config.json": b"{ }"}


class Mirror(BaseHTTPRequestHandler):
    """Its API names another commit than its files do."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        listing = [
            {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
            for name, content in FILES.items()
        ]
        routes = {
            "/api/models/org/model/revision/main": {"id": "org/model", "sha": UNLISTED},
            f"/api/models/org/model/revision/{COMMIT}": {"id": "org/model", "sha": COMMIT},
            f"/api/models/org/model/tree/{COMMIT}": listing,
        }
        routes = {path: json.dumps(answer).encode() for path, answer in routes.items()}
        for revision in ("main", COMMIT):
            routes |= {f"/org/model/resolve/{revision}/{name}": FILES[name] for name in FILES}
        body = routes.get(urlsplit(self.path).path, b"")
        self.send_response(200 if body else 404)
        if not body:
            self.send_header(
                "X-Error-Code", f"{'Revision' if 'v9' in self.path else 'Entry'}NotFound"
            )
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def fetch(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield lambda *named: fetch_model(*named, with_weights=True, cache=tmp_path)
        hub.shutdown()


def test_only_the_needed_files_come_and_all_from_the_commit_of_the_config(fetch):
    folder, commit = fetch("org/model", None)
    assert commit == COMMIT
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == WANTED


def test_what_was_fetched_is_found_offline(fetch, monkeypatch):
    online = fetch("org/model", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == online


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (("org/other", None), "org/other has no config.json"),
        (("org/model", "v9"), "org/model has no revision 'v9'"),
        (("a/b/c", None), "'a/b/c' is neither a folder nor a valid Hub id"),
    ],
)
def test_what_the_hub_lacks_is_named(fetch, named, message):
    with pytest.raises(StartupError) as raised:
        fetch(*named)
    assert raised.value.message == message
