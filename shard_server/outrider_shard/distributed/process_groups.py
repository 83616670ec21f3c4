"""Creates the tensor parallel and pipeline parallel process groups."""

import json
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from outrider_runtime import __version__
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.distributed.rank_info import RankInfo

# A rank may have to wait on the host, or with a pipeline's send pending, until the next router's
# first request. --step-timeout is what finds a hung step.
_NO_TIMEOUT = timedelta(days=365)
# As gloo's default. NCCL's 10 minutes are too few where one host still downloads the model.
_DEFAULT_TIMEOUT = timedelta(minutes=30)
_SETTINGS_BYTES = 4096
# They decide which collectives a rank calls. The router compares the models.
_SHARED_SETTINGS = (
    *("cuda_graphs", "disable_fast_paths", "deterministic", "speculate", "host_cache_gib"),
    *("attention", "load_format", "enable_expert_parallel", "fixed_acceptance_length"),
    "speculative_method",
)


def init_distributed(
    rank_info: RankInfo, device: torch.device, config: OutriderConfig
) -> ParallelState:
    """Waits for the other ranks, and refuses those whose version or settings differ."""
    if rank_info.world_size == 1:
        return ParallelState(local_world_size=rank_info.local_world_size)
    backend = config.parallel.collectives or ("nccl" if device.type == "cuda" else "gloo")
    try:
        # With a `device_id`, NCCL would queue a stage's receives behind its pending sends. Without,
        # each pair of ranks gets a communicator and a stream, on the device of the first tensor.
        dist.init_process_group(
            backend, rank_info.rendezvous, _DEFAULT_TIMEOUT, rank_info.world_size, rank_info.rank
        )
        world = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"rank {rank_info.rank} cannot meet the others: {cause}") from error
    _check_same_settings(_shared_settings(rank_info, device, config), world)

    tp_size = rank_info.world_size // rank_info.pp_size
    pp_rank, tp_rank = divmod(rank_info.rank, tp_size)
    tp_group, cpu_tp_group = None, world if rank_info.pp_size == 1 else None
    if tp_size > 1 and rank_info.pp_size > 1:
        tp_group, _ = dist.new_subgroups(tp_size, timeout=_DEFAULT_TIMEOUT)
        cpu_tp_group, _ = dist.new_subgroups(tp_size, timeout=_NO_TIMEOUT, backend="gloo")
    pp_group = dist.new_group(timeout=_NO_TIMEOUT) if rank_info.pp_size > 1 else None
    groups = (tp_group, cpu_tp_group, world, pp_group)
    return ParallelState(
        tp_rank, tp_size, pp_rank, rank_info.pp_size, rank_info.local_world_size, *groups
    )


def _shared_settings(
    rank_info: RankInfo, device: torch.device, config: OutriderConfig
) -> dict[str, Any]:
    values = config.by_flag()
    return {
        "version": __version__,
        "kind of device": device.type,
        "--pipeline-parallel-size": rank_info.pp_size,
        "--draft-model": bool(config.speculative.draft_model),
    } | {f"--{name.replace('_', '-')}": values[name] for name in _SHARED_SETTINGS}


def _check_same_settings(settings: dict[str, Any], world: dist.ProcessGroup) -> None:
    """As JSON: `all_gather_object` would unpickle what comes from the network."""
    text = json.dumps(settings).encode().ljust(_SETTINGS_BYTES)
    local = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    gathered = [torch.empty_like(local) for _ in range(world.size())]
    dist.all_gather(gathered, local, world)
    first, *others = (json.loads(other.numpy().tobytes()) for other in gathered)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                theirs, ours = ("no value" if v is None else v for v in (other.get(name), value))
                raise StartupError(f"rank {rank} has {theirs} for {name}, and rank 0 has {ours}")
