"""What ranks and replicas must have in common, and keep over a restart."""

from collections.abc import Sequence

from outrider_proto import generate_pb2 as pb
from outrider_runtime import __version__
from outrider_runtime.errors import StartupError

_SAME_MODEL = (
    *("vocab_size", "max_positions", "dtype", "cache_groups", "checkpoint"),
    *("rope_switch", "deterministic", "quantization", "kv_cache_dtype", "adapter_slots", "vision"),
    *("fixed_acceptance_length", "pooling", "encoder"),
)
# Drafts change no output, and whether a checkpoint's own head is loaded depends on the free memory.
_SAME_AMONG_RANKS = (*_SAME_MODEL, "draft_tokens")


def difference(
    first: pb.InfoResponse, second: pb.InfoResponse, names: Sequence[str] = _SAME_MODEL
) -> str | None:
    """The name of the first thing in which they differ."""
    if first.stage_count != second.stage_count:
        return "number of stages"
    return next((n for n in names if getattr(first, n) != getattr(second, n)), None)


def check_ranks(infos: Sequence[pb.InfoResponse], targets: Sequence[str], label: str) -> None:
    seen: set[int] = set()
    for info, target in zip(infos, targets, strict=True):
        name = f"{label}rank {info.rank} at {target}"
        if info.version != __version__:
            raise StartupError(f"{name} has version {info.version}, and the router {__version__}")
        if info.world_size != len(infos):
            raise StartupError(
                f"{name} is one of {info.world_size}, and the router has {len(infos)} for a replica"
            )
        if info.rank in seen:
            raise StartupError(f"{name} is the second of that rank")
        if what := difference(infos[0], info, _SAME_AMONG_RANKS):
            raise StartupError(f"{name} has another {what} than rank {infos[0].rank}")
        seen.add(info.rank)
