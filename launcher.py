"""The `launcher` command: fetches a model, then starts and supervises its shards and router."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import click

from outrider_router import __version__
from outrider_router.listener import Listener
from outrider_router.options import OPTIONS as ROUTER_OPTIONS
from outrider_shard.options import OPTIONS as SHARD_OPTIONS
from outrider_shard.weights.download import fetch_model

_SECONDS_TO_EXIT = 5
_PR_SET_PDEATHSIG = 1


class Child:
    """A component's process. It dies with the launcher, however that dies."""

    def __init__(self, name: str, module: str, arguments: list[str]) -> None:
        self.name = name
        self._error: str | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            # The ranks share this host, so they need listen on nothing else.
            env={"GLOO_SOCKET_IFNAME": _loopback(), "NCCL_SOCKET_IFNAME": "lo", **os.environ},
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
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: events.put(None))
    for child in (router, *shards):
        child.watch(events)

    dead = events.get()
    if dead is not router:
        router.process.terminate()
        with suppress(Empty):
            while events.get(timeout=drain_seconds + _SECONDS_TO_EXIT) not in (router, None):
                pass
    if dead is not None and not (dead is router and router.process.returncode == 0):
        raise click.ClickException(dead.cause_of_death)


def count_gpus() -> int:
    """The visible ones, without importing torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _flags(options: list[click.Option], values: dict[str, Any]) -> list[str]:
    flags = []
    for option in options:
        if (value := values[str(option.name)]) is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            flags.append(f"{option.opts[-1]}={text}")
    return flags


_OPTIONS = [
    click.Option(["--model-id"], envvar="MODEL_ID", required=True, help="A Hub id or a folder."),
    click.Option(["--revision"], envvar="REVISION", help="A branch, tag or commit on the Hub."),
    click.Option(
        ["--num-shard"],
        envvar="NUM_SHARD",
        type=click.IntRange(1),
        metavar="COUNT",
        help="Processes that split the model. [default: one for each visible GPU, or 1]",
    ),
]


@click.command(
    params=[*_OPTIONS, *ROUTER_OPTIONS, *SHARD_OPTIONS],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, "-V", "--version")
def main(model_id: str, revision: str | None, num_shard: int | None, **options: Any) -> None:
    """Serve a language model over HTTP.

    Each flag is also an environment variable: --max-total-tokens is MAX_TOTAL_TOKENS.
    """
    Listener(options["hostname"], options["port"]).socket.close()  # before a long download
    folder, commit = fetch_model(model_id, revision, with_weights=options["load_format"] != "dummy")
    world_size = num_shard or count_gpus() or 1

    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="outrider-") as private:
        sockets = [f"--socket={private}/shard-{rank}" for rank in range(world_size)]
        group = [f"--world-size={world_size}", f"--rendezvous={Path(private).as_uri()}/ranks"]
        names = [f"--model-name={model_id}", *([f"--model-sha={commit}"] if commit else [])]
        try:
            for rank, socket in enumerate(sockets):
                flags = [socket, f"--rank={rank}", *group, *_flags(SHARD_OPTIONS, options)]
                children.append(Child(f"shard {rank}", "outrider_shard", [str(folder), *flags]))
            flags = [*sockets, *names, *_flags(ROUTER_OPTIONS, options)]
            children.append(Child("the router", "outrider_router", [str(folder), *flags]))
            supervise(children[-1], children[:-1], options["graceful_termination_timeout"])
        finally:
            for child in children:
                child.kill()


if __name__ == "__main__":
    main()
