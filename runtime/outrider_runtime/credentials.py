"""How the router and a shard authenticate over TCP. A Unix socket relies on its file mode."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from outrider_runtime.config import ParallelConfig
from outrider_runtime.errors import StartupError

TOKEN_KEY = "authorization"
_MIN_TOKEN_CHARS = 16


@dataclass(frozen=True)
class Tls:
    """The PEM files of mutual TLS."""

    cert: bytes
    key: bytes = field(repr=False)
    ca: bytes


@dataclass(frozen=True)
class Credentials:
    """A shared token, mutual TLS, both or neither."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def from_config(cls, config: ParallelConfig) -> Self:
        token = (config.shard_token or "").strip()
        if token and not (
            len(token) >= _MIN_TOKEN_CHARS and token.isascii() and token.isprintable()
        ):
            raise StartupError(
                f"--shard-token must have {_MIN_TOKEN_CHARS} or more visible ASCII characters"
            )
        cert, key, ca = config.shard_tls_cert, config.shard_tls_key, config.shard_tls_ca
        if cert and key and ca:
            return cls(token or None, _read_tls(cert, key, ca))
        if cert or key or ca:
            raise StartupError("give --shard-tls-cert, --shard-tls-key and --shard-tls-ca")
        return cls(token or None)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((TOKEN_KEY, f"Bearer {self.token}"),) if self.token else ()


def _read_tls(cert: Path, key: Path, ca: Path) -> Tls:
    """gRPC would not say what is wrong with them."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(ca)
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise StartupError(
            "--shard-tls-cert, --shard-tls-key and --shard-tls-ca must be PEM files, and the key "
            f"the certificate's, with no password: {error}"
        ) from None
    return Tls(cert.read_bytes(), key.read_bytes(), ca.read_bytes())
