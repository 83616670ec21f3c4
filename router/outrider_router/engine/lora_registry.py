"""The LoRA adapters by name. The shards hold their weights, and are told of every change."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import (
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    RequestError,
    UnavailableError,
)
from outrider_router.shard_client.client import ShardLostError
from outrider_runtime.errors import StartupError

_SWEEP_SECONDS = 1

_Abort = Callable[[RequestError], None]
_SetAdapters = Callable[[Sequence[pb.Adapter]], Awaitable[Sequence[pb.Adapter]]]

log = logging.getLogger(__name__)


class AdapterNames(ABC):
    """The adapters as any process sees them: their names, and loading and unloading."""

    def __init__(self, model_id: str, info: pb.InfoResponse) -> None:
        self._base_names = (model_id, "tgi", "dummy", "")
        self._has_slots = info.adapter_slots > 0

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    async def load(self, name: str, source: str, may_replace: bool) -> None: ...

    @abstractmethod
    async def unload(self, name: str) -> None: ...

    def name_for(self, model: str | None, adapter_id: str | None = None) -> str | None:
        """None is the base model. On a server without adapters, so is any `model`."""
        if not adapter_id and (model is None or model in self._base_names or not self._has_slots):
            return None
        if (name := adapter_id or model) not in self.names:
            field = "adapter_id" if adapter_id else "model"
            raise NotFoundError(f"{field}: there is no {name!r} here; GET /v1/models lists them")
        return name


class LoRARegistry(AdapterNames):
    """The engine core's adapters. A running request keeps its weights, even once unloaded."""

    def __init__(
        self,
        model_id: str,
        info: pb.InfoResponse,
        set_on_shards: _SetAdapters,
        is_in_flight: Callable[[str], bool],
    ) -> None:
        super().__init__(model_id, info)
        self._can_load = info.loads_adapters
        self._set_on_shards = set_on_shards
        self._is_in_flight = is_in_flight
        self._named = {adapter.name: adapter for adapter in info.adapters if adapter.name}
        self._retired: list[pb.Adapter] = []  # unloaded or replaced, but still in use
        self._users: dict[_Abort, str] = {}  # each one's digest
        self._lock = asyncio.Lock()
        self._sweeping: asyncio.Task[None] | None = None
        if taken := self._named.keys() & self._base_names:
            raise StartupError(f"--lora-adapters: the name {min(taken)!r} means the base model")

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @contextmanager
    def using(self, name: str | None, abort: _Abort) -> Iterator[str]:
        """Gives the digest, which is "" for the base. `abort` must end the requests at once."""
        self._users[abort] = self._named[name].digest if name and self.name_for(name) else ""
        try:
            yield self._users[abort]
        finally:
            del self._users[abort]

    async def load(self, name: str, source: str, may_replace: bool) -> None:
        self._check_allowed()
        async with self._lock:
            if name in self._base_names:
                raise InvalidRequestError(f"the name {name!r} means the base model")
            if name in self._named and not may_replace:
                raise InvalidRequestError(f"{name!r} is loaded; unload it, or set load_inplace")
            try:
                *_, new = await self._set_on_shards([*self._held(), pb.Adapter(source=source)])
            except ShardLostError as error:
                raise UnavailableError("the model is restarting") from error
            if not new.HasField("error"):
                self._retire(name)
                self._named[name] = pb.Adapter(name=name, source=new.source, digest=new.digest)
            await self._sync_shards()
        if new.HasField("error"):
            raise InvalidRequestError(f"cannot load the adapter {name!r}: {new.error}")
        log.info("loaded the adapter %r from %r", name, new.source)

    async def unload(self, name: str) -> None:
        self._check_allowed()
        if name not in self._named:
            raise NotFoundError(f"there is no adapter {name!r}")
        self._retire(name)
        log.info("unloaded the adapter %r", name)
        async with self._lock:
            await self._sync_shards()

    async def restore(self, set_on_replica: _SetAdapters) -> None:
        """For shards that may have restarted, before any step. Raises `ShardLostError`."""
        if not self._has_slots:
            return
        async with self._lock:
            held = self._held()
            replies = zip(held, await set_on_replica(held), strict=True)
            results = [
                (sent.digest, got.error if got.HasField("error") else None) for sent, got in replies
            ]
            kept = {digest for digest, error in results if error is None}
            for digest, error in results:
                if digest not in kept:
                    self._drop_lost(
                        digest, f"the adapter was lost when the model restarted: {error}"
                    )

    def _drop_lost(self, digest: str, reason: str) -> None:
        for name in [name for name, adapter in self._named.items() if adapter.digest == digest]:
            log.warning("%r: %s", name, reason)
            del self._named[name]
        self._retired = [adapter for adapter in self._retired if adapter.digest != digest]
        for abort in [abort for abort, used in self._users.items() if used == digest]:
            abort(UnavailableError(reason))

    def _check_allowed(self) -> None:
        if not self._can_load:
            raise ForbiddenError("adapters are fixed, unless the server has --runtime-adapters")

    def _held(self) -> list[pb.Adapter]:
        self._retired = [adapter for adapter in self._retired if self._is_needed(adapter)]
        return [*self._named.values(), *self._retired]

    def _is_needed(self, adapter: pb.Adapter) -> bool:
        return adapter.digest in self._users.values() or self._is_in_flight(adapter.digest)

    def _retire(self, name: str) -> None:
        if old := self._named.pop(name, None):
            self._retired.append(pb.Adapter(source=old.source, digest=old.digest))
            if self._sweeping is None or self._sweeping.done():
                self._sweeping = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        while self._retired:
            await asyncio.sleep(_SWEEP_SECONDS)
            if not all(map(self._is_needed, self._retired)):
                async with self._lock:
                    await self._sync_shards()

    async def _sync_shards(self) -> None:
        with suppress(ShardLostError):  # `restore` will
            await self._set_on_shards(self._held())
