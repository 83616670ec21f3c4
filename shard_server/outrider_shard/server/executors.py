"""Where the launcher runs the shards: on this host, on Ray, or not at all. It imports no torch."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.supervision.child import ProcessSpec
from outrider_runtime.supervision.supervisor import RestartGroup
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.loader.download import ModelFiles
from outrider_shard.loader.preflight import why_one_shard
from outrider_shard.server.args import RayDriverArgs, ShardArgs

# The ranks share this host, so they need listen on nothing else.
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
}

log = logging.getLogger(__name__)


def choose_executor(
    config: OutriderConfig, private: Path, count_gpus: Callable[[], int]
) -> "Executor":
    """`private` is a folder that only this user can read."""
    launcher, addresses = config.launcher, config.parallel.shard_addresses
    if sum(map(bool, (addresses, launcher.ray_address, launcher.shard_uds_path))) > 1:
        raise StartupError("give one of --shard-addresses, --ray-address and --shard-uds-path")
    is_routing_only = addresses and launcher.only_run == "router"
    if launcher.only_run and not (launcher.shard_uds_path or is_routing_only):
        raise StartupError("--only-run needs --shard-uds-path, in a folder that both share")
    if launcher.ray_address and find_spec("ray") is None:
        raise StartupError("--ray-address needs Ray: pip install ray")
    if launcher.standby_shards and (addresses or launcher.ray_address):
        log.warning("--standby-shards has no effect with --shard-addresses or --ray-address")
    if addresses:
        return Executor()
    if launcher.ray_address:
        return RayExecutor(config, private)
    return LocalExecutor(config, private, count_gpus)


def write_addresses(file: Path, addresses: Iterable[object]) -> None:
    """Atomically: the router reads it whenever it connects."""
    partial_file = file.with_suffix(".new")
    partial_file.write_text(shlex.join(map(str, addresses)))
    partial_file.replace(file)


class Executor:
    """Starts each replica's shards. This base starts none, as is right for --shard-addresses."""

    address_files: tuple[Path, ...] = ()  # for each replica, where the router finds its shards
    needs_weights = False  # whether the launcher should download them

    @property
    def runs_on_our_cores(self) -> bool:
        """Whether the model runs on this host's CPU."""
        return False

    def plan(self, config: OutriderConfig, files: ModelFiles) -> list[RestartGroup]:
        """A group for each replica. In `config`, what the launcher has fetched is a folder."""
        return []

    def replan(self, cause: StartupError) -> bool:
        """Whether fewer shards will start where these have failed, for what only they can see."""
        return False


