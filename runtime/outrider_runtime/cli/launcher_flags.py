"""The flags that only the launcher takes."""

from pathlib import Path

import click

from outrider_runtime.cli.options import int_option, option

OPTIONS = {  # by their topic in --help
    "Model": [
        option(
            "--model-id", "A Hub id or a folder.", envvar=["HF_MODEL_ID", "MODEL_ID"], required=True
        ),
        option(
            "--revision",
            "A branch, tag or commit on the Hub.",
            envvar=["HF_MODEL_REVISION", "REVISION"],
        ),
        option(
            "--huggingface-hub-cache",
            "Where downloads are kept. [default: as the Hub library says]",
            type=click.Path(file_okay=False, path_type=Path),
        ),
    ],
    "Device": [
        int_option(
            "--num-shard",
            "The tensor parallel size: processes that split each layer. "
            "[default: all the GPUs that it can use, or 1]",
            envvar=["SM_NUM_GPUS", "NUM_SHARD"],
        ),
        option("--sharded", "Insist on several shards, or on one.", type=bool),
        option(
            "--shard-uds-path",
            "Shard N listens on PREFIX-N. [default: in a private folder]",
            metavar="PREFIX",
        ),
        option(
            "--only-run",
            "Leave the other to a launcher with the same --shard-uds-path and --num-shard.",
            type=click.Choice(["router", "shards"]),
        ),
    ],
    "Several hosts": [
        option(
            "--ray-address",
            "Start the shards on this Ray cluster, of which this host is a node.",
            envvar="OUTRIDER_RAY_ADDRESS",  # Ray sets RAY_ADDRESS on all of its hosts
            metavar="auto|HOST:PORT",
        ),
    ],
    "Recovery": [
        int_option(
            "--max-restarts",
            "Restarts in a row without progress, after which the launcher exits.",
            least=0,
        ),
        int_option(
            "--hang-timeout",
            "A process that is frozen for this long is killed and restarted.",
            metavar="SECONDS",
        ),
        option(
            "--standby-shards",
            "Keep a process ready to replace each shard: a shorter restart, for some host memory. "
            "[default: if the host has a GPU]",
            type=bool,
        ),
    ],
}
