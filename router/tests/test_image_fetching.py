"""Downloads. Every name resolves to a server of the test's own, and no other is contacted."""

import asyncio
import socket
from ipaddress import ip_network

import pytest
from aiohttp.abc import AbstractResolver

from image_server import FILE, image_server
from outrider_router.errors import MediaError, OverloadedError
from outrider_router.inputs.media import fetching
from outrider_router.inputs.media.fetching import MAX_REDIRECTS, Fetcher, may_connect
from outrider_runtime.config import OutriderConfig

ALLOWED, INNER = "127.0.0.1", "127.0.0.2"
REFUSAL = "loopback, private or link-local"


class Resolver(AbstractResolver):
    """It gives the same addresses for any name, and each list of them once but for the last."""

    def __init__(self, *answers):
        self._answers = list(answers)

    async def resolve(self, host, port=0, family=socket.AF_INET):
        addresses = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        if not addresses:
            raise socket.gaierror
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [common | {"host": address} for address in addresses]

    async def close(self):
        pass


@pytest.fixture(scope="module")
def outer():
    with image_server(ALLOWED) as server:
        yield server


@pytest.fixture
def inner(outer):
    with image_server(INNER, outer.server_port) as server:
        yield server
    assert server.connections == 0


def new_fetcher(*answers, **settings):
    settings = {"allow_image_network": (ip_network(ALLOWED),)} | settings
    return Fetcher(OutriderConfig.of(**settings), Resolver(*answers or [[ALLOWED]]))


def fetch(url, *answers, **settings):
    with new_fetcher(*answers, **settings).for_request() as download:
        return asyncio.run(download(url))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1"),
        *("169.254.7.7", "100.64.0.1", "224.0.0.1", "255.255.255.255", "198.18.0.1"),
        *("::1", "::", "fe80::1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff02::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_an_address_that_is_not_public_is_refused(address):
    assert not may_connect(address, ())


def test_a_public_address_or_an_allowed_one_is_not():
    assert all(may_connect(one, ()) for one in ("1.2.3.4", "2a00::1", "64:ff9b::1.2.3.4"))
    allowed = [ip_network("10.0.0.0/8"), ip_network("fd00::/8")]
    assert all(may_connect(one, allowed) for one in ("10.1.2.3", "::ffff:10.1.2.3", "fd00::1"))
    assert not may_connect("192.168.1.1", allowed)


def test_by_default_loopback_is_refused_by_any_name(inner):
    for host in ("pictures.test", INNER, f"[::ffff:{INNER}]", "user:word@pictures.test"):
        with pytest.raises(MediaError, match=REFUSAL) as refusal:
            fetch(f"http://{host}:{inner.server_port}/picture", [INNER], allow_image_network=())
        assert INNER not in str(refusal.value)


@pytest.mark.parametrize("host", ["2130706434", "0177.0.0.2", "127.2", "0x7f000002"])
def test_so_is_an_address_in_an_old_notation(inner, host):
    with pytest.raises(MediaError, match="cannot be fetched"):
        fetch(f"http://{host}:{inner.server_port}/picture", [INNER])


def test_the_address_that_is_connected_to_decides(outer, inner):
    named = f"http://pictures.test:{outer.server_port}"
    assert fetch(f"{named}/picture", [INNER, ALLOWED]) == FILE
    for target in (inner.url, f"http://other.test:{inner.server_port}"):
        with pytest.raises(MediaError, match=REFUSAL):
            fetch(f"{named}/to/{target}/picture", [ALLOWED], [INNER])
    with new_fetcher([ALLOWED], [INNER]).for_request() as download:  # its address changes
        assert asyncio.run(download(f"{named}/picture")) == FILE
        with pytest.raises(MediaError, match=REFUSAL):
            asyncio.run(download(f"{named}/picture"))


def test_a_proxy_of_the_environment_is_not_used(outer, inner, monkeypatch):
    monkeypatch.setenv("http_proxy", inner.url)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(f"{outer.url}/picture") == FILE


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("hops/" + "1" * MAX_REDIRECTS, f"redirects over {MAX_REDIRECTS} times"),
        ("to/file:///picture.png", r"no valid http\(s\) URL"),
        ("missing", "answered 404$"),
        ("short", "broken or cut short"),
        ("announced", "over 100000 bytes"),
        ("endless", "over 100000 bytes"),
        ("dripping", "did not arrive in 1 s"),
    ],
)
def test_a_download_has_limits(outer, path, cause):
    with pytest.raises(MediaError, match=cause):
        fetch(f"{outer.url}/{path}", max_image_fetch_size=100_000, image_fetch_timeout=1)


def test_it_may_go_up_to_them(outer):
    path = "hops/" + "1" * (MAX_REDIRECTS - 1)
    assert fetch(f"{outer.url}/{path}", max_image_fetch_size=len(FILE)) == FILE


def test_other_failures_are_named(outer):
    with pytest.raises(MediaError, match="host is unknown"):
        fetch("http://pictures.test/picture", [])
    with pytest.raises(MediaError, match="TLS"):
        fetch(outer.url.replace("http", "https"))
    with pytest.raises(MediaError, match="fetches no media"):
        fetch(f"{outer.url}/picture", max_image_fetch_size=0)


def test_a_signed_url_arrives_as_it_was_written(outer):
    path = "/path/a%2Fb%3Ac%2C%7E.png?X=a%2Fb%3Ac"
    assert fetch(outer.url + path) == fetch(f"{outer.url}/to/{outer.url}{path}") == path.encode()
    assert fetch(f"{outer.url}/path/a b/é") == b"/path/a%20b/%C3%A9"


def test_the_files_that_are_held_have_a_limit_for_each_request_and_for_all(outer, monkeypatch):
    monkeypatch.setattr(fetching, "_MIN_REQUEST_BYTES", len(FILE))
    monkeypatch.setattr(fetching, "_LARGEST_REQUESTS", 2)
    fetcher, url = new_fetcher(max_image_fetch_size=len(FILE)), f"{outer.url}/picture"
    with fetcher.for_request() as first:
        asyncio.run(first(url))
        with fetcher.for_request() as second, fetcher.for_request() as third:
            asyncio.run(second(url))
            with pytest.raises(OverloadedError):
                asyncio.run(third(url))
        with fetcher.for_request() as fourth:
            assert asyncio.run(fourth(url)) == FILE
        with pytest.raises(MediaError, match="downloads are over"):
            asyncio.run(first(url))
