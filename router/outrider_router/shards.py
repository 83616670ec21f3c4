"""The router's connection to its shards."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import grpc

from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardStub
from outrider_proto.process.sockets import CHANNEL_OPTIONS
from outrider_router.errors import InvalidRequestError, StartupError, UnavailableError
from outrider_router.tasks import all_of

_Response = TypeVar("_Response")


class ShardLostError(Exception):
    pass


class Shards:
    """Every rank gets every step. Rank 0's results stand for all."""

    def __init__(self, sockets: Sequence[str]) -> None:
        self._stubs = [
            ShardStub(grpc.aio.insecure_channel(f"unix:{socket}", CHANNEL_OPTIONS))
            for socket in sockets
        ]

    async def info(self) -> pb.InfoResponse:
        """Waits for as long as the shards take to load. Raises `ShardLostError` if one dies."""
        infos: list[pb.InfoResponse] = await _call_all(
            [stub.Info(pb.InfoRequest(), wait_for_ready=True) for stub in self._stubs]
        )
        for rank, info in enumerate(infos):
            if (info.rank, info.world_size) != (rank, len(infos)):
                raise StartupError(
                    f"shard socket {rank} of {len(infos)} leads to "
                    f"rank {info.rank} of {info.world_size}"
                )
        infos[0].epoch = max(info.epoch for info in infos)
        return infos[0]

    async def warm_up(self, request: pb.WarmupRequest) -> pb.WarmupResponse:
        responses: list[pb.WarmupResponse] = await _call_all(
            [stub.Warmup(request, wait_for_ready=True) for stub in self._stubs]
        )
        return responses[0]

    async def prepare_grammar(self, grammar: str) -> None:
        request = pb.PrepareGrammarRequest(grammar=grammar)
        # It only saves a step some time. If a shard is lost, its stream will tell.
        calls = (stub.PrepareGrammar(request) for stub in self._stubs)
        await asyncio.gather(*calls, return_exceptions=True)

    async def set_adapters(self, wanted: Sequence[pb.Adapter]) -> list[pb.Adapter]:
        """Rank 0 goes first, and so fixes what a new source means. Raises `ShardLostError`."""
        found = list(wanted)
        for stubs in filter(None, (self._stubs[:1], self._stubs[1:])):
            places = [place for place, one in enumerate(found) if not one.HasField("error")]
            request = pb.Adapters(adapters=[found[place] for place in places])
            answers: list[pb.Adapters] = await _call_all([s.SetAdapters(request) for s in stubs])
            for answer in answers:
                for place, adapter in zip(places, answer.adapters, strict=True):
                    if not found[place].HasField("error"):
                        found[place] = adapter
        return found

    async def put_image(self, image: pb.Image) -> int:
        """Gives the work that it takes to encode. Raises `ShardLostError`."""
        answers: list[pb.PutImageResponse] = await _call_all(
            [stub.PutImage(image) for stub in self._stubs]
        )
        return answers[0].work

    async def profile(self, seconds: float) -> list[str]:
        """The path of each shard's trace."""
        calls = [stub.Profile(pb.ProfileRequest(seconds=seconds)) for stub in self._stubs]
        try:
            return [response.path for response in await asyncio.gather(*calls)]
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            raise (InvalidRequestError if refused else UnavailableError)(error.details()) from error

    def open_stream(self) -> "StepStream":
        return StepStream(self._stubs)


class StepStream:
    """The steps for one life of the shards."""

    def __init__(self, stubs: Sequence[ShardStub]) -> None:
        self._stubs = stubs
        self._outboxes = [asyncio.Queue[pb.Step | None]() for _ in stubs]

    def send(self, step: pb.Step) -> None:
        for outbox in self._outboxes:
            outbox.put_nowait(step)

    async def run(self, on_result: Callable[[pb.StepResult], None]) -> None:
        """Raises `ShardLostError` when any rank's stream ends."""
        ranks = range(len(self._stubs))
        await all_of(self._stream(rank, on_result) for rank in ranks)

    async def _stream(self, rank: int, on_result: Callable[[pb.StepResult], None]) -> None:
        async def steps() -> AsyncIterator[pb.Step]:
            while (step := await self._outboxes[rank].get()) is not None:
                yield step

        call = self._stubs[rank].Run(steps())
        try:
            async for result in call:
                if rank == 0:
                    on_result(result)
        except grpc.aio.AioRpcError as error:
            raise ShardLostError(f"lost shard {rank}: {error.details()}") from error
        finally:
            call.cancel()
            self._outboxes[rank].put_nowait(None)
        raise ShardLostError(f"shard {rank} closed its stream")


async def _call_all(calls: Sequence[Awaitable[_Response]]) -> list[_Response]:
    try:
        return await all_of(calls)
    except grpc.aio.AioRpcError as error:
        is_lost = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        message = error.details() or error.code().name
        raise (ShardLostError if is_lost else StartupError)(message) from error
