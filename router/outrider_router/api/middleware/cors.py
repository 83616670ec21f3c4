"""Which web pages may use the server: CORS, and a guard against CSRF and DNS rebinding."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router.api.error_responses import error_response
from outrider_router.api.middleware.authentication import is_public
from outrider_router.errors import ForbiddenError
from outrider_runtime.config import ServerConfig

# Electron, Tauri, Capacitor and VS Code. No web page can have such an origin.
_DESKTOP_SCHEMES = ("app", "tauri", "capacitor", "vscode-file", "vscode-webview")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::\d+)?)")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class OriginPolicy:
    """Allows pages on loopback, the server's own pages, desktop apps, and the `listed` origins."""

    def __init__(self, listed: Iterable[str], hostname: str) -> None:
        self._listed = {_as_browsers_write(origin) for origin in listed}
        self._hostname = hostname.lower()
        self.allows_all = "*" in self._listed

    def allows(self, origin: str, host: str) -> bool:
        """Whether a page of `origin` may send a request with this Host header."""
        if self.allows_all or origin in self._listed:
            return True
        if not (parts := _ORIGIN.fullmatch(origin)):
            return False
        scheme, authority, name = parts.groups()
        if scheme not in _DEFAULT_PORTS:
            return scheme in _DESKTOP_SCHEMES or f"{scheme}://*" in self._listed
        try:
            address = ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            # That Host has the same name proves nothing: a name's owner can point it at us.
            is_ours = name == self._hostname and authority == host
            return is_ours or name == "localhost" or name.endswith(".localhost")
        return address.is_loopback or authority == host


class OriginMiddleware:
    """Refuses other pages' requests with 403: CORS alone would only hide the response from them."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._is_public = app, partial(is_public, config=config)
        self._policy = OriginPolicy(config.cors_allow_origin, config.hostname)
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=["*"] if self._policy.allows_all else [],
            allow_origin_regex=".*",  # it sees only those that the policy allows
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if b"origin" in headers:
            responder: ASGIApp = self._with_cors
            pages = [_text(headers, b"origin")]
        elif scope["method"] != "POST" and _is_from_browser(headers) and not self._is_public(scope):
            responder, pages = self._app, _possible_pages(headers)
        else:
            await self._app(scope, receive, send)
            return
        if not any(self._policy.allows(page, _text(headers, b"host")) for page in pages):
            responder = error_response(scope, _refusal(pages[0]))
        await responder(scope, receive, send)


def _refusal(origin: str) -> ForbiddenError:
    """The log has `*` for the origin, which after the flag would read as advice to allow all."""
    if origin == "null":  # any site can take that one, so listing it is no remedy
        return ForbiddenError(
            "local files and sandboxed frames (the origin null) may not use this server; "
            "serve the page from localhost"
        )
    return ForbiddenError(
        f"the page's origin ({origin}) may not use this server; "
        "to let it, list it in --cors-allow-origin"
    )


def _is_from_browser(headers: Mapping[bytes, bytes]) -> bool:
    """A page's GET to its own origin has no Origin, and over plain HTTP no Sec-Fetch-Site."""
    if b"sec-fetch-site" in headers:
        return headers[b"sec-fetch-site"] != b"none"  # "none": the user typed the address
    # PowerShell and some monitors also call themselves Mozilla, but name no language.
    is_mozilla = headers.get(b"user-agent", b"").startswith(b"Mozilla/")
    return b"referer" in headers or (is_mozilla and b"accept-language" in headers)


def _possible_pages(headers: Mapping[bytes, bytes]) -> list[str]:
    """The origin that a browser's GET went to. Referer has it if a proxy has changed Host."""
    referrer, host = _ORIGIN.match(_text(headers, b"referer")), _text(headers, b"host")
    return [*([referrer[0]] if referrer else []), f"http://{host}", f"https://{host}"]


def _text(headers: Mapping[bytes, bytes], name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _as_browsers_write(origin: str) -> str:
    origin = origin.strip().lower()
    scheme, _, rest = origin.partition("://")
    if not rest:
        return origin
    return f"{scheme}://{rest.rstrip('/').removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
