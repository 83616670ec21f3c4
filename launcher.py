"""The `launcher` command: fetches a model, then starts and supervises its shards and router."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider_proto.process.child import Child, Launch
from outrider_proto.process.logs import start_logging
from outrider_proto.process.options import OPTIONS as COMMON_OPTIONS
from outrider_proto.process.options import Command
from outrider_proto.process.supervisor import Group, Supervisor
from outrider_router import __version__, tgi_flags
from outrider_router.listener import Listener
from outrider_router.options import OPTIONS as ROUTER_OPTIONS
from outrider_shard.adapters.sources import Named, fetch_adapter, naming
from outrider_shard.options import OPTIONS as SHARD_OPTIONS
from outrider_shard.weights.download import ModelFiles, fetch_model

Topics = dict[str, list[click.Option]]

log = logging.getLogger("launcher")


def count_gpus() -> int:
    """The visible ones, without importing torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _shard_count(asked: int | None, sharded: bool | None) -> int:
    count = asked or (1 if sharded is False else count_gpus()) or 1
    if sharded is not None and sharded != (count > 1):
        raise click.ClickException(
            f"--sharded {str(sharded).lower()} does not fit {count} shard(s)"
        )
    return count


def _handed_on(topics: Topics, values: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """A component's flags and its environment. Secrets go in the latter, which `ps` hides."""
    flags, env = [], dict(os.environ)
    for option in chain(*topics.values(), *COMMON_OPTIONS.values()):
        value = values[str(option.name)]
        if option.is_flag:
            names = [option.envvar] if isinstance(option.envvar, str) else option.envvar
            env |= dict.fromkeys(names or (), str(value))
        elif option.hide_input:
            env[str(option.envvar)] = value or ""
        elif value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            flags.append(f"{option.opts[-1]}={text}")
    return flags, env


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    # A socket's path is short, and this one is also written in URLs.
    usable = re.fullmatch(r"[\w./-]{1,60}", tempfile.gettempdir(), re.ASCII)
    return tempfile.TemporaryDirectory(prefix="outrider-", dir=None if usable else "/tmp")


_OWN_OPTIONS = {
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
            help="Processes that split the model. [default: one for each visible GPU, or 1]",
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
    "Recovery": [
        click.Option(
            ["--max-restarts"],
            envvar="MAX_RESTARTS",
            type=click.IntRange(0),
            default=10,
            metavar="N",
            help="Restarts in a row without progress, after which the launcher exits.",
        ),
        click.Option(
            ["--hang-timeout"],
            envvar="HANG_TIMEOUT",
            type=click.IntRange(1),
            default=20,
            metavar="SECONDS",
            help="A process that is frozen for this long is killed and restarted.",
        ),
    ],
}
_SOURCES = (_OWN_OPTIONS, SHARD_OPTIONS, ROUTER_OPTIONS, COMMON_OPTIONS, tgi_flags.OPTIONS)
_TOPICS = {
    topic: [option for source in _SOURCES for option in source.get(topic, ())]
    for topic in chain(*_SOURCES)
}


class _Command(Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, Sequence[click.Parameter]] = dict(_TOPICS)
        placed = set(chain(*topics.values()))
        topics["Other"] = [*topics["Other"], *(p for p in self.get_params(ctx) if p not in placed)]
        for topic, options in topics.items():
            with formatter.section(topic):
                formatter.write_dl(list(filter(None, (o.get_help_record(ctx) for o in options))))


@click.command(
    cls=_Command,
    params=list(chain(*_TOPICS.values())),
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, "-V", "--version")
def main(**options: Any) -> None:
    """Serve a language model over HTTP.

    Each flag is also an environment variable: --max-total-tokens is MAX_TOTAL_TOKENS.
    """
    start_logging("launcher", as_json=options["json_output"])
    try:
        for note in tgi_flags.translate(options):
            log.warning("%s", note)
        with _private_folder() as private:
            _serve(options, private)
    except click.ClickException as error:
        if not options["json_output"]:
            raise
        log.critical("%s", error.message)
        sys.exit(error.exit_code)


def run() -> None:
    try:
        main()
    except SystemExit as end:  # an orderly exit would wait for a download that is under way
        sys.stdout.flush()
        os._exit(end.code if isinstance(end.code, int) else 1)


def _serve(options: dict[str, Any], private: str) -> None:
    only_run = options["only_run"]
    if only_run and not options["shard_uds_path"]:
        raise click.ClickException("--only-run needs --shard-uds-path, in a folder that both share")
    prefix = options["shard_uds_path"] or f"{private}/shard"
    world_size = _shard_count(options["num_shard"], options["sharded"])
    sockets = [f"--socket={prefix}-{rank}" for rank in range(world_size)]
    # It is ours, so that while a router restarts, connections wait and are not refused.
    address = (options["hostname"], options["port"], options["unix_socket"])
    listener = None if only_run == "shards" else Listener.open(*address)

    router, shards = Group("the router"), Group("the shards")
    supervisor = Supervisor(
        router,
        shards,
        partial(Child, hang_seconds=options["hang_timeout"], logs_json=options["json_output"]),
        max_restarts=options["max_restarts"],
        drain_seconds=options["graceful_termination_timeout"],
        on_stopping=listener.close if listener else lambda: None,
    )
    if listener:  # at once: it answers /live during the download
        supervisor.start(router, partial(_router, options, sockets, listener))

    def fetched(adapters: tuple[Named, ...], files: ModelFiles, draft: str | None) -> None:
        supervisor.tell(router, json.dumps([str(files.folder), files.commit]))
        if only_run != "router":
            theirs = options | {"draft_model": draft, "lora_adapters": adapters}
            supervisor.start(shards, partial(_shards, theirs, sockets, files.folder, private))

    def fetch() -> None:
        try:
            supervisor.post(
                fetched, _fetch_adapters(options), _fetch(options), _fetch_draft(options)
            )
        except Exception as error:
            supervisor.post(supervisor.fail, error)

    download = threading.Thread(target=fetch, daemon=True)
    supervisor.post(download.start)
    supervisor.run()


def _fetch(options: dict[str, Any]) -> ModelFiles:
    if options["json_output"]:
        disable_progress_bars()
        log.info("fetching %s", options["model_id"])
    has_no_need = options["load_format"] == "dummy" or options["only_run"] == "router"
    return fetch_model(
        options["model_id"],
        options["revision"],
        with_weights=not (has_no_need or options["weights_cache_override"]),
        cache=options["huggingface_hub_cache"],
        trusted=options["trust_remote_code"],
        quantize=options["quantize"] if not has_no_need else None,
    )


def _fetch_draft(options: dict[str, Any]) -> str | None:
    """Its folder."""
    asked = options["draft_model"]
    if not asked or options["only_run"] == "router":
        return None
    if options["speculate"] == 0:
        log.warning("--draft-model has no effect with --speculate 0")
        return None
    model_id, _, revision = (asked, "", "") if os.path.isdir(asked) else asked.partition("@")
    own = {
        "model_id": model_id,
        "revision": revision or None,
        "weights_cache_override": None,
        "quantize": None,
    }
    try:
        return str(_fetch(options | own).folder)
    except click.ClickException as error:
        raise click.ClickException(f"--draft-model: {error.message}") from error


def _fetch_adapters(options: dict[str, Any]) -> tuple[Named, ...]:
    """With their folders."""
    fetched = []
    for named in options["lora_adapters"] if options["only_run"] != "router" else ():
        with naming(named):
            folder = fetch_adapter(named.source, options["huggingface_hub_cache"])
        fetched.append(Named(named.name, str(folder)))
    return tuple(fetched)


def _router(
    options: dict[str, Any], sockets: list[str], listener: Listener, restarts: int
) -> list[Launch]:
    flags, env = _handed_on(ROUTER_OPTIONS, options)
    fd = listener.socket.fileno()
    own = [f"--model-name={options['model_id']}", f"--listen-fd={fd}", f"--restarts={restarts}"]
    return [Launch("the router", "outrider_router", ["-", *sockets, *own, *flags], env, [fd])]


def _shards(
    options: dict[str, Any], sockets: list[str], folder: Path, private: str, restarts: int
) -> list[Launch]:
    flags, env = _handed_on(SHARD_OPTIONS, options)
    flags += [f"--world-size={len(sockets)}", f"--rendezvous=file://{private}/ranks-{restarts}"]
    flags += ["--is-restart"] * bool(restarts)
    # The ranks share this host, so they need listen on nothing else.
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": "lo", **env}
    if cache := options["huggingface_hub_cache"]:  # for adapters that come later
        env["HF_HUB_CACHE"] = str(cache)
    return [
        Launch(f"shard {i}", "outrider_shard", [str(folder), socket, f"--rank={i}", *flags], env)
        for i, socket in enumerate(sockets)
    ]


if __name__ == "__main__":
    run()
