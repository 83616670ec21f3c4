"""The `outrider-shard` command."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import click

from outrider_proto.process.logs import start_logging
from outrider_proto.process.options import OPTIONS as COMMON_OPTIONS
from outrider_proto.process.options import Command, CommonSettings
from outrider_proto.process.sockets import is_in_use
from outrider_proto.process.tracing import tracing
from outrider_shard.options import OPTIONS, Settings
from outrider_shard.phases import phase
from outrider_shard.threads import limit_spinning
from outrider_shard.watchdog import Watchdog


@click.command(
    cls=Command,
    params=list(chain(*OPTIONS.values(), *COMMON_OPTIONS.values())),
    context_settings={"show_default": True},
)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--socket", required=True, help="Unix socket to listen on.")
@click.option("--rank", type=click.IntRange(0), default=0)
@click.option("--world-size", type=click.IntRange(1), default=1, help="Number of shards.")
@click.option(
    "--rendezvous", default="env://", help="Where the ranks meet: a file:// or tcp:// URL."
)
@click.option("--is-restart", is_flag=True, help="Leave out an adapter that can no longer be read.")
def main(
    folder: Path, socket: str, rank: int, world_size: int, rendezvous: str, **options: Any
) -> None:
    """Serve one shard of the model in FOLDER to a router."""
    common = CommonSettings.take(options)
    settings = Settings(**options, trust_remote_code=common.trust_remote_code)
    start_logging(f"shard {rank}", as_json=common.json_output)
    if is_in_use(socket):  # gRPC would take it over, and lose it when the other shard ends
        raise click.ClickException(f"another shard is listening on {socket}")
    watchdog = Watchdog()
    limit_spinning()

    # The current device, cuBLAS handles and OpenMP teams all belong to a thread, and torch's
    # profiler to the one that imported it.
    launch_thread = ThreadPoolExecutor(1, "launch")
    with phase("importing"):  # not before now: --help should not wait for torch
        launch_thread.submit(import_module, "torch").result()
        from outrider_shard.server import load, serve

    about: dict[str, str | int] = {"outrider.component": "shard", "outrider.rank": rank}
    with tracing(common, about) as tracer:
        model = launch_thread.submit(load, folder, settings, rank, world_size, rendezvous).result()
        serve(model, settings, launch_thread, socket, watchdog, tracer)
    os._exit(0)  # the launch thread may be waiting for another rank


if __name__ == "__main__":
    main()
