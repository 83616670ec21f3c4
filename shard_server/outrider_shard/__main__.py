"""The `outrider-shard` command."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import click

from outrider_shard.options import OPTIONS, Settings
from outrider_shard.phases import phase


@click.command(params=list(chain(*OPTIONS.values())), context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--socket", required=True, help="Unix socket to listen on.")
@click.option("--rank", type=click.IntRange(0), default=0)
@click.option("--world-size", type=click.IntRange(1), default=1, help="Number of shards.")
@click.option(
    "--rendezvous", default="env://", help="Where the ranks meet: a file:// or tcp:// URL."
)
def main(
    folder: Path, socket: str, rank: int, world_size: int, rendezvous: str, **options: Any
) -> None:
    """Serve one shard of the model in FOLDER to a router."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s shard {rank}: %(message)s")
    logging.getLogger("outrider_shard").setLevel(os.environ.get("OUTRIDER_LOG_LEVEL", "INFO"))

    # The current device, cuBLAS handles and OpenMP teams all belong to a thread, and torch's
    # profiler to the one that imported it.
    launch_thread = ThreadPoolExecutor(1, "launch")
    with phase("importing"):  # not before now: --help should not wait for torch
        launch_thread.submit(import_module, "torch").result()
        from outrider_shard.server import serve

    serve(folder, Settings(**options), launch_thread, socket, rank, world_size, rendezvous)


if __name__ == "__main__":
    main()
