"""The `outrider-shard` command, and the entry point of a supervised shard."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import chain
from typing import Any

import click

from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command, config_from_flags
from outrider_runtime.credentials import Credentials
from outrider_runtime.gc_freeze import without_gc
from outrider_runtime.logs import start_logging
from outrider_runtime.phases import phase
from outrider_runtime.sockets import Address
from outrider_runtime.supervision.heartbeat import is_supervised
from outrider_runtime.supervision.standby import is_standby
from outrider_runtime.supervision.supervised import run_supervised
from outrider_runtime.tracing import tracing
from outrider_shard.cli.flags import OPTIONS
from outrider_shard.device.cpu_threads import limit_spinning
from outrider_shard.device.cuda_start import (
    create_context_early,
    hash_triton_early,
    start_cublas_early,
)
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.loader.fetching import fetch_draft, fetch_target
from outrider_shard.loader.prefetch import prefetch_configs
from outrider_shard.server.args import ShardArgs
from outrider_shard.server.grpc_server import check_endpoint, new_server
from outrider_shard.server.standby import stand_by
from outrider_shard.server.watchdog import Watchdog

_COUNT = click.IntRange(1)


@click.command(
    cls=Command,
    params=list(chain(*OPTIONS.values(), *COMMON_OPTIONS.values())),
    context_settings={"show_default": True},
)
@click.argument("model_id", metavar="MODEL")
@click.option("--revision", help="Of a model on the Hub.")
@click.option("--socket", help="Unix socket to listen on.")
@click.option(
    "--listen",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Listen on TCP instead. The local rank is added to the port.",
)
@click.option("--rank", envvar="RANK", type=click.IntRange(0), default=0)
@click.option(
    "--world-size", envvar="WORLD_SIZE", type=_COUNT, default=1, help="Shards, in all stages."
)
@click.option(
    "--local-rank",
    envvar="LOCAL_RANK",
    type=click.IntRange(0),
    help="Its index among this host's shards, and so its GPU. [default: --rank]",
)
@click.option(
    "--local-world-size",
    envvar="LOCAL_WORLD_SIZE",
    type=_COUNT,
    help="Shards on this host. [default: --world-size]",
)
@click.option(
    "--rendezvous", default="env://", help="Where the ranks meet: a file:// or tcp:// URL."
)
@click.option("--is-restart", is_flag=True, help="Leave out an adapter that can no longer be read.")
def main(
    socket: str | None,
    listen: Address | None,
    rank: int,
    world_size: int,
    local_rank: int | None,
    local_world_size: int | None,
    rendezvous: str,
    **flags: Any,
) -> None:
    """Serve one shard of MODEL, a folder or a Hub id, to a router. torchrun can start it."""
    if (socket is None) == (listen is None):
        raise click.UsageError("give one of --socket and --listen")
    local_rank, pp_size = (
        rank if local_rank is None else local_rank,
        flags["pipeline_parallel_size"],
    )
    rank_info = RankInfo(
        rank, world_size, pp_size, local_rank, local_world_size or world_size, rendezvous
    )
    endpoint = Address(listen.host, listen.port + local_rank) if listen else str(socket)
    config = config_from_flags(**flags, tensor_parallel_size=world_size // pp_size)
    run_shard(ShardArgs(config, f"shard {rank}", rank_info, endpoint))


def run_shard(args: ShardArgs) -> None:
    """Loads the model and serves it, until a signal. It does not return."""
    config, rank_info, endpoint = args.config, args.rank_info, args.endpoint
    start_logging(args.name, config.observability)
    watchdog = Watchdog()
    limit_spinning()
    # The current device, cuBLAS handles and OpenMP teams all belong to a thread, and torch's
    # profiler to the one that imported it.
    launch_thread = ThreadPoolExecutor(1, "launch")
    # Neither a result nor a thread beside the imports should wait the default 5 ms for the GIL.
    sys.setswitchinterval(0.0005)
    prepared = stand_by(args, launch_thread, watchdog) if is_standby() else None

    credentials, on_tcp = Credentials.from_config(config.parallel), isinstance(endpoint, Address)
    check_endpoint(endpoint, credentials)
    config, (folder, _) = fetch_target(config)
    config = config.replacing(draft_model=fetch_draft(config))
    create_context_early(rank_info.local_rank)
    prefetch_configs(folder, config)
    # Not before now: --help should not wait for torch.
    with phase("importing"), without_gc():
        if launch_thread.submit(import_module, "torch").result().cuda.is_available():
            hash_triton_early()
            launch_thread.submit(start_cublas_early, rank_info.local_rank)
        from outrider_shard.runner.warmup_cache import WarmupCache
        from outrider_shard.server.main import load, serve

    about: dict[str, str | int] = {"outrider.component": "shard", "outrider.rank": rank_info.rank}
    with tracing(config.observability, about) as tracer:
        loading = launch_thread.submit(load, folder, config, rank_info, may_span_hosts=on_tcp)
        model = loading.result()
        server = new_server(endpoint, credentials)
        cache = prepared or WarmupCache(args.warmup_folder, model.ranks.local_world_size)
        serve(model, config, launch_thread, server, watchdog, tracer, cache, is_on_tcp=on_tcp)
    os._exit(0)  # the launch thread may be waiting for another rank


if __name__ == "__main__":
    if is_supervised():
        run_supervised(run_shard, ShardArgs)
    else:
        main()
