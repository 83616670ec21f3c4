"""The flags that only the launcher takes."""

from pathlib import Path

import click

from outrider_runtime.config import LauncherConfig, ParallelConfig

OPTIONS = {  # by their topic in --help
    "Model": [
        click.Option(
            ["--model-id"],
            envvar=["HF_MODEL_ID", "MODEL_ID"],
            required=True,
            help="A Hub id or a folder.",
        ),
        click.Option(
            ["--revision"],
            envvar=["HF_MODEL_REVISION", "REVISION"],
            help="A branch, tag or commit on the Hub.",
        ),
        click.Option(
            ["--huggingface-hub-cache"],
            envvar="HUGGINGFACE_HUB_CACHE",
            type=click.Path(file_okay=False, path_type=Path),
            help="Where downloads are kept. [default: as the Hub library says]",
        ),
    ],
    "Device": [
        click.Option(
            ["--num-shard"],
            envvar=["SM_NUM_GPUS", "NUM_SHARD"],
            type=click.IntRange(1),
            metavar="N",
            help="The tensor parallel size: processes that split each layer. "
            "[default: all the GPUs that it can use, or 1]",
        ),
        click.Option(
            ["--sharded"], envvar="SHARDED", type=bool, help="Insist on several shards, or on one."
        ),
        click.Option(
            ["--shard-uds-path"],
            envvar="SHARD_UDS_PATH",
            metavar="PREFIX",
            help="Shard N listens on PREFIX-N. [default: in a private folder]",
        ),
        click.Option(
            ["--only-run"],
            envvar="ONLY_RUN",
            type=click.Choice(["router", "shards"]),
            help="Leave the other to a launcher with the same --shard-uds-path and --num-shard.",
        ),
    ],
    "Several hosts": [
        click.Option(
            ["--ray-address"],
            envvar="OUTRIDER_RAY_ADDRESS",  # Ray sets RAY_ADDRESS on all of its hosts
            metavar="auto|HOST:PORT",
            help="Start the shards on this Ray cluster, of which this host is a node.",
        ),
    ],
    "Recovery": [
        click.Option(
            ["--max-restarts"],
            envvar="MAX_RESTARTS",
            type=click.IntRange(0),
            default=LauncherConfig.max_restarts,
            metavar="N",
            help="Restarts in a row without progress, after which the launcher exits.",
        ),
        click.Option(
            ["--hang-timeout"],
            envvar="HANG_TIMEOUT",
            type=click.IntRange(1),
            default=ParallelConfig.hang_timeout,
            metavar="SECONDS",
            help="A process that is frozen for this long is killed and restarted.",
        ),
    ],
}
