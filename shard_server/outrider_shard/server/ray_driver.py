"""Runs one replica's shards on a Ray cluster. To the launcher, this process is those shards."""

import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import Address
from outrider_runtime.supervision.child import (
    Child,
    ChildState,
    LocalChild,
    ProcessSpec,
    write_to_stderr,
)
from outrider_runtime.supervision.heartbeat import BEAT_SECONDS, Beat, Heartbeat
from outrider_runtime.supervision.supervised import run_supervised
from outrider_runtime.supervision.supervisor import RestartGroup, Supervisor
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.server.args import RayDriverArgs, ShardArgs
from outrider_shard.server.executors import write_addresses

# Above those of Ray's workers, and below those that Linux gives to connections.
_PORTS = range(20_000, 32_000)
# The libraries' variables that go to every node. A node keeps its own paths and interfaces.
_FORWARDED = ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_ENDPOINT", "OTEL_")


class _Placement(NamedTuple):
    host: str
    gpus: list[str]
    ports: list[int]  # that are free: for the router, and for the ranks' rendezvous


class _ShardActor:
    """A Ray actor. It holds a GPU for a shard's process, which dies with it."""

    def __init__(self) -> None:
        self._log: list[bytes] = []

    def placement(self) -> _Placement:
        host = ray.util.get_node_ip_address()
        tried = random.sample(_PORTS, len(_PORTS))
        ports = list(islice((port for port in tried if _is_free(host, port)), 2))
        return _Placement(host, list(map(str, ray.get_gpu_ids())), ports)

    def start(self, spec: ProcessSpec) -> None:
        self._child = LocalChild(spec, lambda _: None, self._log.append)

    def apply(self, action: Callable[[Child], None]) -> None:
        action(self._child)

    def poll(self) -> tuple[ChildState, list[bytes]]:
        return replace(self._child.state), [self._log.pop(0) for _ in range(len(self._log))]


class _RayChild:
    """The `Child` for a shard that an actor runs. `_poll` keeps its state current."""

    def __init__(self, actor: Any, spec: ProcessSpec, on_exit: Callable[[Child], None]) -> None:
        self.actor, self.on_exit, self.state = actor, on_exit, ChildState(spec.name)
        ray.get(actor.start.remote(spec))

    def send(self, line: str) -> None:
        self.actor.apply.remote(lambda child: child.send(line))

    def terminate(self) -> None:
        self.actor.apply.remote(LocalChild.terminate)

    def kill(self) -> None:
        self.actor.apply.remote(LocalChild.kill)


def main(args: RayDriverArgs) -> None:
    """Until a shard ends. It restarts none: the launcher starts another driver."""
    heartbeat, ray_address = Heartbeat(), args.config.launcher.ray_address
    try:
        ray.init(ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"--ray-address {ray_address}: {error}") from error
    try:
        _supervise(args, _create_actors(args.config, args.label, heartbeat), heartbeat)
    except RayError as error:
        raise StartupError(f"{args.label}Ray has lost a shard: {error}") from error


def _supervise(args: RayDriverArgs, actors: list[Any], heartbeat: Heartbeat) -> None:
    found: list[_Placement] = ray.get([actor.placement.remote() for actor in actors])
    # A stage's ranks talk the most, so they should share a host.
    by_rank = sorted(zip(found, actors, strict=True), key=lambda pair: pair[0].host)
    placements = [placement for placement, _ in by_rank]
    children: list[_RayChild] = []

    def spawn(spec: ProcessSpec, on_exit: Callable[[Child], None]) -> Child:
        children.append(_RayChild(by_rank[len(children)][1], spec, on_exit))
        return children[-1]

    supervisor = Supervisor(args.config.server.graceful_termination_timeout, spawn=spawn)
    supervisor.stop_on_signals()
    specs = [_spec(args, rank, placements) for rank in range(len(actors))]
    supervisor.start(RestartGroup("the shards", lambda _: specs))
    write_addresses(args.address_file, (Address(one.host, one.ports[0]) for one in placements))
    threading.Thread(target=_poll, args=(children, heartbeat, supervisor), daemon=True).start()
    supervisor.run()


def _create_actors(config: OutriderConfig, label: str, heartbeat: Heartbeat) -> list[Any]:
    """An actor for each rank: on GPUs, if the cluster has any."""
    ranks = config.parallel.tensor_parallel_size * config.parallel.pipeline_parallel_size
    replicas, seconds = config.parallel.num_replicas, config.parallel.connect_timeout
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
    actor = ray.remote(_ShardActor)
    needs = {"num_cpus": 1, "num_gpus": int(kind == "GPU")}
    strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(ranks))
    return [actor.options(**needs, scheduling_strategy=one).remote() for one in strategies]


def _is_free(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.create_server((host, port), family=family):
        return True
    return False


def _spec(args: RayDriverArgs, rank: int, placements: list[_Placement]) -> ProcessSpec:
    placement, name = placements[rank], f"{args.label}shard {rank}"
    on_host = [other for other in placements if other.host == placement.host]
    rendezvous = f"tcp://{Address(placements[0].host, placements[0].ports[1])}"
    pp_size, local_rank = args.config.parallel.pipeline_parallel_size, on_host.index(placement)
    rank_info = RankInfo(rank, len(placements), pp_size, local_rank, len(on_host), rendezvous)
    shard = ShardArgs(args.config, name, rank_info, Address(placement.host, placement.ports[0]))
    env = {key: value for key, value in os.environ.items() if key.startswith(_FORWARDED)}
    # NCCL reaches a neighbour's GPU directly only if it sees it.
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu for one in on_host for gpu in one.gpus)
    return ProcessSpec(name, "outrider_shard", shard, env=env)


def _poll(children: list[_RayChild], heartbeat: Heartbeat, supervisor: Supervisor) -> None:
    """Passes the shards' logs and beats on to the launcher, and their exits to the supervisor."""
    try:
        while running := [child for child in children if child.state.exit_code is None]:
            polled = ray.get([child.actor.poll.remote() for child in running])
            for child, (state, lines) in zip(running, polled, strict=True):
                child.state = state
                write_to_stderr(b"".join(lines))
            beat = Beat.READY if all(child.state.was_ready for child in children) else Beat.BUSY
            made_progress = all(Beat.PROGRESS in child.state.beats for child in children)
            heartbeat.send(Beat.PROGRESS if made_progress else beat)
            # One that has a cause comes before those that have only followed it.
            for child in sorted(
                running, key=lambda c: c.state.exit_code == 1 and not c.state.error
            ):
                if child.state.exit_code is not None:
                    child.on_exit(child)
            time.sleep(BEAT_SECONDS)
    except Exception as error:
        supervisor.post(supervisor.fail, error)


if __name__ == "__main__":
    run_supervised(main, RayDriverArgs)
