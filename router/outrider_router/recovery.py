"""Gets the shards ready for steps: at the start, and again whenever they have been lost."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import click

from outrider_proto import generate_pb2 as pb
from outrider_router.adapters import Adapters
from outrider_router.engine import Engine
from outrider_router.errors import StartupError
from outrider_router.images.sending import ImageSender
from outrider_router.limits import caches_prefixes
from outrider_router.options import Settings
from outrider_router.scheduling.host_cache import HostCache
from outrider_router.scheduling.pool import PagePool
from outrider_router.scheduling.scheduler import Scheduler
from outrider_router.scheduling.side_cache import side_cache_for
from outrider_router.shards import ShardLostError, Shards
from outrider_router.telemetry import metrics

_RETRY_SECONDS = 0.1
_REFUSED_SECONDS = 2
_SAME_MODEL = (
    "vocab_size",
    "max_positions",
    "dtype",
    "cache_groups",
    "checkpoint",
    "draft_tokens",
    "rope_switch",
    "deterministic",
    "quantization",
    "kv_cache_dtype",
    "adapter_slots",
    "vision",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Warm:
    info: pb.InfoResponse
    asked: pb.WarmupRequest
    got: pb.WarmupResponse

    def new_pool(self, settings: Settings) -> PagePool:
        (pages, *side_pages), (full, *side) = self.got.page_counts, self.info.cache_groups
        on_host = list(self.got.host_page_counts)
        return PagePool(
            pages,
            full.page_tokens,
            prefix_caching=caches_prefixes(settings, self.info),
            side=side_cache_for(side[0], side_pages[0]) if side else None,
            host=HostCache(on_host, full.page_tokens) if on_host else None,
        )


async def warm_up(shards: Shards, ask: Callable[[pb.InfoResponse], pb.WarmupRequest]) -> Warm:
    """Shards that die meanwhile are waited for: to give up on them is the launcher's part."""
    while True:
        try:
            info = await shards.info()
            asked = ask(info)
            return Warm(info, asked, await shards.warm_up(asked))
        except ShardLostError:
            await asyncio.sleep(_RETRY_SECONDS)


@asynccontextmanager
async def within_recovery_timeout(settings: Settings) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limit := settings.recovery_timeout):
            yield
    except TimeoutError:
        message = f"the shards were not back within {limit} s (--recovery-timeout)"
        raise click.ClickException(message) from None


class Recovery:
    """Runs the engine on each life of the shards in turn."""

    def __init__(self, shards: Shards, first: Warm, settings: Settings, model_id: str) -> None:
        self._shards = shards
        self._first = first
        self._settings = settings
        self._scheduler = Scheduler(
            first.new_pool(settings),
            max_rows=first.asked.max_rows,
            max_prefill_tokens=first.got.max_prefill_tokens,
            costs=first.got.costs if first.got.HasField("costs") else None,
            draft_costs=first.got.draft_costs,
            max_row_tokens=first.asked.max_total_tokens,
            rope_switch=first.info.rope_switch if first.info.HasField("rope_switch") else None,
            adapter_slots=first.info.adapter_slots,
            image_cache_tokens=first.asked.image_cache_tokens,
            epoch=first.info.epoch + 1,
        )
        images = ImageSender(self._scheduler, shards.put_image, settings.validation_workers)
        self.engine = Engine(self._scheduler, images)
        self.adapters = Adapters(model_id, first.info, shards.set_adapters, self.engine.is_sending)

    async def run(self, stopping: asyncio.Future[Any]) -> None:
        """Returns if the shards are gone once the server is `stopping`, since none will come."""
        while True:
            try:
                await self.engine.run(self._shards.open_stream())
            except ShardLostError as error:
                log.warning("%s", error)
            self._scheduler.lose("this request makes the model's process crash")
            resuming = asyncio.create_task(self._resume())
            try:
                await asyncio.wait([resuming, stopping], return_when=asyncio.FIRST_COMPLETED)
                if stopping.done():
                    return
                resuming.result()
            finally:
                resuming.cancel()

    async def _resume(self) -> None:
        lost_at = time.monotonic()
        async with within_recovery_timeout(self._settings):
            warm = await self._warm_up_again()
        self._scheduler.resume(warm.new_pool(self._settings), warm.info.epoch + 1)
        metrics.RESTARTS.labels("shards").inc()
        log.info("the shards are back after %.1f s", time.monotonic() - lost_at)

    async def _warm_up_again(self) -> Warm:
        while True:
            try:
                warm = await warm_up(self._shards, self._ask_the_same)
                await self.adapters.restore()
                return warm
            except ShardLostError:
                await asyncio.sleep(_RETRY_SECONDS)
            except StartupError as error:  # a dead process's memory may not have been freed yet
                log.warning("the shards cannot warm up: %s", error.message)
                await asyncio.sleep(_REFUSED_SECONDS)

    def _ask_the_same(self, info: pb.InfoResponse) -> pb.WarmupRequest:
        for name in _SAME_MODEL:
            if getattr(info, name) != getattr(self._first.info, name):
                raise click.ClickException(f"the shards have come back with another {name}")
        return self._first.asked
