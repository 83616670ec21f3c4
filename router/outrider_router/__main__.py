"""The `outrider-router` command."""

import logging
import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import click
import uvloop

from outrider_router.options import OPTIONS, Settings
from outrider_router.server import serve


@click.command(params=list(chain(*OPTIONS.values())), context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--socket", multiple=True, required=True, help="Each shard's, in order of rank.")
@click.option("--model-name", help="The name that replies give. [default: FOLDER]")
@click.option("--model-sha", help="The commit that /info gives.")
def main(
    folder: Path,
    socket: tuple[str, ...],
    model_name: str | None,
    model_sha: str | None,
    **options: Any,
) -> None:
    """Serve HTTP for running shards, with the tokenizer in FOLDER."""
    logging.basicConfig(format="%(asctime)s %(levelname)s router: %(message)s")
    logging.getLogger("outrider_router").setLevel(os.environ.get("OUTRIDER_LOG_LEVEL", "INFO"))
    _hide_torch()
    settings = Settings(**options)
    uvloop.run(serve(folder, model_name or str(folder), model_sha, list(socket), settings))


def _hide_torch() -> None:
    """transformers imports torch if it can, which costs seconds and hundreds of MiB."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing


if __name__ == "__main__":
    main()
