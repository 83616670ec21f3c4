"""Starts what each kind of router process runs: an engine with the HTTP routes, or its core."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from starlette.types import ASGIApp

from outrider_proto import generate_pb2 as pb
from outrider_router.api.admin.info import describe
from outrider_router.api.app import create_app
from outrider_router.api.app_state import AppState
from outrider_router.api.model_defaults import ModelDefaults
from outrider_router.api.model_tasks import Task, model_tasks
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.builder import EngineBuilder
from outrider_router.engine.client import EngineInfo, ModelLocation
from outrider_router.engine.ipc.remote_client import RemoteEngineClient
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.engine.transcription.transcriber import Transcriber
from outrider_router.inputs.memory_budgets import share_budgets
from outrider_router.response_store.store import ResponseStore, StoreConnection
from outrider_router.server.args import ApiWorkerArgs
from outrider_router.shard_client.client import ShardClient
from outrider_runtime.config import OutriderConfig
from outrider_runtime.gc_freeze import without_gc


class Frontend(NamedTuple):
    """An engine, and the routes in front of it."""

    app: ASGIApp
    engine: AsyncEngine
    on_ready: Callable[[], None]  # called once the routes are served


async def start_frontend(
    config: OutriderConfig,
    model: ModelLocation,
    shards: Sequence[ShardClient],
    memory_file: Path | None,
    responses: ResponseStore,
    announce: Callable[[pb.InfoResponse], None],
) -> Frontend:
    """For a router that is a single process."""
    defaults = _read_defaults(config, model)
    engine = await AsyncEngine.from_config(config, model, shards, memory_file=memory_file)
    _report_defaults(defaults, engine.info)
    app = _create_app(config, model, engine, defaults, responses)
    return Frontend(app, engine, partial(announce, engine.info))


async def start_worker_frontend(config: OutriderConfig, worker: ApiWorkerArgs) -> Frontend:
    """For an API worker."""
    share_budgets(worker.budgets_fd, worker.number, config.budget_scale)
    client = RemoteEngineClient(socket.socket(fileno=worker.channel_fd))
    model = await client.model
    builder = await asyncio.to_thread(EngineBuilder, config, model)
    limiter = RequestLimiter(config.request_cap, worker.counts_fd, worker.number)
    engine = AsyncEngine(builder, client, await client.engine_info, limiter)
    responses = ResponseStore(StoreConnection(socket.socket(fileno=worker.store_fd)))
    app = _create_app(config, model, engine, _read_defaults(config, model), responses)
    return Frontend(app, engine, client.report_ready)


async def start_engine_core(
    config: OutriderConfig,
    shards: Sequence[ShardClient],
    memory_file: Path | None,
    model: ModelLocation,
) -> tuple[ReplicaPool, EngineInfo]:
    """For the process that schedules for the API workers."""
    defaults = _read_defaults(config, model)
    builder = await asyncio.to_thread(EngineBuilder, config, model)
    replica_pool, engine_info = await builder.connect(shards, memory_file)
    _report_defaults(defaults, engine_info.info)
    return replica_pool, engine_info


def _report_defaults(defaults: ModelDefaults, info: pb.InfoResponse) -> None:
    if Task.GENERATE in model_tasks(info):
        defaults.report()


def _read_defaults(config: OutriderConfig, model: ModelLocation) -> ModelDefaults:
    is_read = config.model.generation_config == "auto"
    return ModelDefaults.read(model.folder) if is_read else ModelDefaults()


def _create_app(
    config: OutriderConfig,
    model: ModelLocation,
    engine: AsyncEngine,
    defaults: ModelDefaults,
    responses: ResponseStore,
) -> ASGIApp:
    takes_audio = engine.info.encoder.audio_samples > 0
    app_state = AppState(
        model_id=model.name,
        tasks=model_tasks(engine.info),
        compute_type=_compute_type(engine.info, config),
        engine=engine,
        config=config,
        defaults=defaults,
        responses=responses,
        transcriber=Transcriber(engine, model.folder, config) if takes_audio else None,
    )
    about = describe(
        model, config, engine.limits, engine.info, engine.chat_template.formats, engine.modalities
    )
    with without_gc():  # the first request waits for this
        return create_app(app_state, about)


def _compute_type(info: pb.InfoResponse, config: OutriderConfig) -> str:
    device = info.device_name.lower().replace(" ", "-")
    count = info.world_size * config.parallel.num_replicas
    return quote(config.server.compute_type or f"{count}-{device}", safe="+ /:")
