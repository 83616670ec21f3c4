"""Fetching a model from a Hub of our own, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from outrider_shard.adapters.sources import fetch_adapter
from outrider_shard.errors import StartupError
from outrider_shard.weights.download import fetch_model

COMMIT, UNLISTED, NEWER = "a" * 40, "b" * 40, "c" * 40
WANTED = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
ADAPTER = {"adapter_config.json": b"{}\n", "adapter_model.safetensors": b"lora"}
FILES = WANTED | {"pytorch_model.bin": b"pickle", "onnx/config.json": b"{ }"}
INDEX = "model.safetensors.index.json"


class Mirror(BaseHTTPRequestHandler):
    """Its API names another commit than its files do."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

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
        body = b"" if is_refused else routes.get(urlsplit(self.path).path, b"")
        self.send_response(403 if is_refused else 200 if body else 404)
        if not (body or is_refused):
            self.send_header(
                "X-Error-Code", f"{'Revision' if 'v9' in self.path else 'Entry'}NotFound"
            )
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as hub:
        hub.commit, hub.files, hub.refused = COMMIT, FILES, None
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
        hub.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    return lambda *named: fetch_model(*named, with_weights=True, cache=tmp_path)


def test_only_the_needed_files_come_and_all_from_the_commit_of_the_config(fetch):
    folder, commit = fetch("org/model", None)
    assert commit == COMMIT
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == WANTED


def test_the_last_commit_that_was_fetched_is_found_offline(hub, fetch, monkeypatch):
    fetch("org/model", None)
    hub.commit = NEWER
    online = fetch("org/model", None)
    assert online.commit == NEWER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == online


def test_an_adapter_that_was_fetched_is_found_offline(hub, tmp_path, monkeypatch):
    hub.files = FILES | ADAPTER
    folder = fetch_adapter("org/model", tmp_path)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == ADAPTER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_adapter("org/model", tmp_path) == folder


def test_offline_with_nothing_cached_says_that_it_is_offline(fetch, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        fetch("org/model", None)


@pytest.mark.parametrize("refused", ["config.json", "/tree/", "model.safetensors"])
def test_a_refusal_at_any_point_is_the_error_each_time(hub, fetch, refused):
    hub.refused = refused
    for _ in range(2):
        with pytest.raises(StartupError, match=f"(?s)403 Forbidden.*{refused}"):
            fetch("org/model", None)


@pytest.mark.parametrize("refused", ["config.json", "/tree/"])
def test_the_cache_serves_with_a_warning_while_the_hub_fails(hub, fetch, refused, caplog):
    old = fetch("org/model", None)
    hub.commit, hub.refused = NEWER, refused
    assert fetch("org/model", None) == old
    assert "using the cache's org/model: 403 Forbidden" in caplog.text


def test_a_broken_update_leaves_the_old_commit_to_serve_offline(hub, fetch, monkeypatch):
    old = fetch("org/model", None)
    hub.commit, hub.refused = NEWER, "model.safetensors"
    with pytest.raises(StartupError):
        fetch("org/model", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == old


@pytest.mark.parametrize(
    "files",
    [{}, {"pytorch_model.bin": b"pickle"}, {INDEX: b'{"weight_map": {"a": "gone.safetensors"}}'}],
    ids=["none", "untrusted", "a part is missing"],
)
def test_so_does_an_update_without_usable_weights(hub, fetch, monkeypatch, files):
    old = fetch("org/model", None)
    hub.commit, hub.files = NEWER, {"config.json": b"{}"} | files
    assert fetch("org/model", None).commit == NEWER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == old


def test_a_start_with_weights_from_elsewhere_gets_the_same_config_offline(
    hub, fetch, tmp_path, monkeypatch
):
    fetch("org/model", None)
    hub.commit = NEWER
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert fetch_model("org/model", None, with_weights=False, cache=tmp_path).commit == NEWER


def test_an_index_that_names_no_file_is_refused(hub, fetch):
    hub.files = FILES | {INDEX: b'{"weight_map": {"a": 1}}'}
    with pytest.raises(StartupError, match=f"{INDEX} has a value that is not a file's name"):
        fetch("org/model", None)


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
