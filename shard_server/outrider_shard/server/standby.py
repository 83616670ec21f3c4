"""A standby shard: it does the part of a start that needs no device, before the shard has died."""

import logging
from concurrent.futures import Executor
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import freeze_gc_heap, without_gc
from outrider_runtime.supervision.standby import wait_until_needed
from outrider_shard.device.cuda_start import hash_triton_early
from outrider_shard.loader.prefetch import prefetch_configs
from outrider_shard.loader.preflight import why_not_native
from outrider_shard.models.configs import read_config
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.registry import resolve_model
from outrider_shard.server.args import ShardArgs
from outrider_shard.server.watchdog import Watchdog

if TYPE_CHECKING:
    from outrider_shard.runner.warmup_cache import WarmupCache

# Not flashinfer: importing some of its releases creates a CUDA context.
GPU_MODULES = (
    "outrider_kernels.ops.cuda",
    "outrider_kernels.attention.flashdecoding.prefill.hopper",
)

log = logging.getLogger(__name__)


def stand_by(args: ShardArgs, launch_thread: Executor, watchdog: Watchdog) -> "WarmupCache":
    """Returns when this process is to become the shard. The model in `args` must be a folder."""
    folder, ranks = Path(args.config.model.model_id), args.rank_info
    prefetch_configs(folder, args.config)
    with without_gc():
        torch = launch_thread.submit(import_module, "torch").result()
        for name in ("outrider_shard.server.main", *GPU_MODULES * bool(torch.version.cuda)):
            import_module(name)
        if torch.version.cuda:
            hash_triton_early()
        if why_not_native(folder, args.config.model.model_tier):
            import_module("outrider_shard.loader.fallback")
        else:
            resolve_model(read_raw_config(folder)).load()
            read_config(folder)
    from outrider_shard.runner.warmup_cache import WarmupCache

    cache = WarmupCache(args.warmup_folder, ranks.local_world_size)
    if ranks.rank >= ranks.world_size - ranks.world_size // ranks.pp_size:  # the last stage samples
        cache.prepare_grammars()
    if torch.cuda.is_initialized():  # a context would take memory that the shard counts on
        raise StartupError("a library has initialized CUDA as it was imported")
    freeze_gc_heap()
    with watchdog.standing_by():
        log.info("a standby process is ready")
        wait_until_needed()
    return cache
