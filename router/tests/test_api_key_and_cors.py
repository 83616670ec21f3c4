"""Who may use a server: which web pages, and which routes without the API key."""

import re
from unittest.mock import MagicMock

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from outrider_router.api.app import create_app
from outrider_router.api.middleware.cors import OriginPolicy
from outrider_runtime.config import OutriderConfig
from servers import Process, free_port, wait_until

BODY = {"inputs": "A", "parameters": {"max_new_tokens": 1}}
KEY = {"authorization": "Bearer Secret"}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type",
}
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) Chrome/140", "accept-language": "en"}
PROBES = {"/", "/health", "/ping", "/live", "/metrics"}
PAGES = {"/playground", "/docs", "/api-doc/openapi.json"}


@pytest.fixture(scope="module")
def keyed(start_router):
    flags = ("--api-key", "Secret", "--cors-allow-origin", "https://App.example:443/")
    with start_router("byte_level", *flags) as router:
        yield router


@pytest.mark.parametrize(
    "origin",
    [
        "https://example.org",
        "http://example.org:3000",
        "null",
        "",
        "file://",
        "http://localhost.example.org",
        "http://127.0.0.1.example.org",
        "http://notlocalhost",
        "http://localhost@example.org",
        "http://localhost:3000.example.org",
        "chrome-extension://abcdefgh",
    ],
)
def test_a_page_on_another_site_is_refused_even_under_its_own_name(router, origin):
    steps = len(router.shard.steps)
    for host in ({}, {"host": origin.partition("://")[2] or "example.org"}):
        headers = {"origin": origin} | host
        for response in (
            router.post("/generate", json=BODY, headers=headers),
            router.post("/v1/completions", content="{}", headers=headers),
            router.get("/v1/models", headers=headers),
            router.options("/generate", headers=headers | PREFLIGHT),
        ):
            assert response.status_code == 403
            remedy = "from localhost" if origin == "null" else "list it in --cors-allow-origin"
            assert origin in response.text and remedy in response.text
            assert "access-control-allow-origin" not in response.headers
    assert len(router.shard.steps) == steps


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("http://localhost:5173", "127.0.0.1:3000"),
        ("https://app.localhost", "gpu-box:3000"),
        ("http://127.0.0.2:8080", "localhost:3000"),
        ("http://[::1]:8080", "localhost:3000"),
        ("http://192.168.1.20:3000", "192.168.1.20:3000"),  # the playground, on a LAN
        ("http://[fd00::2]:3000", "[fd00::2]:3000"),
        ("tauri://localhost", "localhost:3000"),
        ("vscode-webview://1a2b", "localhost:3000"),
        ("app://obsidian.md", "localhost:3000"),
    ],
)
def test_local_pages_the_playground_and_desktop_apps_are_let_in(router, origin, host):
    headers = {"origin": origin, "host": host}
    for response in (
        router.options("/generate", headers=headers | PREFLIGHT),
        router.post("/generate", json=BODY, headers=headers),
    ):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BROWSER, 403),
        ({"referer": "http://example.org:3000/page"}, 403),
        ({"sec-fetch-site": "same-origin"}, 403),
        (BROWSER | {"referer": "http://localhost.example.org/"}, 403),
        (BROWSER | {"sec-fetch-site": "none"}, 200),
        (BROWSER | {"referer": "http://localhost:5173/"}, 200),  # through a development proxy
        (BROWSER | {"host": "192.168.1.20:3000"}, 200),
        ({}, 200),
        ({"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"}, 200),
        ({"user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, 200),
    ],
)
def test_a_get_without_an_origin_is_refused_only_to_a_page_under_a_foreign_name(
    router, headers, status
):
    headers = {"host": "example.org:3000"} | headers
    for path in ("/info", "/v1/models"):
        assert router.get(path, headers=headers).status_code == status
    assert router.get("/health", headers=headers).status_code == 200
    assert router.post("/generate", json=BODY, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("listed", "origin", "host", "is_allowed"),
    [
        ([], "http://192.168.1.9:3000", "192.168.1.20:3000", False),
        ([], "http://192.168.1.20:8080", "192.168.1.20:3000", False),
        ([], "http://gpu-box:3000", "gpu-box:3000", True),
        (["*"], "null", "localhost", True),
        (["null"], "null", "localhost", True),
        (["moz-extension://*"], "moz-extension://1a-2b", "localhost", True),
        (["https://a.example"], "http://a.example", "localhost", False),
        (["https://a.example"], "https://a.example.org", "localhost", False),
        (["https://a.example"], "http://localhost:8080", "localhost", True),
    ],
)
def test_the_flags_add_origins(listed, origin, host, is_allowed):
    assert OriginPolicy(listed, hostname="GPU-box").allows(origin, host) == is_allowed


def test_a_listed_page_needs_the_key_and_can_read_that_it_does(keyed):
    page = {"origin": "https://app.example"}
    assert keyed.options("/generate", headers=page | PREFLIGHT).status_code == 200
    refused = keyed.post("/generate", json=BODY, headers=page)
    assert refused.status_code == 401
    assert refused.headers["access-control-allow-origin"] == "https://app.example"
    assert keyed.post("/generate", json=BODY, headers=page | KEY).status_code == 200
    assert keyed.get("/info", headers=BROWSER | KEY | {"host": "app.example"}).status_code == 200


def test_of_all_routes_only_the_probes_and_static_pages_are_open(keyed):
    app = create_app(MagicMock(config=OutriderConfig()), MagicMock())
    paths = {re.sub("{.*}", "x", route.path) for route in iter_route_contexts(app.routes)}
    assert paths > {"/info", "/v1/models/x", "/generate", "/playground"}
    for path in (*paths, "/a-later-route", "/health/", "/docs/x", "/%69nfo"):
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"):
            is_open = method in ("GET", "HEAD") and path in PROBES | PAGES
            assert (keyed.request(method, path).status_code != 401) == is_open, (method, path)
    for path in PROBES | PAGES:
        assert keyed.get(path).status_code == 200
    assert keyed.get("/v1/models", headers=KEY).status_code == 200


def test_the_docs_page_asks_for_the_key_if_there_is_one(keyed, router):
    schema = keyed.get("/api-doc/openapi.json").json()
    ((name,),) = schema["security"]
    assert schema["components"]["securitySchemes"][name] == {"type": "http", "scheme": "bearer"}
    assert "security" not in router.get("/api-doc/openapi.json").json()


def test_the_guards_hold_while_the_model_loads(keyed, tmp_path):
    port = free_port()
    arguments = (keyed.folder, "--socket", tmp_path / "none", "--port", port, "--api-key", "Secret")
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_live():
        try:
            return client.get("/live").status_code == 200
        except httpx.ConnectError:
            return False

    with Process("outrider_router", *arguments), client:
        wait_until(is_live)
        assert client.get("/health").status_code == 503
        assert client.get("/metrics").status_code == 200
        assert client.get("/info").status_code == client.post("/generate").status_code == 401
        assert client.get("/info", headers=KEY | {"origin": "null"}).status_code == 403
