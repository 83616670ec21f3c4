"""What the router and a shard show each other over TCP. A Unix socket has its mode instead."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import click

from outrider_runtime.errors import StartupError

TOKEN_KEY = "authorization"
_LEAST_TOKEN_CHARS = 16
_FILES = {
    "cert": "This side's certificate, for mutual TLS between the router and the shards.",
    "key": "Its private key.",
    "ca": "The authority that has signed the other side's.",
}

OPTIONS = [
    click.Option(
        ["--shard-token"],
        envvar="SHARD_TOKEN",
        hide_input=True,
        help="A secret that the router must show to shards on TCP.",
    ),
    *(
        click.Option(
            [f"--shard-tls-{name}"],
            envvar=f"SHARD_TLS_{name.upper()}",
            type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
            help=meaning,
        )
        for name, meaning in _FILES.items()
    ),
]


@dataclass(frozen=True)
class Tls:
    cert: bytes
    key: bytes = field(repr=False)
    ca: bytes


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> Self:
        """Removes them from a command's `options`."""
        token = (options.pop("shard_token") or "").strip()
        if token and not (
            len(token) >= _LEAST_TOKEN_CHARS and token.isascii() and token.isprintable()
        ):
            raise StartupError(
                f"--shard-token must have {_LEAST_TOKEN_CHARS} or more visible ASCII characters"
            )
        paths = [options.pop(f"shard_tls_{name}") for name in _FILES]
        if any(paths) and not all(paths):
            raise StartupError("give --shard-tls-cert, --shard-tls-key and --shard-tls-ca")
        return cls(token or None, _read_tls(*paths) if all(paths) else None)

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
