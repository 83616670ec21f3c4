"""Downloads images for clients, without giving them a way into the server's own network."""

import asyncio
import errno
import socket
from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import aiohttp
from aiohttp.abc import AbstractResolver

from outrider_router import __version__
from outrider_router.errors import ImageError, OverloadedError
from outrider_router.options import Settings

MAX_REDIRECTS = 5
_LEAST_HELD_BYTES = 1 << 30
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
    """A small request can name large files, so all that are held have a limit together."""

    def __init__(self, settings: Settings, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._resolver = resolver
        self._spare_bytes = max(_LEAST_HELD_BYTES, settings.max_image_fetch_size)

    async def fetch(self, url: str) -> bytes:
        """Its bytes count as held until they are given to `release`."""
        settings, content = self._settings, bytearray()
        if not settings.max_image_fetch_size:
            raise ImageError("this server fetches no images; send it as a data URL")
        refused: list[str] = []

        def open_socket(info: aiohttp.AddrInfoType) -> socket.socket:
            """The last word before every connection, whatever a name resolved to before."""
            family, kind, protocol, _, (host, *_) = info
            if not may_connect(host, settings.allow_image_network):
                refused.append(host)
                raise OSError(errno.EACCES, "refused")
            return socket.socket(family, kind, protocol)

        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=open_socket)
        try:
            async with (
                asyncio.timeout(settings.image_fetch_timeout),
                _session(connector) as session,
                session.get(url, max_redirects=MAX_REDIRECTS + 1) as response,
            ):
                await self._read(response, content)
        except TimeoutError:
            seconds = settings.image_fetch_timeout
            raise ImageError(f"it did not arrive in {seconds} s (--image-fetch-timeout)") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ImageError(f"it cannot be fetched: {_cause(error, bool(refused))}") from None
        finally:
            self._spare_bytes += len(content)
        self._spare_bytes -= len(content)
        return bytes(content)

    def release(self, file: bytes) -> None:
        self._spare_bytes += len(file)

    async def _read(self, response: aiohttp.ClientResponse, content: bytearray) -> None:
        most = self._settings.max_image_fetch_size
        if response.status != 200:
            raise ImageError(f"its server answered {response.status}")
        while max(response.content_length or 0, len(content)) <= most:
            if not (chunk := await response.content.readany()):
                return
            content += chunk
            self._spare_bytes -= len(chunk)
            if self._spare_bytes < 0 and len(content) <= most:
                raise OverloadedError("the server holds too many fetched images at once")
        raise ImageError(f"it is over {most} bytes (--max-image-fetch-size)")


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    """A proxy would hide the address, and compression the size."""
    headers = {"User-Agent": f"outrider/{__version__}", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=connector, headers=headers, auto_decompress=False, trust_env=False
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
