"""Data parallelism: routes requests to replicas, and fails them over when one is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.client import Abort
from outrider_router.engine.load_balancer import LoadBalancer
from outrider_router.engine.lora_registry import LoRARegistry
from outrider_router.engine.replica import ModelMismatchError, Replica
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

_POLL_SECONDS = 0.25
_MISMATCH_RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class ReplicaPool:
    """The in-process `EngineClient`. Requests may come at any time, and advance during `run`."""

    checks_grammars = False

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
        self._balancer = LoadBalancer()
        self._replica_of: dict[Request, Replica] = {}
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

        def abort_now(error: RequestError) -> None:
            abort(error)
            for request in requests:
                self.cancel(request)

        with self.adapters.using(message.adapter, abort_now) as digest:
            try:
                for previous, request in zip([None, *requests], requests, strict=False):
                    request.adapter = digest
                    same_prompt = previous is not None and _have_same_prompt(previous, request)
                    replica = self._replica_of[previous] if previous and same_prompt else None
                    self._submit(request, replica)
                yield requests
            finally:
                for request in requests:
                    self.cancel(request)

    def cancel(self, request: Request) -> None:
        if replica := self._replica_of.pop(request, None):
            replica.step_loop.cancel(request)

    async def prepare_grammar(self, grammar: str) -> None:
        await all_of(replica.shards.prepare_grammar(grammar) for replica in self._up)

    async def profile(self, seconds: float) -> list[str]:
        if not self._up:
            raise UnavailableError("the model is restarting")
        paths = await all_of(replica.shards.profile(seconds) for replica in self._up)
        return [path for per_replica in paths for path in per_replica]

    async def exposition(self, is_ready: bool, others: Sequence[metrics.Snapshot] = ()) -> bytes:
        states = [(replica.is_up, replica.scheduler.stats) for replica in self._replicas]
        return metrics.exposition(states, others, is_ready=is_ready)

    async def restore_adapters(self) -> None:
        """The previous router may have died while it changed them."""
        for replica in self._up:
            with suppress(ShardLostError):  # its step stream will report the loss
                await self._restore_adapters_on(replica.shards)

    async def run(self, draining: asyncio.Future[Any]) -> None:
        """Returns if all shards are lost while `draining`, since none will be restarted then."""
        await all_of(self._run_replica(replica, draining) for replica in self._replicas)

    async def close(self) -> None:
        await all_of(replica.shards.close() for replica in self._replicas)

    async def _run_replica(self, replica: Replica, draining: asyncio.Future[Any]) -> None:
        while not draining.done() or replica.is_up:
            if replica.is_up:
                await replica.run()
                self._last_lost_at = time.monotonic()
            else:
                await self._recover(replica, draining)
            self._fail_over_all()
            self.on_change()
        self._fail_over(replica, include_isolated=True)

    async def _recover(self, replica: Replica, draining: asyncio.Future[Any]) -> None:
        """Waits for a lost replica: without a time limit, as long as another is up."""
        lost_at, limit = time.monotonic(), self._config.parallel.recovery_timeout
        reconnecting = asyncio.create_task(self._reconnect(replica))
        try:
            while not (reconnecting.done() or draining.done()):
                await first_of(reconnecting, draining, seconds=_POLL_SECONDS)
                if not self._up and time.monotonic() - self._last_lost_at > limit:
                    raise recovery_timeout_error(self._config)
                if not replica.is_up and time.monotonic() - lost_at > limit:
                    self._fail_over(replica, include_isolated=True)
            if reconnecting.done():
                reconnecting.result()
                metrics.RESTARTS.labels("shards").inc()
                seconds = time.monotonic() - lost_at
                log.info("%sthe shards are back after %.1f s", replica.shards.label, seconds)
        finally:
            reconnecting.cancel()

    async def _reconnect(self, replica: Replica) -> None:
        while True:
            try:
                return await replica.reconnect(self._restore_adapters_on)
            except ModelMismatchError as error:
                if not self._up:
                    raise
                log.error("%s, and get no requests", error.message)
                await asyncio.sleep(_MISMATCH_RETRY_SECONDS)

    def _fail_over_all(self) -> None:
        for replica in self._replicas:
            if not replica.is_up:
                self._fail_over(replica, include_isolated=False)

    def _fail_over(self, replica: Replica, *, include_isolated: bool) -> None:
        if not self._up:
            return
        for request in replica.scheduler.take_for_failover(include_isolated=include_isolated):
            metrics.MOVED.inc()
            self._submit(request)

    def _submit(self, request: Request, replica: Replica | None = None) -> None:
        if replica is None:
            candidates = {replica.scheduler: replica for replica in self._up or self._replicas}
            replica = candidates[self._balancer.choose(request, list(candidates))]
        self._replica_of[request] = replica
        replica.step_loop.submit(request)

    def _is_sending(self, adapter: str) -> bool:
        return any(replica.step_loop.is_sending(adapter) for replica in self._replicas)

    async def _restore_adapters_on(self, shards: ShardClient) -> None:
        await self.adapters.restore(shards.set_adapters)

    async def _set_adapters(self, wanted: Sequence[pb.Adapter]) -> list[pb.Adapter]:
        """One by one, so the first pins a new source's revision. Lost ones catch up later."""
        found, has_reached = list(wanted), False
        for replica in self._up:
            with suppress(ShardLostError):
                found, has_reached = await replica.shards.set_adapters(found), True
        if not has_reached:
            raise ShardLostError("no replica is up")
        return found


def _have_same_prompt(one: Request, other: Request) -> bool:
    return one.tokens == other.tokens and one.cache_scope == other.cache_scope


def _requests(message: EngineRequest, sinks: Iterator[OutputSink]) -> Iterator[Request]:
    """One for each choice."""
    for index, prompt in enumerate(message.prompts):
        first = Request(
            pack(prompt.decoder_ids),
            len(prompt.decoder_ids) + prompt.max_new_tokens,
            prompt.samplings[0],
            next(sinks),
            cache_scope=message.cache_scope,
            priority=message.priority,
            group=message.group,
            score_prompt=message.score_prompt,
            traceparent="" if index else message.traceparent,
            media=prompt.media,
            encoder_input=prompt.encoder_input,
            sequences=prompt.sequences,
            unpooled_tokens=prompt.unpooled_tokens,
            message_ends=prompt.message_ends,
        )
        yield first
        for sampling in prompt.samplings[1:]:
            yield first.fork(sampling, next(sinks))
