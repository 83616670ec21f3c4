"""How the ranks meet, and form their process groups."""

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
_FOR_EVER = timedelta(days=365)
# As gloo's default. NCCL's 10 minutes are too few where one host still downloads the model.
_USUAL_TIMEOUT = timedelta(minutes=30)
_TERMS_BYTES = 4096
# They decide which collectives a rank calls. The router compares the models.
_SHARED_SETTINGS = (
    *("cuda_graphs", "disable_fast_paths", "deterministic", "draft_tokens", "host_cache_gib"),
    *("attention", "load_format"),
)


def join(place: RankInfo, device: torch.device, config: OutriderConfig) -> ParallelState:
    if place.world_size == 1:
        return ParallelState(local_world_size=place.local_world_size)
    backend = config.parallel.collectives or ("nccl" if device.type == "cuda" else "gloo")
    try:
        # With a `device_id`, NCCL would queue a stage's receives behind its pending sends. Without,
        # each pair of ranks gets a communicator and a stream, on the device of the first tensor.
        dist.init_process_group(
            backend, place.rendezvous, _USUAL_TIMEOUT, place.world_size, place.rank
        )
        world = dist.new_group(backend="gloo", timeout=_FOR_EVER)
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"rank {place.rank} cannot meet the others: {cause}") from error
    _compare(_terms(place, device, config), world)

    size = place.world_size // place.pp_size
    stage, rank = divmod(place.rank, size)
    group, control = None, world if place.pp_size == 1 else None
    if size > 1 and place.pp_size > 1:
        group, _ = dist.new_subgroups(size, timeout=_USUAL_TIMEOUT)
        control, _ = dist.new_subgroups(size, timeout=_FOR_EVER, backend="gloo")
    between_stages = dist.new_group(timeout=_FOR_EVER) if place.pp_size > 1 else None
    groups = (group, control, world, between_stages)
    return ParallelState(rank, size, stage, place.pp_size, place.local_world_size, *groups)


def _terms(place: RankInfo, device: torch.device, config: OutriderConfig) -> dict[str, Any]:
    values = config.by_flag() | {"draft_tokens": config.speculative.draft_tokens}
    return {
        "version": __version__,
        "kind of device": device.type,
        "--pipeline-parallel-size": place.pp_size,
        "--draft-model": bool(config.speculative.draft_model),
    } | {
        f"--{name.replace('draft_tokens', 'speculate').replace('_', '-')}": values[name]
        for name in _SHARED_SETTINGS
    }


def _compare(terms: dict[str, Any], world: dist.ProcessGroup) -> None:
    """As JSON: `all_gather_object` would unpickle what comes from the network."""
    text = json.dumps(terms).encode().ljust(_TERMS_BYTES)
    mine = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(world.size())]
    dist.all_gather(everyone, mine, world)
    first, *others = (json.loads(theirs.numpy().tobytes()) for theirs in everyone)
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise StartupError(
                    f"rank {rank} has {theirs.get(name)} for {name}, and rank 0 has {value}"
                )