class LocalExecutor(Executor):
    """Shards on this host, on Unix sockets. With --only-run router, another launcher runs them."""

    def __init__(
        self, config: OutriderConfig, private: Path, count_gpus: Callable[[], int]
    ) -> None:
        self.address_files = _address_files(config, private)
        self.needs_weights = config.launcher.only_run != "router"
        self._config, self._private, self._count_gpus = config, private, cache(count_gpus)
        self._resize(_tensor_parallel_size(config, self._count_gpus))

    @property
    def runs_on_our_cores(self) -> bool:
        # A router's container is not shown the GPUs of its shards.
        return self._config.launcher.only_run != "router" and not self._count_gpus()

    def plan(self, config: OutriderConfig, files: ModelFiles) -> list[RestartGroup]:
        if reason := why_one_shard(files.folder, config):
            self._use_at_most(1, reason)
        if config.launcher.only_run == "router":
            return []
        config = config.replacing(model_id=str(files.folder), revision=None)
        if (keeps_standbys := config.launcher.standby_shards) is None:
            # Beside a CPU shard with a small model, it would add a quarter to the server's memory.
            keeps_standbys = self._count_gpus() > 0
        return [
            RestartGroup(
                f"{label}the shards",
                partial(self._specs, config, replica, label),
                keeps_standbys=keeps_standbys and config.launcher.max_restarts > 0,
            )
            for replica, label in enumerate(_labels(config))
        ]

    def replan(self, cause: StartupError) -> bool:
        if not cause.max_shards or self._config.launcher.only_run:  # the other would not know
            return False
        without_advice = cause.message.removesuffix(f"; give --num-shard {cause.max_shards}")
        return self._use_at_most(cause.max_shards, without_advice)

    def _specs(
        self, config: OutriderConfig, replica: int, label: str, restarts: int
    ) -> list[ProcessSpec]:
        config = _for_shards(config, self._tp_size, restarts)
        size, pp_size = self._world_size, config.parallel.pipeline_parallel_size
        on_host = size * config.parallel.num_replicas
        rendezvous = f"file://{self._private}/ranks-{replica}-{size}-{restarts}"
        warmup_folder = self._private / f"warmup-{replica}-{size}"
        hub_cache = config.model.huggingface_hub_cache  # for adapters that come later
        env, specs = {"HF_HUB_CACHE": str(hub_cache)} if hub_cache else {}, []
        for rank in range(size):
            name, local_rank = f"{label}shard {rank}", replica * size + rank
            rank_info = RankInfo(rank, size, pp_size, local_rank, on_host, rendezvous)
            args = ShardArgs(config, name, rank_info, self._socket(local_rank), warmup_folder)
            specs.append(ProcessSpec(name, "outrider_shard", args, (), env, _LOOPBACK))
        return specs

    def _use_at_most(self, tp_size: int, reason: str) -> bool:
        """Unless a flag insists on more. Returns whether anything has changed."""
        launcher = self._config.launcher
        if launcher.num_shard or (launcher.sharded and tp_size == 1) or tp_size >= self._tp_size:
            return False
        self._resize(tp_size)
        used = (self._world_size * len(self.address_files), self._count_gpus())
        log.warning("using %d of the %d GPUs: %s; --num-replicas can use the others", *used, reason)
        return True

    def _resize(self, tp_size: int) -> None:
        self._tp_size = tp_size
        self._world_size = size = tp_size * self._config.parallel.pipeline_parallel_size
        for replica, file in enumerate(self.address_files):
            local_ranks = range(replica * size, (replica + 1) * size)
            write_addresses(file, (f"unix:{self._socket(one)}" for one in local_ranks))

    def _socket(self, local_rank: int) -> str:
        return f"{self._config.launcher.shard_uds_path or self._private / 'shard'}-{local_rank}"


class RayExecutor(Executor):
    """Shards on a Ray cluster, which a driver process for each replica starts."""

    def __init__(self, config: OutriderConfig, private: Path) -> None:
        self.address_files = _address_files(config, private)
        self._tp_size = _tensor_parallel_size(config, count_gpus=lambda: 0)

    def plan(self, config: OutriderConfig, files: ModelFiles) -> list[RestartGroup]:
        # Each host fetches the model into its own cache, at the commit that the router has.
        model_id = config.model.model_id if files.commit else str(files.folder)
        config = config.replacing(
            model_id=model_id, revision=files.commit, huggingface_hub_cache=None
        )
        return [
            RestartGroup(f"{label}the shards", partial(self._specs, config, label, file))
            for label, file in zip(_labels(config), self.address_files, strict=True)
        ]

    def _specs(
        self, config: OutriderConfig, label: str, address_file: Path, restarts: int
    ) -> list[ProcessSpec]:
        args = RayDriverArgs(_for_shards(config, self._tp_size, restarts), label, address_file)
        return [ProcessSpec(f"{label}Ray's driver", "outrider_shard.server.ray_driver", args)]


def _tensor_parallel_size(config: OutriderConfig, count_gpus: Callable[[], int]) -> int:
    """--num-shard, or else an equal share of the GPUs for each stage of each replica."""
    sharded = config.launcher.sharded
    stages = config.parallel.num_replicas * config.parallel.pipeline_parallel_size
    size = config.launcher.num_shard or (count_gpus() // stages if sharded is not False else 1) or 1
    if sharded is not None and sharded != (size > 1):
        raise StartupError(f"--sharded {str(sharded).lower()} does not fit {size} shard(s)")
    return size


def _for_shards(config: OutriderConfig, tp_size: int, restarts: int) -> OutriderConfig:
    return config.replacing(tensor_parallel_size=tp_size, is_restart=restarts > 0, api_key=None)


def _address_files(config: OutriderConfig, private: Path) -> tuple[Path, ...]:
    return tuple(private / f"addresses-{n}" for n in range(config.parallel.num_replicas))


def _labels(config: OutriderConfig) -> list[str]:
    count = config.parallel.num_replicas
    return [f"replica {replica}: " * (count > 1) for replica in range(count)]
