"""Runs one replica's shards on a Ray cluster. To the launcher, this process is those shards."""

import logging
import os
import random
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider_runtime.child import Child, Launch
from outrider_runtime.cli.common_flags import OPTIONS as COMMON_OPTIONS
from outrider_runtime.cli.common_flags import Command
from outrider_runtime.errors import StartupError
from outrider_runtime.heartbeat import BEAT_SECONDS, Beat, Heartbeat
from outrider_runtime.sockets import Address
from outrider_shard.cli.flags import OPTIONS

# Above those of Ray's workers, and below those that Linux gives to connections.
_PORTS = range(20_000, 32_000)
# Beside those of the options. A node keeps its own paths and interfaces.
_PASSED_ON = ("HF_TOKEN", "HF_API_TOKEN", "HF_HUB_OFFLINE", "HF_ENDPOINT", "LOG_LEVEL", "OTEL_")


class _Spot(NamedTuple):
    host: str
    gpus: list[str]
    ports: list[int]  # that are free: for the router, and for the ranks to meet on


class _Report(NamedTuple):
    log: list[bytes]
    was_ready: bool
    made_progress: bool
    cause_of_death: str | None


class _Keeper:
    """An actor. It holds a GPU for a shard's process, which dies with it."""

    def __init__(self) -> None:
        self._log: list[bytes] = []
        self._ended: list[Child] = []

    def find_spot(self) -> _Spot:
        host = ray.util.get_node_ip_address()
        tried = random.sample(_PORTS, len(_PORTS))
        ports = list(islice((port for port in tried if _is_free(host, port)), 2))
        return _Spot(host, list(map(str, ray.get_gpu_ids())), ports)

    def start(self, launch: Launch, hang_seconds: int) -> None:
        self._child = Child(
            launch._replace(env=os.environ | launch.env),
            self._ended.append,
            hang_seconds=hang_seconds,
            logs_json=False,
            write_log=self._log.append,
        )

    def stop(self) -> None:
        self._child.process.terminate()

    def report(self) -> _Report:
        cause, pulse = self._child.cause_of_death if self._ended else None, self._child.pulse
        log = [self._log.pop(0) for _ in range(len(self._log))]
        return _Report(log, pulse.was_ready, pulse.made_progress, cause)


@click.command(cls=Command)
@click.option("--ray-address", required=True)
@click.option("--address-file", required=True, type=Path)
@click.option("--ranks", required=True, type=int)
@click.option("--replicas", required=True, type=int)
@click.option("--label", default="")
@click.option("--hang-timeout", required=True, type=int)
@click.option("--connect-timeout", required=True, type=int)
@click.argument("arguments", nargs=-1)
def main(
    ray_address: str,
    address_file: Path,
    ranks: int,
    replicas: int,
    label: str,
    hang_timeout: int,
    connect_timeout: int,
    arguments: tuple[str, ...],
) -> None:
    """ARGUMENTS are those of `outrider-shard` that every rank has."""
    heartbeat = Heartbeat()
    try:
        ray.init(ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"--ray-address {ray_address}: {error}") from error
    try:
        keepers = _place(ranks, replicas, label, connect_timeout, heartbeat)
        spots: list[_Spot] = ray.get([keeper.find_spot.remote() for keeper in keepers])
        # A stage's ranks talk the most, so they should share a host.
        order = sorted(range(ranks), key=lambda index: spots[index].host)
        keepers, spots = [keepers[i] for i in order], [spots[i] for i in order]
        launches = [_launch(rank, spots, label, arguments) for rank in range(ranks)]
        ray.get(
            [k.start.remote(one, hang_timeout) for k, one in zip(keepers, launches, strict=True)]
        )
        draft = address_file.with_suffix(".new")
        draft.write_text(" ".join(str(Address(spot.host, spot.ports[0])) for spot in spots))
        draft.replace(address_file)
        _watch(keepers, heartbeat)
    except RayError as error:
        raise StartupError(f"{label}Ray has lost a shard: {error}") from error


def _place(ranks: int, replicas: int, label: str, seconds: int, heartbeat: Heartbeat) -> list[Any]:
    """On GPUs, if the cluster has any."""
    resources = ray.cluster_resources()
    kind = "GPU" if resources.get("GPU") else "CPU"
    if (count := int(resources.get(kind, 0))) < ranks * replicas:
        raise StartupError(
            f"{f'replica {count // ranks}: ' * (replicas > 1)}rank {count % ranks} has no {kind}: "
            f"{ranks * replicas} shards need as many, and the Ray cluster has {count}"
        )
    group = ray.util.placement_group([{"CPU": 1, kind: 1}] * ranks)
    deadline = time.monotonic() + seconds
    while not group.wait(1):
        heartbeat.send(Beat.BUSY)
        if time.monotonic() > deadline:
            raise StartupError(
                f"{label}ranks 0 to {ranks - 1} got no free {kind} each from Ray in {seconds} s "
                "(--connect-timeout)"
            )
    keeper = ray.remote(_Keeper)
    needs = {"num_cpus": 1, "num_gpus": int(kind == "GPU")}
    strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(ranks))
    return [keeper.options(**needs, scheduling_strategy=one).remote() for one in strategies]


def _is_free(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.create_server((host, port), family=family):
        return True
    return False


def _launch(rank: int, spots: list[_Spot], label: str, arguments: tuple[str, ...]) -> Launch:
    spot, name = spots[rank], f"{label}shard {rank}"
    neighbours = [other for other in spots if other.host == spot.host]
    local_rank = neighbours.index(spot)
    own = {
        "name": name,
        "listen": Address(spot.host, spot.ports[0] - local_rank),
        "rank": rank,
        "world-size": len(spots),
        "local-rank": local_rank,
        "local-world-size": len(neighbours),
        "rendezvous": f"tcp://{Address(spots[0].host, spots[0].ports[1])}",
    }
    flags = [f"--{key}={value}" for key, value in own.items()]
    # NCCL reaches a neighbour's GPU directly only if it sees it.
    env = _passed_on() | {"CUDA_VISIBLE_DEVICES": ",".join(g for n in neighbours for g in n.gpus)}
    return Launch(name, "outrider_shard", [*arguments, *flags], env)


def _passed_on() -> dict[str, str]:
    options = chain(*OPTIONS.values(), *COMMON_OPTIONS.values())
    variables = [option.envvar for option in options if option.is_flag or option.hide_input]
    names = set(chain(*([one] if isinstance(one, str) else one or () for one in variables)))
    return {k: value for k, value in os.environ.items() if k in names or k.startswith(_PASSED_ON)}


def _watch(keepers: list[Any], heartbeat: Heartbeat) -> None:
    """Until a shard ends. One that is told to stop does so once its router has drained."""
    stopping, were_told = threading.Event(), False
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while True:
        if stopping.is_set() and not were_told:
            were_told = bool(ray.get([keeper.stop.remote() for keeper in keepers]))
        reports: list[_Report] = ray.get([keeper.report.remote() for keeper in keepers])
        sys.stderr.buffer.writelines(line for report in reports for line in report.log)
        sys.stderr.flush()
        beat = Beat.READY if all(report.was_ready for report in reports) else Beat.BUSY
        heartbeat.send(Beat.PROGRESS if all(r.made_progress for r in reports) else beat)
        if causes := [report.cause_of_death for report in reports if report.cause_of_death]:
            if were_told:
                return
            # One that has said why comes before those that have only followed it.
            raise StartupError(min(causes, key=lambda cause: cause.endswith("exited with 1")))
        time.sleep(BEAT_SECONDS)


if __name__ == "__main__":
    main()
