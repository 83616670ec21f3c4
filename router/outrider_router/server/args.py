"""What a router process is started with."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outrider_runtime.config import OutriderConfig


class ApiWorkerArgs(NamedTuple):
    """An API worker's number, and the descriptors that it shares with the engine core."""

    number: int
    channel_fd: int
    counts_fd: int
    budgets_fd: int
    store_fd: int


@dataclass(frozen=True)
class RouterArgs:
    """A router's arguments, from its flags or from its supervisor."""

    config: OutriderConfig
    # The model's folder and commit. If None, they follow on standard input after the download.
    model: tuple[Path, str | None] | None = None
    sockets: tuple[str, ...] = ()
    address_files: tuple[Path, ...] = ()  # as for `find_shards`
    memory_file: Path | None = None  # tells a restarted router which model it served
    status_file: Path | None = None  # as for `StartupStatus`
    listen_fd: int | None = None
    restarts: int = 0
    worker: ApiWorkerArgs | None = None
