"""Gets shards ready for steps: at the start, and again whenever they have been lost."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.manager import KVCacheManager
from outrider_router.scheduler.batch_limits import ShardTraits
from outrider_router.shard_client.client import ShardClient, ShardLostError
from outrider_router.shard_client.compatibility import difference
from outrider_router.shard_client.limits import caches_prefixes
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.tasks import all_of

RequestFactory = Callable[[pb.InfoResponse], pb.WarmupRequest]

_RETRY_SECONDS = 0.04
_SECONDS_BETWEEN_NOTES = 30
_SECONDS_FOR_THE_OTHERS = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmupResult:
    """What one replica's shards have loaded, and the sizes that their warm-up chose."""

    info: pb.InfoResponse
    request: pb.WarmupRequest
    response: pb.WarmupResponse

    @property
    def traits(self) -> ShardTraits:
        info, request, response = self.info, self.request, self.response
        return ShardTraits(
            max_rows=request.max_rows,
            max_prefill_tokens=response.max_prefill_tokens,
            max_row_tokens=request.max_total_tokens,
            adapter_slots=info.adapter_slots,
            image_cache_tokens=request.image_cache_tokens,
            stage_count=info.stage_count,
            rope_switch=info.rope_switch if info.HasField("rope_switch") else None,
            costs=response.costs if response.HasField("costs") else None,
            draft_costs=response.draft_costs,
            pools=info.HasField("pooling"),
        )

    def new_kv_cache_manager(self, config: OutriderConfig) -> KVCacheManager:
        return KVCacheManager(
            self.info.cache_groups,
            self.response.page_counts,
            self.response.host_page_counts,
            prefix_caching=caches_prefixes(config, self.info),
            shared_pool=self.response.shared_pool if self.response.shared_pool.run_count else None,
        )


async def warm_up(
    shards: ShardClient, make_request: RequestFactory, timeout_seconds: float = math.inf
) -> WarmupResult:
    """It waits for shards that are not there, or that die meanwhile."""
    absent_since = noted_at = time.monotonic()
    while True:
        try:
            info = await shards.connect()
            absent_since = math.inf
            request = make_request(info)
            return WarmupResult(info, request, await shards.warm_up(request))
        except ShardLostError as error:
            absent_since = min(absent_since, now := time.monotonic())
            if now - absent_since > timeout_seconds:
                waited = f"after {timeout_seconds} s (--connect-timeout)"
                raise StartupError(f"{waited}, {error}") from error
            if timeout_seconds < math.inf and now - noted_at > _SECONDS_BETWEEN_NOTES:
                log.info("waiting: %s", error)
                noted_at = now
            await asyncio.sleep(_RETRY_SECONDS)


async def warm_up_first(
    replicas: Sequence[ShardClient], make_request: RequestFactory, config: OutriderConfig
) -> list[WarmupResult]:
    # On a Unix socket, to give up on them is a launcher's part.
    timeout = config.parallel.connect_timeout if config.parallel.shard_addresses else math.inf
    results = await all_of(warm_up(shards, make_request, timeout) for shards in replicas)
    for shards, result in zip(replicas, results, strict=True):
        if what := difference(results[0].info, result.info):
            raise StartupError(f"{shards.label}rank 0 has another {what} than replica 0's")
    return results


async def warm_up_again(
    replicas: Sequence[ShardClient],
    make_request: RequestFactory,
    config: OutriderConfig,
    model: pb.InfoResponse,
) -> list[WarmupResult | None]:
    """For a restarted router. None stands for a replica that is down, or has another `model`."""

    def check_and_make_request(info: pb.InfoResponse) -> pb.WarmupRequest:
        if what := difference(model, info):
            raise StartupError(f"the shards have come back with another {what}")
        return make_request(info)

    tasks = [asyncio.create_task(warm_up(shards, check_and_make_request)) for shards in replicas]
    try:
        for next_done in asyncio.as_completed(tasks, timeout=config.parallel.recovery_timeout):
            with suppress(StartupError):
                await next_done
                break
        else:
            tasks[0].result()
        await asyncio.wait(tasks, timeout=_SECONDS_FOR_THE_OTHERS)
        return [task.result() if task.done() and not task.exception() else None for task in tasks]
    except TimeoutError:
        raise recovery_timeout_error(config) from None
    finally:
        for task in tasks:
            task.cancel()


def recovery_timeout_error(config: OutriderConfig) -> StartupError:
    limit = config.parallel.recovery_timeout
    return StartupError(f"the shards were not back within {limit} s (--recovery-timeout)")
