"""The `launcher` command: turns flags into a config, then supervises the router and the shards."""

import logging
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider_router.cli import tgi_flags
from outrider_router.cli.flags import OPTIONS as ROUTER_OPTIONS
from outrider_router.server.args import RouterArgs
from outrider_router.server.listener import Listener
from outrider_runtime import __version__
from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command, config_from_flags
from outrider_runtime.cli.launcher_flags import OPTIONS as LAUNCHER_OPTIONS
from outrider_runtime.config import OutriderConfig, default_worker_count, to_json
from outrider_runtime.credentials import Credentials
from outrider_runtime.errors import StartupError
from outrider_runtime.logs import start_logging
from outrider_runtime.status import StartupStatus, Status
from outrider_runtime.supervision.child import ProcessSpec
from outrider_runtime.supervision.supervisor import RestartGroup, Supervisor
from outrider_shard.cli.flags import OPTIONS as SHARD_OPTIONS
from outrider_shard.loader.download import ModelFiles
from outrider_shard.loader.fetching import fetch_adapters, fetch_draft, fetch_target
from outrider_shard.server.executors import choose_executor

log = logging.getLogger("launcher")

_SOURCES = (LAUNCHER_OPTIONS, SHARD_OPTIONS, ROUTER_OPTIONS, COMMON_OPTIONS, tgi_flags.OPTIONS)
_TOPICS = {
    topic: [option for source in _SOURCES for option in source.get(topic, ())]
    for topic in chain(*_SOURCES)
}


class _Command(Command):
    """Its --help lists the flags by topic."""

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
def main(**flags: Any) -> None:
    """Serve a language model over HTTP.

    Each flag is also an environment variable: --max-total-tokens is MAX_TOTAL_TOKENS.
    """
    logging_config = config_from_flags(json_output=flags["json_output"]).observability
    start_logging("launcher", logging_config)
    try:
        config = _to_config(flags)
        with _private_folder() as private:
            _serve(config, Path(private))
    except StartupError as error:
        if not logging_config.json_output:
            raise
        log.critical("%s", error.message)
        sys.exit(1)


def run() -> None:
    try:
        main()
    except SystemExit as end:  # an orderly exit would wait for a download that is under way
        sys.stdout.flush()
        os._exit(end.code if isinstance(end.code, int) else 1)


def _to_config(flags: dict[str, Any]) -> OutriderConfig:
    for note in tgi_flags.translate(flags):
        log.warning("%s", note)
    for flag in _given_shard_flags() if flags["shard_addresses"] else ():
        log.warning("%s has no effect with --shard-addresses: give it to the shards", flag)
    if flags["ray_address"] and not flags["shard_token"]:
        flags["shard_token"] = secrets.token_hex(32)
    min_tp_size = flags["num_shard"] or (2 if flags["sharded"] else 1)
    config = config_from_flags(**flags, tensor_parallel_size=min_tp_size)
    Credentials.from_config(config.parallel)  # for its errors
    return config


def _given_shard_flags() -> list[str]:
    """Those on the command line. Variables may be meant for shards that share the environment."""
    source = click.get_current_context().get_parameter_source
    options = chain(
        *SHARD_OPTIONS.values(), (o for o in _TOPICS["Device"] if o.name == "num_shard")
    )
    return [one.opts[-1] for one in options if source(str(one.name)) is ParameterSource.COMMANDLINE]


def count_gpus() -> int:
    """The visible ones, without importing torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    # A socket's path is short, and this one is also written in URLs.
    usable = re.fullmatch(r"[\w./-]{1,60}", tempfile.gettempdir(), re.ASCII)
    return tempfile.TemporaryDirectory(prefix="outrider-", dir=None if usable else "/tmp")


def _serve(config: OutriderConfig, private: Path) -> None:
    """Starts the router at once, to answer /live, and the shards once the model is fetched."""
    executor, server = choose_executor(config, private, count_gpus), config.server
    if server.http_workers is None:
        replicas, on_cpu = config.parallel.num_replicas, executor.runs_on_our_cores
        workers = default_worker_count(replicas, shards_need_cores=on_cpu)
        config = config.replacing(http_workers=workers)
    # The launcher holds the socket, so that connections wait while a router restarts.
    address = (server.hostname, server.port, server.unix_socket)
    listener = None if config.launcher.only_run == "shards" else Listener.open(*address)
    supervisor = Supervisor(
        server.graceful_termination_timeout,
        max_restarts=config.launcher.max_restarts,
        on_stopping=listener.close if listener else lambda: None,
        replan=executor.replan,
    )
    supervisor.stop_on_signals()
    status = StartupStatus(status_file := private / "status")
    if not os.path.isdir(os.path.expanduser(config.model.model_id)):
        status.set(Status("downloading"))

    def router_specs(restarts: int) -> list[ProcessSpec]:
        if listener is None:
            return []
        args = RouterArgs(
            config,
            address_files=executor.address_files,
            memory_file=private / "model",
            status_file=status_file,
            listen_fd=(fd := listener.socket.fileno()),
            restarts=restarts,
        )
        return [ProcessSpec("the router", "outrider_router", args, [fd])]

    def tell_router(files: ModelFiles) -> None:
        """It needs no weights, and a bad tokenizer should not wait for their download."""
        if router.input_line is None:
            supervisor.send(router, to_json((files.folder, files.commit)))

    def start_shards(fetched: OutriderConfig, files: ModelFiles) -> None:
        status.set(Status("loading"))
        replicas = executor.plan(fetched, files)
        tell_router(files)
        for replica in replicas:
            supervisor.start(replica)

    def fetch() -> None:
        on_config = partial(supervisor.post, tell_router)
        try:
            fetched = _fetch(config, on_config, status, with_weights=executor.needs_weights)
            supervisor.post(start_shards, *fetched)
        except Exception as error:
            supervisor.post(supervisor.fail, error)

    supervisor.start(router := RestartGroup("the router", router_specs, is_router=True))
    supervisor.post(threading.Thread(target=fetch, daemon=True).start)
    supervisor.run()


def _fetch(
    config: OutriderConfig,
    on_config: Callable[[ModelFiles], None],
    status: StartupStatus,
    *,
    with_weights: bool,
) -> tuple[OutriderConfig, ModelFiles]:
    """Returns the config with folders in place of the adapters' and the draft model's Hub ids."""
    if config.observability.json_output:
        disable_progress_bars()
        log.info("fetching %s", config.model.model_id)
    if not with_weights:
        return fetch_target(config, for_shards=False)
    # The small ones first: what is wrong with them should not wait for the model's weights.
    fetched = config.replacing(
        lora_adapters=fetch_adapters(config), draft_model=fetch_draft(config, status.set)
    )
    return fetch_target(fetched, before_download=on_config, on_status=status.set)


if __name__ == "__main__":
    run()
