"""Unix sockets, and gRPC over them."""

import socket
from contextlib import suppress

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A shard listens once its model is loaded, and the default back-off grows to minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    # A shard that is frozen together with its launcher is noticed by nothing else.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.http2.max_ping_strikes", 0)]


def is_in_use(path: str) -> bool:
    """False for one that a killed process has left."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        return True
    return False
