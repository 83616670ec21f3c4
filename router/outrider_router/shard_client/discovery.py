"""Where each replica's shards are."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from outrider_router.shard_client.client import ShardClient
from outrider_runtime.config import OutriderConfig
from outrider_runtime.credentials import Credentials
from outrider_runtime.errors import StartupError


def find_shards(
    config: OutriderConfig, sockets: Sequence[str] = (), files: Sequence[Path] = ()
) -> list[ShardClient]:
    """A client for each replica, by `sockets`, `files` or the config's `shard_addresses`.

    `files` has one for each replica, in which whoever starts its shards lists their addresses.
    """
    credentials = Credentials.from_config(config.parallel)
    addresses = config.parallel.shard_addresses
    if sum(map(bool, (sockets, files, addresses))) != 1:
        raise StartupError("give one of --socket and --shard-addresses")
    targets = [f"unix:{socket}" for socket in sockets] or list(map(str, addresses))
    size, rest = divmod(len(targets), count := config.parallel.num_replicas)
    if rest:
        raise StartupError(f"{len(targets)} shards cannot form {count} replicas of equal size")
    locators: list[Callable[[], list[str]]] = [partial(_read, file) for file in files] or [
        targets[first : first + size].copy for first in range(0, len(targets), size)
    ]
    return [
        ShardClient(locate, credentials, f"replica {number}: " * (count > 1))
        for number, locate in enumerate(locators)
    ]


def _read(file: Path) -> list[str]:
    return shlex.split(file.read_text()) if file.exists() else []
