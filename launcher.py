"""The `launcher` command: fetches a model, then starts and supervises its shards and router."""

import json
import logging
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider_router.cli import tgi_flags
from outrider_router.cli.flags import OPTIONS as ROUTER_OPTIONS
from outrider_router.server.listener import Listener
from outrider_runtime import __version__
from outrider_runtime.child import Child, Launch
from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command, log_level
from outrider_runtime.config import ObservabilityConfig, OutriderConfig, ParallelConfig
from outrider_runtime.credentials import Credentials
from outrider_runtime.errors import StartupError
from outrider_runtime.logs import start_logging
from outrider_runtime.status import VARIABLE as STATUS_VARIABLE
from outrider_runtime.status import StartupStatus, Status
from outrider_runtime.supervisor import Group, Supervisor
from outrider_shard.cli.flags import OPTIONS as SHARD_OPTIONS
from outrider_shard.errors import TooManyShardsError
from outrider_shard.loader.download import ModelFiles
from outrider_shard.loader.fetching import fetch_adapters, fetch_base, fetch_draft
from outrider_shard.loader.preflight import why_not_native

Topics = dict[str, list[click.Option]]

log = logging.getLogger("launcher")


class Fetched(NamedTuple):
    files: ModelFiles
    options: dict[str, Any]  # those whose Hub ids have become folders


def count_gpus() -> int:
    """The visible ones, without importing torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _shard_count(options: dict[str, Any]) -> int:
    """For each stage of each replica."""
    asked, sharded = options["num_shard"], options["sharded"]
    stages = options["num_replicas"] * options["pipeline_parallel_size"]
    takes_all = sharded is not False and not options["ray_address"]
    count = asked or (count_gpus() // stages if takes_all else 1) or 1
    if sharded is not None and sharded != (count > 1):
        raise StartupError(f"--sharded {str(sharded).lower()} does not fit {count} shard(s)")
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


class Replicas(ABC):
    """Those that a launcher starts, or that its twin does with --only-run."""

    def __init__(self, options: dict[str, Any], private: str) -> None:
        self.count: int = options["num_replicas"]
        self._size = _shard_count(options) * options["pipeline_parallel_size"]
        self._options, self._private = options, private

    def label(self, replica: int) -> str:
        return f"replica {replica}: " * (self.count > 1)

    def router_flags(self) -> list[str]:
        """By which it finds them."""
        return [f"--address-file={self._address_file(replica)}" for replica in range(self.count)]

    def fit_to(self, folder: Path) -> None:
        """Call it once the model's config is there."""
        if reason := why_not_native(folder, self._options["model_tier"]):
            self._use_at_most(reason, 1)

    def replan(self, cause: str) -> bool:
        """Whether fewer shards will start where these have failed, for what only they can see."""
        refusal = TooManyShardsError.parse(cause)
        if refusal is None or self._options["only_run"]:  # the other launcher would not know
            return False
        return self._use_at_most(*refusal)

    def _use_at_most(self, reason: str, shards: int) -> bool:
        """Unless a flag insists on more. Gives whether anything has changed."""
        options = self._options
        size = shards * options["pipeline_parallel_size"]
        if options["num_shard"] or (options["sharded"] and shards == 1) or size >= self._size:
            return False
        used = (size * self.count, count_gpus())
        log.warning("using %d of the %d GPUs: %s; --num-replicas can use the others", *used, reason)
        self._resize(size)
        return True

    def _resize(self, size: int) -> None:
        self._size = size

    def _address_file(self, replica: int) -> Path:
        return Path(self._private, f"addresses-{replica}")

    @abstractmethod
    def launches(self, replica: int, fetched: Fetched, restarts: int) -> list[Launch]: ...

    def _shard_settings(self, fetched: Fetched, restarts: int) -> tuple[list[str], dict[str, str]]:
        flags, env = _handed_on(SHARD_OPTIONS, self._options | fetched.options)
        return flags + ["--is-restart"] * bool(restarts), env


