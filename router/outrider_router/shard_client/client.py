"""The router's connection to one replica's shards."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc

from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardStub
from outrider_router.errors import InvalidRequestError, UnavailableError
from outrider_router.shard_client.compatibility import check_ranks
from outrider_runtime.credentials import Credentials
from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import CHANNEL_OPTIONS
from outrider_runtime.tasks import all_of

_Response = TypeVar("_Response")
_Metadata = tuple[tuple[str, str], ...]
_GRAMMAR_SECONDS = 5  # a frozen replica should not hold up the others' requests for long


class ShardLostError(Exception):
    """A shard cannot be reached, or its stream has ended."""


class ShardClient:
    """One replica's gRPC client. Every rank gets every step, and one rank returns the results."""

    def __init__(
        self, locate: Callable[[], Sequence[str]], credentials: Credentials, label: str = ""
    ) -> None:
        """`locate` gives their gRPC targets, which may change when they restart.

        `label` comes before "rank" in messages.
        """
        self.label = label
        self.on_warm_up: Callable[[], None] = lambda: None  # as it begins
        self._locate = locate
        self._credentials = credentials
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._stubs: list[ShardStub] = []  # by rank
        self._tp_size = 1

    async def connect(self) -> pb.InfoResponse:
        """Raises `ShardLostError` while any of them is not there."""
        if not (targets := self._locate()):
            raise ShardLostError(f"{self.label}rank 0 has no address yet")
        self._channels = {one: self._channels.get(one) or self._open(one) for one in targets}
        stubs = [ShardStub(self._channels[target]) for target in targets]
        names = [f"{self.label}rank {rank} at {target}" for rank, target in enumerate(targets)]
        responses = await asyncio.gather(*map(_get_info, stubs, names), return_exceptions=True)
        errors = [response for response in responses if isinstance(response, BaseException)]
        if errors:
            refusals = (error for error in errors if not isinstance(error, ShardLostError))
            raise next(refusals, ShardLostError("; ".join(map(str, errors))))
        infos = [response for response in responses if isinstance(response, pb.InfoResponse)]
        check_ranks(infos, targets, self.label)
        # An elastic torchrun gives its hosts their ranks in any order.
        self._stubs = [stub for _, stub in sorted(zip(infos, stubs, strict=True), key=_rank)]
        info = infos[0]
        info.epoch = max(one.epoch for one in infos)
        self._tp_size = len(infos) // info.stage_count
        return info

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupResponse:
        self.on_warm_up()
        responses: list[pb.WarmupResponse] = await _call_all(
            [stub.Warmup(request) for stub in self._stubs]
        )
        first, *later_stages = responses[:: self._tp_size]
        for stage in later_stages:
            _add_costs(first, stage)
        return first

    async def prepare_grammar(self, grammar: str) -> None:
        request = pb.PrepareGrammarRequest(grammar=grammar)
        last_stage = self._stubs[-self._tp_size :]
        # It only saves a step some time. If a shard is lost, its stream will tell.
        calls = (stub.PrepareGrammar(request, timeout=_GRAMMAR_SECONDS) for stub in last_stage)
        await asyncio.gather(*calls, return_exceptions=True)

    async def set_adapters(self, wanted: Sequence[pb.Adapter]) -> list[pb.Adapter]:
        """Rank 0 goes first, and pins the commit of a new adapter. Raises `ShardLostError`.

        Those that have an error already are passed over.
        """
        found = list(wanted)
        for stubs in filter(None, (self._stubs[:1], self._stubs[1:])):
            indices = [index for index, one in enumerate(found) if not one.HasField("error")]
            request = pb.Adapters(adapters=[found[index] for index in indices])
            responses: list[pb.Adapters] = await _call_all([s.SetAdapters(request) for s in stubs])
            for response in responses:
                for index, adapter in zip(indices, response.adapters, strict=True):
                    if not found[index].HasField("error"):
                        found[index] = adapter
        return found

    async def put_media(self, image: pb.Media) -> int:
        """Returns the cost of encoding it. Raises `ShardLostError`."""
        responses: list[pb.PutMediaResponse] = await _call_all(
            [stub.PutMedia(image) for stub in self._stubs[: self._tp_size]]
        )
        return responses[0].cost

    async def profile(self, seconds: float) -> list[str]:
        """The path of each shard's trace."""
        calls = [stub.Profile(pb.ProfileRequest(seconds=seconds)) for stub in self._stubs]
        try:
            return [response.path for response in await asyncio.gather(*calls)]
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            raise (InvalidRequestError if refused else UnavailableError)(error.details()) from error

    def open_stream(self) -> "StepStream":
        output_rank = len(self._stubs) - self._tp_size
        return StepStream(self._stubs, output_rank, self._credentials.metadata)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    def _open(self, target: str) -> grpc.aio.Channel:
        if target.startswith("unix:"):
            return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        target, tls = f"dns:///{target}", self._credentials.tls
        interceptors = [_SendToken(self._credentials.metadata)]
        if tls is None:
            return grpc.aio.insecure_channel(target, CHANNEL_OPTIONS, None, interceptors)
        mutual = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
        return grpc.aio.secure_channel(target, mutual, CHANNEL_OPTIONS, None, interceptors)


