"""The shard's gRPC server. Whoever can call it can read any request's KV."""

import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc

from outrider_runtime.credentials import TOKEN_KEY, Credentials
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import SERVER_OPTIONS, Address, is_in_use

_THREADS = 8


def check_endpoint(endpoint: str | Address, credentials: Credentials) -> None:
    """Before the model loads. A string is a Unix socket's path."""
    if isinstance(endpoint, str):
        if not os.access(folder := os.path.dirname(endpoint) or ".", os.W_OK):
            raise StartupError(
                f"cannot listen on the socket {endpoint}: {folder} is missing, or not writable"
            )
        if is_in_use(endpoint):  # gRPC would take it over, and lose it when the other shard ends
            raise StartupError(f"another shard is listening on {endpoint}")
    elif not (endpoint.is_loopback or credentials.token or credentials.tls):
        raise StartupError(
            f"other hosts could reach {endpoint}; set SHARD_TOKEN, or give --shard-tls-cert, "
            "--shard-tls-key and --shard-tls-ca"
        )


def new_server(endpoint: str | Address, credentials: Credentials) -> grpc.Server:
    on_tcp = isinstance(endpoint, Address)
    interceptors: list[grpc.ServerInterceptor] = [
        _RequireToken(value) for _, value in credentials.metadata if on_tcp
    ]
    server = grpc.server(ThreadPoolExecutor(_THREADS), None, interceptors, SERVER_OPTIONS)
    umask = os.umask(0o177)
    try:
        if on_tcp and (tls := credentials.tls):
            mutual = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, True)
            server.add_secure_port(str(endpoint), mutual)
        else:
            server.add_insecure_port(str(endpoint) if on_tcp else f"unix:{endpoint}")
    except RuntimeError:
        raise StartupError(f"cannot listen on the socket {endpoint}") from None
    finally:
        os.umask(umask)
    return server


class _RequireToken(grpc.ServerInterceptor):
    def __init__(self, expected: str) -> None:
        self._expected = expected.encode()

    def intercept_service(
        self, continuation: Callable[[Any], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        given = str(dict(details.invocation_metadata).get(TOKEN_KEY, ""))
        if secrets.compare_digest(given.encode(), self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # which waits for no message


def _refuse(_: object, context: grpc.ServicerContext) -> NoReturn:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "its --shard-token is missing or wrong")