class OnThisHost(Replicas):
    """Shards that listen on Unix sockets."""

    def __init__(self, options: dict[str, Any], private: str) -> None:
        super().__init__(options, private)
        self._resize(self._size)

    def launches(self, replica: int, fetched: Fetched, restarts: int) -> list[Launch]:
        flags, env = self._shard_settings(fetched, restarts)
        flags += [f"--world-size={self._size}", f"--local-world-size={self.count * self._size}"]
        flags.append(f"--rendezvous=file://{self._private}/ranks-{replica}-{self._size}-{restarts}")
        # The ranks share this host, so they need listen on nothing else.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": "lo", **env}
        if cache := self._options["huggingface_hub_cache"]:  # for adapters that come later
            env["HF_HUB_CACHE"] = str(cache)
        launches, folder = [], str(fetched.files.folder)
        for rank in range(self._size):
            name, local = f"{self.label(replica)}shard {rank}", replica * self._size + rank
            own = [f"--socket={self._socket(local)}", f"--rank={rank}", f"--local-rank={local}"]
            own.append(f"--name={name}")
            launches.append(Launch(name, "outrider_shard", [folder, *own, *flags], env))
        return launches

    def _resize(self, size: int) -> None:
        """The router reads the address files whenever it connects."""
        super()._resize(size)
        for replica in range(self.count):
            numbers = range(replica * self._size, (replica + 1) * self._size)
            draft = Path(self._private, "addresses")  # the router may be reading
            draft.write_text(shlex.join(f"unix:{self._socket(number)}" for number in numbers))
            draft.replace(self._address_file(replica))

    def _socket(self, number: int) -> str:
        prefix = self._options["shard_uds_path"] or f"{self._private}/shard"
        return f"{prefix}-{number}"


class OnRay(Replicas):
    """Shards that a driver process starts on a Ray cluster."""

    def launches(self, replica: int, fetched: Fetched, restarts: int) -> list[Launch]:
        """Each host fetches the model itself, at the commit that the router has."""
        (flags, env), files = self._shard_settings(fetched, restarts), fetched.files
        options, label = self._options, self.label(replica)
        on_the_hub = [options["model_id"], f"--revision={files.commit}"]
        own = [
            f"--ray-address={options['ray_address']}",
            f"--address-file={self._address_file(replica)}",
            f"--ranks={self._size}",
            f"--replicas={self.count}",
            f"--label={label}",
            f"--hang-timeout={options['hang_timeout']}",
            f"--connect-timeout={options['connect_timeout']}",
        ]
        arguments = [*own, "--", *(on_the_hub if files.commit else [str(files.folder)]), *flags]
        return [Launch(f"{label}Ray's driver", "outrider_shard.server.ray_driver", arguments, env)]


def _replicas(options: dict[str, Any], private: str) -> Replicas | None:
    """None for those at --shard-addresses, which others start."""
    only_run, prefix = options["only_run"], options["shard_uds_path"]
    elsewhere, ray = options["shard_addresses"], options["ray_address"]
    if sum(map(bool, (elsewhere, ray, prefix))) > 1:
        raise StartupError("give one of --shard-addresses, --ray-address and --shard-uds-path")
    if only_run and not (prefix or (elsewhere and only_run == "router")):
        raise StartupError("--only-run needs --shard-uds-path, in a folder that both share")
    if ray and find_spec("ray") is None:
        raise StartupError("--ray-address needs Ray: pip install ray")
    return None if elsewhere else (OnRay if ray else OnThisHost)(options, private)


def _router_launches(
    options: dict[str, Any], own_flags: list[str], listener: Listener, status: Path, restarts: int
) -> list[Launch]:
    (flags, env), fd = _handed_on(ROUTER_OPTIONS, options), listener.socket.fileno()
    flags += [f"--model-name={options['model_id']}", f"--listen-fd={fd}", *own_flags]
    flags += [f"--restarts={restarts}", f"--hang-timeout={options['hang_timeout']}"]
    env[STATUS_VARIABLE] = str(status)
    return [Launch("the router", "outrider_router", ["-", *flags], env, [fd])]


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
            help="Processes that split each layer. [default: all the GPUs that it can use, or 1]",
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
    start_logging("launcher", ObservabilityConfig(log_level(), options["json_output"]))
    try:
        for note in tgi_flags.translate(options):
            log.warning("%s", note)
        for flag in _shards_flags() if options["shard_addresses"] else ():
            log.warning("%s has no effect with --shard-addresses: give it to the shards", flag)
        with _private_folder() as private:
            _serve(options, private)
    except StartupError as error:
        if not options["json_output"]:
            raise
        log.critical("%s", error.message)
        sys.exit(1)


