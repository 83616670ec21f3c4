"""All the replicas: where a request runs, and where it goes on when that one is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.client import Abort
from outrider_router.engine.load_balancer import Balancer
from outrider_router.engine.lora_registry import LoRARegistry
from outrider_router.engine.replica import OtherModelError, Replica
from outrider_router.errors import RequestError, UnavailableError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.core_output import OutputSink
from outrider_router.scheduler.request import Request
from outrider_router.shard_client.client import ShardClient, ShardLostError
from outrider_router.shard_client.warmup import recovery_timeout_error
from outrider_router.telemetry import metrics
from outrider_runtime.config import OutriderConfig
from outrider_runtime.tasks import all_of, first_of

_LOOK_SECONDS = 0.25
_SHUNNED_SECONDS = 10

log = logging.getLogger(__name__)


class ReplicaPool:
    """A `Backend`. Requests may come at any time, and advance while `run` does."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        info: pb.InfoResponse,
        model_id: str,
        config: OutriderConfig,
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None  # of `is_ready`, or of the adapters
        self.adapters = LoRARegistry(model_id, info, self._set_adapters, self._is_sending)
        self._replicas = replicas
        self._config = config
        self._balancer = Balancer()
        self._homes: dict[Request, Replica] = {}
        self._last_lost_at = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return bool(self._up)

    @property
    def _up(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_up]

    @contextmanager
    def running(
        self, message: EngineRequest, sinks: Sequence[OutputSink], abort: Abort
    ) -> Iterator[list[Request]]:
        requests = list(_requests(message, iter(sinks)))

        def end_at_once(error: RequestError) -> None:
            abort(error)
            for request in requests:
                self.cancel(request)

        with self.adapters.using(message.adapter, end_at_once) as digest:
            try:
                for before, request in zip([None, *requests], requests, strict=False):
                    request.adapter = digest
                    is_twin = before is not None and before.tokens == request.tokens
                    self._submit(request, self._homes[before] if before and is_twin else None)
                yield requests
            finally:
                for request in requests:
                    self.cancel(request)

    def cancel(self, request: Request) -> None:
        if home := self._homes.pop(request, None):
            home.step_loop.cancel(request)

    async def prepare_grammar(self, grammar: str) -> None:
        await all_of(replica.shards.prepare_grammar(grammar) for replica in self._up)

    async def profile(self, seconds: float) -> list[str]:
        if not self._up:
            raise UnavailableError("the model is restarting")
        paths = await all_of(replica.shards.profile(seconds) for replica in self._up)
        return [path for own in paths for path in own]

    async def exposition(self, is_ready: bool, others: Sequence[metrics.Families] = ()) -> bytes:
        states = [(replica.is_up, replica.scheduler.stats) for replica in self._replicas]
        return metrics.exposition(states, others, is_ready=is_ready)

    async def restore_adapters(self) -> None:
        """The last router may have died amid a change."""
        for replica in self._up:
            with suppress(ShardLostError):  # its stream will tell
                await self._restore(replica.shards)

    async def run(self, stopping: asyncio.Future[Any]) -> None:
        """Returns if all shards are gone once the server is `stopping`, since none will come."""
        await all_of(self._keep(replica, stopping) for replica in self._replicas)

    async def _keep(self, replica: Replica, stopping: asyncio.Future[Any]) -> None:
        while not stopping.done() or replica.is_up:
            if replica.is_up:
                await replica.run()
                self._last_lost_at = time.monotonic()
            else:
                await self._wait_for(replica, stopping)
            self._move_the_stranded()
            self.on_change()
        self._move_from(replica, include_isolated=True)

    async def _wait_for(self, replica: Replica, stopping: asyncio.Future[Any]) -> None:
        """While others serve, for any length of time."""
        lost_at, limit = time.monotonic(), self._config.parallel.recovery_timeout
        coming = asyncio.create_task(self._bring_back(replica))
        try:
            while not (coming.done() or stopping.done()):
                await first_of(coming, stopping, seconds=_LOOK_SECONDS)
                if not self._up and time.monotonic() - self._last_lost_at > limit:
                    raise recovery_timeout_error(self._config)
                if not replica.is_up and time.monotonic() - lost_at > limit:
                    self._move_from(replica, include_isolated=True)
            if coming.done():
                coming.result()
                metrics.RESTARTS.labels("shards").inc()
                seconds = time.monotonic() - lost_at
                log.info("%sthe shards are back after %.1f s", replica.shards.label, seconds)
        finally:
            coming.cancel()

    async def _bring_back(self, replica: Replica) -> None:
        while True:
            try:
                return await replica.come_back(self._restore)
            except OtherModelError as error:
                if not self._up:
                    raise
                log.error("%s, and get no requests", error.message)
                await asyncio.sleep(_SHUNNED_SECONDS)

    def _move_the_stranded(self) -> None:
        for replica in self._replicas:
            if not replica.is_up:
                self._move_from(replica, include_isolated=False)

    def _move_from(self, replica: Replica, *, include_isolated: bool) -> None:
        for request in (
            replica.scheduler.take_for_failover(include_isolated=include_isolated)
            if self._up
            else ()
        ):
            metrics.MOVED.inc()
            self._submit(request)

    def _submit(self, request: Request, home: Replica | None = None) -> None:
        if home is None:
            offered = {replica.scheduler: replica for replica in self._up or self._replicas}
            home = offered[self._balancer.choose(request, list(offered))]
        self._homes[request] = home
        home.step_loop.submit(request)

    def _is_sending(self, adapter: str) -> bool:
        return any(replica.step_loop.is_sending(adapter) for replica in self._replicas)

    async def _restore(self, shards: ShardClient) -> None:
        await self.adapters.restore(shards.set_adapters)

    async def _set_adapters(self, wanted: Sequence[pb.Adapter]) -> list[pb.Adapter]:
        """In turn, so that the first fixes what a new source means. The others catch up later."""
        found, has_reached = list(wanted), False
        for replica in self._up:
            with suppress(ShardLostError):
                found, has_reached = await replica.shards.set_adapters(found), True
        if not has_reached:
            raise ShardLostError("no replica is up")
        return found


def _requests(message: EngineRequest, sinks: Iterator[OutputSink]) -> Iterator[Request]:
    """One for each choice."""
    for index, prompt in enumerate(message.prompts):
        first = Request(
            pack(prompt.prompt_ids),
            len(prompt.prompt_ids) + prompt.max_new_tokens,
            prompt.samplings[0],
            next(sinks),
            cache_scope=message.cache_scope,
            priority=message.priority,
            group=message.group,
            score_prompt=message.score_prompt,
            traceparent="" if index else message.traceparent,
            images=prompt.images,
        )
        yield first
        for sampling in prompt.samplings[1:]:
            yield first.fork(sampling, next(sinks))
