"""What a shard process, or the Ray driver of a replica's shards, is started with."""

from dataclasses import dataclass
from pathlib import Path

from outrider_runtime.config import OutriderConfig
from outrider_runtime.sockets import Address
from outrider_shard.distributed.rank_info import RankInfo


@dataclass(frozen=True)
class ShardArgs:
    """One shard's arguments, from its flags or from its supervisor."""

    config: OutriderConfig
    name: str  # in the log
    rank_info: RankInfo
    endpoint: str | Address  # a string is a Unix socket's path
    warmup_folder: Path | None = None  # for its `WarmupCache`


@dataclass(frozen=True)
class RayDriverArgs:
    """The Ray driver's arguments, from the launcher."""

    config: OutriderConfig
    label: str  # names the replica, before "shard" or "rank" in messages
    address_file: Path  # in which it lists the shards' addresses for the router