def _shards_flags() -> list[str]:
    """Those on the command line. Variables may be meant for shards that share the environment."""
    source = click.get_current_context().get_parameter_source
    options = chain(
        *SHARD_OPTIONS.values(), (o for o in _TOPICS["Device"] if o.name == "num_shard")
    )
    return [one.opts[-1] for one in options if source(str(one.name)) is ParameterSource.COMMANDLINE]


def run() -> None:
    try:
        main()
    except SystemExit as end:  # an orderly exit would wait for a download that is under way
        sys.stdout.flush()
        os._exit(end.code if isinstance(end.code, int) else 1)


def _serve(options: dict[str, Any], private: str) -> None:
    Credentials.from_config(
        ParallelConfig(**{k: v for k, v in options.items() if k.startswith("shard_t")})
    )  # for its errors
    if options["ray_address"] and not options["shard_token"]:
        options = options | {"shard_token": secrets.token_hex(32)}
    replicas = _replicas(options, private)
    own = None if options["only_run"] == "router" else replicas
    # It is ours, so that while a router restarts, connections wait and are not refused.
    address = (options["hostname"], options["port"], options["unix_socket"])
    listener = None if options["only_run"] == "shards" else Listener.open(*address)

    router = Group("the router")
    groups = [Group(f"{own.label(n)}the shards") for n in range(own.count)] if own else []
    supervisor = Supervisor(
        router,
        groups,
        partial(Child, hang_seconds=options["hang_timeout"], logs_json=options["json_output"]),
        max_restarts=options["max_restarts"],
        drain_seconds=options["graceful_termination_timeout"],
        on_stopping=listener.close if listener else lambda: None,
        replan=own.replan if own else lambda _: False,
    )
    status = StartupStatus(status_file := Path(private, "status"))
    if not os.path.isdir(os.path.expanduser(options["model_id"])):
        status.set(Status("downloading"))
    if listener:  # at once: it answers /live during the download
        flags = [f"--memory-file={private}/model", *(replicas.router_flags() if replicas else ())]
        supervisor.start(router, partial(_router_launches, options, flags, listener, status_file))

    def tell_router(files: ModelFiles) -> None:
        """It needs no weights, and a bad tokenizer should not wait for their download."""
        if router.input_line is None:
            supervisor.tell(router, json.dumps([str(files.folder), files.commit]))

    def go_on(fetched: Fetched) -> None:
        status.set(Status("loading"))
        if replicas:
            replicas.fit_to(fetched.files.folder)
        tell_router(fetched.files)
        if own:
            for number, group in enumerate(groups):
                supervisor.start(group, partial(own.launches, number, fetched))

    def fetch() -> None:
        on_config, for_shards = partial(supervisor.post, tell_router), isinstance(own, OnThisHost)
        try:
            supervisor.post(go_on, _fetch(options, on_config, status, for_shards=for_shards))
        except Exception as error:
            supervisor.post(supervisor.fail, error)

    download = threading.Thread(target=fetch, daemon=True)
    supervisor.post(download.start)
    supervisor.run()


def _fetch(
    options: dict[str, Any],
    on_config: Callable[[ModelFiles], None],
    status: StartupStatus,
    *,
    for_shards: bool,
) -> Fetched:
    if options["json_output"]:
        disable_progress_bars()
        log.info("fetching %s", options["model_id"])
    config = OutriderConfig.of(
        **{name: options[name] for name in options.keys() & OutriderConfig().by_flag().keys()},
        tensor_parallel_size=options["num_shard"] or (2 if options["sharded"] else 1),
    )
    if not for_shards:
        return Fetched(fetch_base(config, for_shards=False), {})
    # The small ones first: what is wrong with them should not wait for the model's weights.
    others = {
        "lora_adapters": fetch_adapters(config),
        "draft_model": fetch_draft(config, status.set),
    }
    return Fetched(fetch_base(config, before_download=on_config, on_status=status.set), others)


if __name__ == "__main__":
    run()
