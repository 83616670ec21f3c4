"""Decodes the media items that the scheduler asks for, and puts them on the shards."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import MediaError
from outrider_router.scheduler.encoder_cache import EncoderCacheEntry
from outrider_router.scheduler.request import MediaItem
from outrider_router.scheduler.scheduler import Scheduler
from outrider_router.shard_client.client import ShardLostError
from outrider_router.telemetry import metrics

_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


class MediaDecoder:
    """Decodes items in parallel, in threads of its own, so that no text waits for one."""

    def __init__(self, prepare: Callable[[MediaItem], pb.Media], thread_count: int) -> None:
        self._prepare = prepare
        self._threads = ThreadPoolExecutor(thread_count, "media")

    async def __call__(self, item: MediaItem) -> pb.Media | str:
        """An error comes as text: its traceback would hold the pixels in a cycle."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._decode, item)

    def _decode(self, item: MediaItem) -> pb.Media | str:
        try:
            return self._prepare(item)
        except MediaError as error:
            return str(error)


class MediaSender:
    """Fills one replica's encoder cache, beside its step loop."""

    def __init__(
        self, scheduler: Scheduler, decoder: MediaDecoder, put: Callable[[pb.Media], Awaitable[int]]
    ) -> None:
        self._scheduler = scheduler
        self._put = put
        self._decoder = decoder
        self._tasks: set[asyncio.Task[None]] = set()

    def send_pending(self, on_done: Callable[[], None]) -> None:
        """`on_done` is called after each one's end."""
        for entry, item in self._scheduler.encoder_cache.take_unsent():
            task = asyncio.create_task(self._send(entry, item, self._scheduler.epoch, on_done))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        """The shards are lost, and the scheduler will ask again."""
        for task in self._tasks:
            task.cancel()

    async def _send(
        self, entry: EncoderCacheEntry, wanted: MediaItem, epoch: int, on_done: Callable[[], None]
    ) -> None:
        try:
            media = await self._decoder(wanted)
            if isinstance(media, str):
                self._scheduler.reject_media(entry, media)
            else:
                media.name, media.epoch = entry.name, epoch
                self._scheduler.encoder_cache.note_sent(entry, await self._put_with_retries(media))
                metrics.SENT_IMAGES.inc()
        except Exception as error:
            log.exception("a media item could not be sent")
            reason = f"the server failed to prepare it ({type(error).__name__})"
            self._scheduler.reject_media(entry, reason, is_our_fault=True)
        on_done()

    async def _put_with_retries(self, media: pb.Media) -> int:
        while True:
            try:
                return await self._put(media)
            except ShardLostError:  # if they really are, the step stream reports it
                await asyncio.sleep(_RETRY_SECONDS)
