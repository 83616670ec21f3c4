"""A real engine in front of a real shard service, both in this process."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
from opentelemetry.trace import NoOpTracer

from outrider_proto.generate_pb2_grpc import add_ShardServicer_to_server
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.client import ModelLocation
from outrider_router.inputs.pooling.request import PoolingRequest
from outrider_router.shard_client.discovery import find_shards
from outrider_runtime.config import OutriderConfig
from outrider_runtime.credentials import Credentials
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner.warmup_cache import WarmupCache
from outrider_shard.server.grpc_server import new_server
from outrider_shard.server.service import ShardService
from outrider_shard.server.spans import RowSpans

_SMALL = {"dtype": "float32", "max_batch_size": 16, "max_batch_total_tokens": 2048}


class Pooling:
    def __init__(self, engine, service, run):
        self.engine, self.service, self.run = engine, service, run
        self.info = engine.info.pooling

    def __call__(self, inputs, **options):
        return self.run(self.engine.pool(PoolingRequest(inputs, **options)))


@contextmanager
def pooling(folder, device="cpu", **settings):
    config = OutriderConfig.of(**_SMALL | settings)
    with (
        tempfile.TemporaryDirectory() as private,
        ThreadPoolExecutor(1, initializer=torch.set_grad_enabled, initargs=[False]) as thread,
        asyncio.Runner() as runner,
    ):
        loading = thread.submit(load_model, folder, config, ParallelState(), torch.device(device))
        parts = (thread, MagicMock(), RowSpans(NoOpTracer()), WarmupCache())
        service = ShardService(loading.result(), config, *parts)
        server = new_server(socket := f"{private}/shard", Credentials())
        add_ShardServicer_to_server(service, server)
        server.start()

        async def start():
            shards = find_shards(config, [socket])
            return await AsyncEngine.from_config(config, ModelLocation(Path(folder), "m"), shards)

        try:
            engine = runner.run(start())
            try:
                yield Pooling(engine, service, runner.run)
            finally:
                runner.run(engine.shutdown())
        finally:
            server.stop(None).wait()


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest value, so that a wrong scale shows too."""
    expected = np.asarray(expected).reshape(found.shape)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
