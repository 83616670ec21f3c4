"""The life of a shard process."""

import logging
import os
import select
import signal
import time
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import grpc
import torch
from grpc_health.v1 import health, health_pb2_grpc
from opentelemetry.trace import NoOpTracer, Tracer

from outrider_proto.generate_pb2_grpc import add_ShardServicer_to_server
from outrider_runtime.config import OutriderConfig
from outrider_runtime.phases import phase
from outrider_shard.device.selection import claim_device
from outrider_shard.device.thread_devices import set_device_in_threads
from outrider_shard.distributed.peer_monitor import PeerMonitor
from outrider_shard.distributed.process_groups import init_distributed
from outrider_shard.distributed.rank_info import RankInfo
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.model import LoadedModel
from outrider_shard.runner.warmup_cache import WarmupCache
from outrider_shard.server.service import ShardService
from outrider_shard.server.spans import RowSpans
from outrider_shard.server.watchdog import Watchdog

_TCP_DRAIN_SECONDS = 90  # torchrun must wait longer: the images set its shutdown timeout
_IDLE_SECONDS = 1
_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)
_peers = PeerMonitor()


def load(
    folder: Path, config: OutriderConfig, rank_info: RankInfo, *, may_span_hosts: bool
) -> LoadedModel:
    """Joins the other ranks and loads the model onto its device. Call it in the launch thread."""
    torch.set_grad_enabled(False)
    with phase("claiming the device"):
        collectives = config.parallel.collectives
        device = claim_device(rank_info.local_rank, rank_info.local_world_size, collectives)
        set_device_in_threads(device)
        ranks = init_distributed(rank_info, device, config)
    if may_span_hosts and rank_info.world_size > 1:
        _peers.start()
    return load_model(folder, config, ranks, device)


def serve(
    model: LoadedModel,
    config: OutriderConfig,
    launch_thread: Executor,
    server: grpc.Server,
    watchdog: Watchdog,
    tracer: Tracer,
    warmup_cache: WarmupCache,
    *,
    is_on_tcp: bool,
) -> None:
    """Until a signal has come, and the router has had time to let its requests drain."""
    set_device_in_threads(model.device)  # this one is older than the launch thread
    # Only the output rank waits for its device, so only its times mean anything.
    spans = RowSpans(tracer if model.ranks.is_output_rank else NoOpTracer())
    service = ShardService(model, config, launch_thread, watchdog, spans, warmup_cache)
    _peers.is_busy = partial(_is_busy, service)
    add_ShardServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.start()
    os.read(signals := _catch_signals(), 1)
    _peers.is_stopping = True
    if is_on_tcp:
        _wait_until_idle(service, signals)
    while not is_on_tcp and service.idle_seconds is not None:
        time.sleep(_POLL_SECONDS)
    server.stop(None)
    spans.close()


def _wait_until_idle(service: ShardService, signals: int) -> None:
    """A router on another host may never leave. It moves or resumes what is cut off here."""
    log.info("stopping once idle, within %d s, or on a second signal", _TCP_DRAIN_SECONDS)
    deadline = time.monotonic() + _TCP_DRAIN_SECONDS
    # A stage is also idle while it waits for a slow step of another, which needs it afterwards.
    while _is_busy(service) or _peers.any_was_busy:
        if select.select([signals], [], [], _POLL_SECONDS)[0] or time.monotonic() > deadline:
            return


def _is_busy(service: ShardService) -> bool:
    return (idle := service.idle_seconds) is not None and idle < _IDLE_SECONDS


def _catch_signals() -> int:
    """A pipe that gets a byte for each. gRPC's own wait wakes ten times a second."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return reader
