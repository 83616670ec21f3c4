"""One copy of the model: its shards, and the scheduler that outlives them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.media_sender import MediaDecoder, MediaSender
from outrider_router.engine.step_loop import StepLoop
from outrider_router.scheduler.encoder_scheduler import AnyScheduler, EncoderScheduler
from outrider_router.scheduler.scheduler import Scheduler
from outrider_router.shard_client.client import ShardClient, ShardLostError
from outrider_router.shard_client.compatibility import difference
from outrider_router.shard_client.warmup import WarmupResult, warm_up
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError

_RETRY_SECONDS = 2

log = logging.getLogger(__name__)


class ModelMismatchError(StartupError):
    """Restarted shards serve another model, or the same one with other settings."""


class Replica:
    """Runs the step loop on its shards, and reconnects to them after a restart."""

    def __init__(
        self,
        shards: ShardClient,
        warmup: WarmupResult,
        config: OutriderConfig,
        decoder: MediaDecoder | None,
        *,
        is_up: bool,
    ) -> None:
        """If it is not up, `warmup` is another replica's."""
        self.shards = shards
        self.is_up = is_up
        self._warmup = warmup
        self._config = config
        info = warmup.info
        self.scheduler: AnyScheduler
        if info.pooling.is_encoder:
            self.scheduler = EncoderScheduler(warmup.traits, info.epoch + 1)
            self.step_loop = StepLoop(self.scheduler)
            return
        self.scheduler = Scheduler(
            warmup.new_kv_cache_manager(config), warmup.traits, info.epoch + 1
        )
        if info.stage_count > 1 and info.epoch:  # a step takes up what the last router has left
            self.scheduler.resume(warmup.new_kv_cache_manager(config), info.epoch + 1)
        media = MediaSender(self.scheduler, decoder, shards.put_media) if decoder else None
        self.step_loop = StepLoop(self.scheduler, media)

    async def run(self) -> None:
        """Until its shards are lost."""
        try:
            await self.step_loop.run(self.shards.open_stream())
        except ShardLostError as error:
            log.warning("%s%s", self.shards.label, error)
        self.is_up = False
        self.scheduler.on_shards_lost("this request makes the model's process crash")

    async def reconnect(self, restore: Callable[[ShardClient], Awaitable[None]]) -> None:
        """Raises `ModelMismatchError`. `restore` gives the shards what else they should hold."""
        while True:
            try:
                result = await warm_up(self.shards, self._same_warmup_request)
                await restore(self.shards)
                break
            except ShardLostError:
                pass
            except ModelMismatchError:
                raise
            except StartupError as error:  # a dead process's memory may not have been freed yet
                log.warning("%sthe shards cannot warm up: %s", self.shards.label, error.message)
                await asyncio.sleep(_RETRY_SECONDS)
        if isinstance(self.scheduler, EncoderScheduler):
            self.scheduler.resume(result.info.epoch + 1)
        else:
            self.scheduler.set_draft_costs(result.response.draft_costs)
            self.scheduler.resume(result.new_kv_cache_manager(self._config), result.info.epoch + 1)
        self.is_up = True

    def _same_warmup_request(self, info: pb.InfoResponse) -> pb.WarmupRequest:
        if what := difference(self._warmup.info, info):
            raise ModelMismatchError(
                f"{self.shards.label}the shards have come back with another {what}"
            )
        return self._warmup.request
