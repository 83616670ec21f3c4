"""The `launcher` command: fetches a model, then starts and supervises its shards and router."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import click

from outrider_router import __version__, tgi_flags
from outrider_router.listener import Listener
from outrider_router.options import OPTIONS as ROUTER_OPTIONS
from outrider_shard.options import OPTIONS as SHARD_OPTIONS
from outrider_shard.weights.download import fetch_model

Topics = dict[str, list[click.Option]]

_SECONDS_TO_EXIT = 5
_PR_SET_PDEATHSIG = 1


class Child:
    """A component's process. It dies with the launcher, however that dies."""

    def __init__(self, name: str, module: str, arguments: list[str], env: dict[str, str]) -> None:
        self.name = name
        self._error: str | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            # The ranks share this host, so they need listen on nothing else.
            env={"GLOO_SOCKET_IFNAME": _loopback(), "NCCL_SOCKET_IFNAME": "lo", **env},
            start_new_session=True,  # Ctrl-C is for the launcher, which stops them in order
            preexec_fn=_die_with_parent(),
        )

    def watch(self, events: "SimpleQueue[Child | None]") -> None:
        """Pass its log on, and put it in `events` when it has ended."""

        def relay() -> None:
            assert self.process.stderr is not None
            for line in self.process.stderr:
                if line.startswith(b"Error: "):  # every rank says the same; one line is enough
                    self._error = line.decode(errors="replace").removeprefix("Error: ").strip()
                else:
                    with suppress(OSError):
                        click.echo(line, nl=False, err=True)
            self.process.wait()
            events.put(self)

        threading.Thread(target=relay, daemon=True).start()

    @property
    def cause_of_death(self) -> str:
        code = self.process.wait()
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return self._error or f"{self.name} {how}"

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it started
        self.process.wait()


def _loopback() -> str:
    return "lo" if sys.platform == "linux" else "lo0"


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def supervise(router: Child, shards: list[Child], drain_seconds: int) -> None:
    """Until a signal or a death. Then the router drains, unless a second signal comes."""
    events: SimpleQueue[Child | None] = SimpleQueue()
    _on_stop_signals(lambda: events.put(None))
    for child in (router, *shards):
        child.watch(events)

    seen = [events.get()]
    router.process.terminate()
    with suppress(Empty):
        while router not in seen and None not in seen[1:]:
            seen.append(events.get(timeout=drain_seconds + _SECONDS_TO_EXIT))
    asked_to_stop = seen[0] is None or (seen[0] is router and router.process.returncode == 0)
    for child in filter(None, seen):
        if not asked_to_stop or child.process.returncode not in (0, -signal.SIGTERM):
            raise click.ClickException(child.cause_of_death)


def _on_stop_signals(act: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, lambda *_: act())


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
    flags, env = [], dict(os.environ, OUTRIDER_LOG_LEVEL=tgi_flags.log_level())
    for option in chain(*topics.values()):
        value = values[str(option.name)]
        if option.is_flag:
            env[str(option.envvar)] = str(value)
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
    ],
}
_SOURCES = (_OWN_OPTIONS, SHARD_OPTIONS, ROUTER_OPTIONS, tgi_flags.OPTIONS)
_TOPICS = {
    topic: [option for source in _SOURCES for option in source.get(topic, ())]
    for topic in chain(*_SOURCES)
}


class _Command(click.Command):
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
def main(model_id: str, revision: str | None, **options: Any) -> None:
    """Serve a language model over HTTP.

    Each flag is also an environment variable: --max-total-tokens is MAX_TOTAL_TOKENS.
    """
    _on_stop_signals(lambda: os._exit(0))  # an orderly exit would wait for the download
    for note in tgi_flags.translate(options):
        click.echo(note, err=True)
    world_size = _shard_count(options["num_shard"], options["sharded"])
    Listener(options["hostname"], options["port"]).socket.close()  # before a long download
    folder, commit = fetch_model(
        model_id,
        revision,
        with_weights=options["load_format"] != "dummy" and not options["weights_cache_override"],
        cache=options["huggingface_hub_cache"],
    )

    children: list[Child] = []
    with _private_folder() as private:
        prefix = options["shard_uds_path"] or f"{private}/shard"
        sockets = [f"--socket={prefix}-{rank}" for rank in range(world_size)]
        group = [f"--world-size={world_size}", f"--rendezvous=file://{private}/ranks"]
        names = [f"--model-name={model_id}", *([f"--model-sha={commit}"] if commit else [])]
        try:
            flags, env = _handed_on(SHARD_OPTIONS, options)
            for rank, socket in enumerate(sockets):
                arguments = [str(folder), socket, f"--rank={rank}", *group, *flags]
                children.append(Child(f"shard {rank}", "outrider_shard", arguments, env))
            flags, env = _handed_on(ROUTER_OPTIONS, options)
            arguments = [str(folder), *sockets, *names, *flags]
            children.append(Child("the router", "outrider_router", arguments, env))
            supervise(children[-1], children[:-1], options["graceful_termination_timeout"])
        finally:
            for child in children:
                child.kill()


if __name__ == "__main__":
    main()