class _SendToken(grpc.aio.UnaryUnaryClientInterceptor):
    """Adds the token to each unary call. gRPC's call credentials would need TLS."""

    def __init__(self, metadata: _Metadata) -> None:
        self._metadata = grpc.aio.Metadata(*metadata)

    async def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await continuation(details._replace(metadata=self._metadata), request)


class StepStream:
    """The stream of steps to every rank, until one of them is lost."""

    def __init__(self, stubs: Sequence[ShardStub], output_rank: int, metadata: _Metadata) -> None:
        self._metadata = metadata  # given directly: an interceptor would wrap every result
        self._stubs = stubs
        self._output_rank = output_rank
        self._queues = [asyncio.Queue[pb.Step | None]() for _ in stubs]

    def send(self, step: pb.Step) -> None:
        for queue in self._queues:
            queue.put_nowait(step)

    async def run(self, on_result: Callable[[pb.StepResult], None]) -> None:
        """Raises `ShardLostError` when any rank's stream ends."""
        ranks = range(len(self._stubs))
        await all_of(self._stream(rank, on_result) for rank in ranks)

    async def _stream(self, rank: int, on_result: Callable[[pb.StepResult], None]) -> None:
        async def steps() -> AsyncIterator[pb.Step]:
            while (step := await self._queues[rank].get()) is not None:
                yield step

        call = self._stubs[rank].Run(steps(), metadata=self._metadata)
        try:
            async for result in call:
                if rank == self._output_rank:
                    on_result(result)
        except grpc.aio.AioRpcError as error:
            raise ShardLostError(f"lost shard {rank}: {error.details()}") from error
        finally:
            call.cancel()
            self._queues[rank].put_nowait(None)
        raise ShardLostError(f"shard {rank} closed its stream")


async def _call_all(calls: Sequence[Awaitable[_Response]]) -> list[_Response]:
    try:
        return await all_of(calls)
    except grpc.aio.AioRpcError as error:
        is_lost = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        message = error.details() or error.code().name
        raise (ShardLostError if is_lost else StartupError)(message) from error


async def _get_info(stub: ShardStub, name: str) -> pb.InfoResponse:
    try:
        info: pb.InfoResponse
        (info,) = await _call_all([stub.Info(pb.InfoRequest())])
    except ShardLostError as error:
        raise ShardLostError(f"{name} cannot be reached ({error})") from error
    except StartupError as error:
        raise StartupError(f"{name} refuses the router: {error.message}") from error
    return info


def _rank(pair: tuple[pb.InfoResponse, ShardStub]) -> int:
    return pair[0].rank


def _add_costs(total: pb.WarmupResponse, stage: pb.WarmupResponse) -> None:
    """A token takes as long as all the stages together."""
    for field, seconds in stage.costs.ListFields():
        if field.name.endswith("seconds"):
            setattr(total.costs, field.name, getattr(total.costs, field.name) + seconds)
    for summed, added in zip(total.draft_costs, stage.draft_costs, strict=True):
        summed.seconds[:] = map(sum, zip(summed.seconds, added.seconds, strict=True))
        summed.host_wait_seconds += added.host_wait_seconds
