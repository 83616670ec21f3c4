"""A shard's rank in its replica and on its host."""

from dataclasses import dataclass

from outrider_runtime.errors import StartupError


@dataclass(frozen=True)
class RankInfo:
    """What torchrun, or the launcher, tells a shard before the process groups exist."""

    rank: int = 0
    world_size: int = 1
    pp_size: int = 1
    # Among all the shards on this host, those of other replicas included.
    local_rank: int = 0
    local_world_size: int = 1
    rendezvous: str = "env://"

    def __post_init__(self) -> None:
        if self.rank >= self.world_size or self.local_rank >= self.local_world_size:
            raise StartupError(f"rank {self.rank} lies beyond its world's size, or its host's")
        if self.world_size % self.pp_size:
            raise StartupError(
                f"{self.world_size} ranks cannot form {self.pp_size} stages of equal size "
                "(--pipeline-parallel-size)"
            )
