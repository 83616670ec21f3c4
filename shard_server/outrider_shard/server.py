"""The life of a shard process."""

import os
import signal
import sys
import threading
from concurrent.futures import Executor
from pathlib import Path

import grpc
import torch
from grpc_health.v1 import health, health_pb2_grpc
from opentelemetry.trace import NoOpTracer, Tracer

from outrider_proto.generate_pb2_grpc import add_ShardServicer_to_server
from outrider_shard.device import claim_device
from outrider_shard.joining import end_with_the_others, join
from outrider_shard.models.config_code import import_config_code
from outrider_shard.models.loading import load_model
from outrider_shard.models.model import Model
from outrider_shard.options import Settings
from outrider_shard.phases import phase
from outrider_shard.place import Place
from outrider_shard.service import ShardService
from outrider_shard.spans import RowSpans
from outrider_shard.watchdog import Watchdog

_MAX_DRAIN_SECONDS = 3600

_stopping = threading.Event()


def load(folder: Path, settings: Settings, place: Place, *, may_span_hosts: bool) -> Model:
    """Call it in the launch thread."""
    torch.set_grad_enabled(False)
    with phase("importing transformers"):
        import_config_code()
    with phase("claiming the device"):
        device = claim_device(place, settings.collectives)
        ranks = join(place, device, settings)
    if may_span_hosts and place.world_size > 1:
        end_with_the_others(_stopping)
    return load_model(folder, settings, ranks, device)


def serve(
    model: Model,
    settings: Settings,
    launch_thread: Executor,
    server: grpc.Server,
    watchdog: Watchdog,
    tracer: Tracer,
) -> None:
    """Until a signal has come and the router has gone."""
    # Only that one waits for its device.
    spans = RowSpans(tracer if model.ranks.answers else NoOpTracer())
    service = ShardService(model, settings, launch_thread, watchdog, spans)
    add_ShardServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    # A result should not wait the default 5 ms for the launch thread to yield.
    sys.setswitchinterval(0.0005)
    server.start()
    _wait_for_a_signal()
    _stopping.set()
    # An open stream is left to finish: a signal to every process must still let requests drain.
    server.stop(_MAX_DRAIN_SECONDS).wait()
    spans.close()


def _wait_for_a_signal() -> None:
    """gRPC's own wait wakes ten times a second."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.read(reader, 1)
