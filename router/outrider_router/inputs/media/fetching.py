"""Downloads media for clients, without giving them a way into the server's own network."""

import asyncio
import errno
import re
import socket
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from outrider_router.errors import MediaError, OverloadedError
from outrider_router.inputs.memory_budgets import FETCHED_IMAGES
from outrider_runtime import __version__
from outrider_runtime.config import OutriderConfig

MAX_REDIRECTS = 5
_MIN_REQUEST_BYTES = 128 << 20
_LARGEST_REQUESTS = 8  # that can be held at once
_QUOTED = re.compile(r"[\w.~:/?@!$&'()*+,;=%-]+", re.ASCII)
# The last 32 bits of these are the IPv4 address that packets end up at.
_CARRYING_IPV4 = tuple(map(ip_network, ("::ffff:0:0/96", "64:ff9b::/96")))
_GLOBAL_UNICAST = ip_network("2000::/3")


def may_connect(host: str, allowed: Collection[IPv4Network | IPv6Network]) -> bool:
    address = ip_address(host)
    if isinstance(address, IPv6Address) and any(address in one for one in _CARRYING_IPV4):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in allowed):
        return True
    if isinstance(address, IPv6Address) and (address not in _GLOBAL_UNICAST or address.sixtofour):
        return False
    return address.is_global and not address.is_multicast


class Fetcher:
    """Downloads URLs. A small request can name large files, so all share a memory limit."""

    def __init__(self, config: OutriderConfig, resolver: AbstractResolver | None = None) -> None:
        self._config = config
        self._resolver = resolver
        self._request_bytes = max(_MIN_REQUEST_BYTES, config.multimodal.max_image_fetch_size)
        self._held: dict[object, int] = {}  # by request

    @contextmanager
    def for_request(self) -> Iterator[Callable[[str], Awaitable[bytes]]]:
        """What it fetches counts as held within the block."""
        self._held[request := object()] = 0
        try:
            yield partial(self._fetch, request)
        finally:
            FETCHED_IMAGES.add(-self._held.pop(request))

    async def _fetch(self, request: object, url: str) -> bytes:
        config = self._config
        if not config.multimodal.max_image_fetch_size:
            raise MediaError("this server fetches no media; send it as a data URL")
        refused: list[str] = []

        def open_socket(info: aiohttp.AddrInfoType) -> socket.socket:
            """The last word before every connection, whatever a name resolved to before."""
            family, kind, protocol, _, (host, *_) = info
            if not may_connect(host, config.multimodal.allowed_networks):
                refused.append(host)
                raise OSError(errno.EACCES, "refused")
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=open_socket)
        try:
            async with (
                asyncio.timeout(config.multimodal.image_fetch_timeout),
                _session(connector) as session,
                session.get(_as_written(url), max_redirects=MAX_REDIRECTS + 1) as response,
            ):
                return await self._read(request, response)
        except TimeoutError:
            seconds = config.multimodal.image_fetch_timeout
            raise MediaError(f"it did not arrive in {seconds} s (--image-fetch-timeout)") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise MediaError(f"it cannot be fetched: {_cause(error, bool(refused))}") from None

    async def _read(self, request: object, response: aiohttp.ClientResponse) -> bytes:
        limit, content = self._config.multimodal.max_image_fetch_size, bytearray()
        if response.status != 200:
            raise MediaError(f"its server answered {response.status}")
        if response.headers.get("Content-Encoding", "").lower() in (
            "gzip",
            "br",
            "zstd",
            "deflate",
        ):
            raise MediaError("its server has compressed it, though asked not to")
        while max(response.content_length or 0, len(content)) <= limit:
            if not (chunk := await response.content.readany()):
                return bytes(content)
            content += chunk
            if len(content) <= limit:
                self._hold(request, len(chunk))
        raise MediaError(f"it is over {limit} bytes (--max-image-fetch-size)")

    def _hold(self, request: object, size: int) -> None:
        self._held[request] += size
        FETCHED_IMAGES.add(size)
        if self._held[request] > self._request_bytes:
            raise MediaError(f"the request's downloads are over {self._request_bytes} bytes in all")
        if FETCHED_IMAGES.is_over(_LARGEST_REQUESTS * self._request_bytes):
            raise OverloadedError("the server holds too many fetched files at once")


def _as_written(url: str) -> URL:
    """A signature may be over its text, which aiohttp would quote in its own way."""
    parsed = URL(url.strip())
    if not _QUOTED.fullmatch(url):
        return parsed
    written = URL(url, encoded=True)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=written.raw_path,
        query_string=written.raw_query_string,
        encoded=True,
    )


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    """A proxy would hide the address, and compression the size."""
    headers = {"User-Agent": f"outrider/{__version__}", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=connector,
        headers=headers,
        auto_decompress=False,
        trust_env=False,
        requote_redirect_url=False,
        max_field_size=64 << 10,
    )


def _cause(error: Exception, has_refused: bool) -> str:
    """Without addresses, which would tell a client what inner names resolve to."""
    match error:
        case aiohttp.TooManyRedirects():
            return f"it redirects over {MAX_REDIRECTS} times"
        case aiohttp.ClientSSLError():
            return "its server's TLS or certificate is not valid"
        case aiohttp.ClientConnectorDNSError():
            return "its host is unknown"
        case aiohttp.ClientConnectorError() if has_refused:
            return "its host has a loopback, private or link-local address (--allow-image-network)"
        case aiohttp.ClientConnectorError():
            return "its server does not accept a connection"
        case aiohttp.NonHttpUrlClientError() | ValueError():
            return "its URL, or one that it redirects to, is no valid http(s) URL"
    return "its server's answer is broken or cut short"
