"""The `outrider-router` command, and the entry point of a supervised router."""

import os
import resource
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click

from outrider_router.cli.flags import OPTIONS
from outrider_router.server.args import RouterArgs
from outrider_router.server.main import run_router
from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command, config_from_flags
from outrider_runtime.supervision.heartbeat import is_supervised
from outrider_runtime.supervision.supervised import run_supervised


@click.command(
    cls=Command,
    params=list(chain(*OPTIONS.values(), *COMMON_OPTIONS.values())),
    context_settings={"show_default": True},
)
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option("--socket", multiple=True, help="Each shard's, replica by replica.")
@click.option("--model-name", help="The name that replies give. [default: FOLDER]")
@click.option("--model-sha", help="The commit that /info gives.")
def main(
    folder: str,
    socket: tuple[str, ...],
    model_name: str | None,
    model_sha: str | None,
    **flags: Any,
) -> None:
    """Serve HTTP for running shards, with the tokenizer in FOLDER."""
    config = config_from_flags(**flags, model_id=model_name or folder)
    _run(RouterArgs(config, (Path(folder), model_sha), socket))


def _run(args: RouterArgs) -> None:
    # transformers imports torch if it can, which costs seconds and hundreds of MiB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    # The usual 1,024 files are fewer than the connections that we admit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    run_router(args)


if __name__ == "__main__":
    if is_supervised():
        run_supervised(_run, RouterArgs)
    else:
        main()
