"""Socket addresses, and the options of gRPC channels and servers."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A shard listens once its model is loaded, and the default back-off grows to minutes.
    # gRPC takes no less than 100 ms for either.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    # A shard that is frozen together with its launcher is noticed by nothing else.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),  # one that is set is for downloads
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # a restarted pod has a new address
]
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),  # or a vanished router's stream would keep its thread
    ("grpc.so_reuseport", 0),  # or two shards could share a port
]


class Address(NamedTuple):
    """A TCP host and port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: "str | Address") -> "Address":
        found = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", str(text).strip(), re.ASCII)
        if not (found and 0 < int(found[2]) < 65536):
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(found[1].strip("[]"), int(found[2]))

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_in_use(path: str) -> bool:
    """Whether a process listens on this Unix socket. A killed one leaves the file behind."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        return True
    return False
