"""The scheduling process's side of one worker's link."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Set
from contextlib import ExitStack
from functools import partial

from outrider_proto import generate_pb2 as pb
from outrider_router.backend import Order
from outrider_router.errors import RequestError
from outrider_router.fleet import Fleet
from outrider_router.scheduling.request import Request
from outrider_router.workers.link import Link


class _RemoteSink:
    def __init__(self, link: Link, number: int, end_ids: Set[int]) -> None:
        self._send = link.send
        self._number = number
        self._end_ids = end_ids

    def accept(self, token_id: int, logprob: float) -> bool:
        """Only the worker sees a stop string, and then it cancels."""
        self._send("accept", self._number, token_id, logprob)
        return token_id not in self._end_ids

    def begin(self, cached_tokens: int) -> None:
        self._send("tell_sink", self._number, "begin", cached_tokens)

    def annotate(self, notes: pb.RowNotes) -> None:
        self._send("tell_sink", self._number, "annotate", notes)

    def note_drafts(self, drafted: int, accepted: int) -> None:
        self._send("tell_sink", self._number, "note_drafts", drafted, accepted)

    def fail(self, reason: str) -> None:
        self._send("tell_sink", self._number, "fail", reason)

    def refuse(self, reason: str) -> None:
        self._send("tell_sink", self._number, "refuse", reason)


class Desk:
    """The worker calls its methods, and only after it has been given the fleet's facts."""

    fleet: Fleet

    def __init__(self, end: socket.socket, exposition: Callable[[bool], Awaitable[bytes]]) -> None:
        self.link = Link(end, self)
        self.ready = asyncio.Event()
        self.exposition = exposition
        self._orders: dict[int, ExitStack] = {}
        self._requests: dict[int, Request] = {}

    def note_ready(self) -> None:
        self.ready.set()

    def start(self, first: int, order: Order) -> None:
        numbered = list(enumerate(order.choices, first))
        sinks = [_RemoteSink(self.link, number, choice.end_ids) for number, choice in numbered]
        abort = partial(self.link.send, "abort", first)
        held = self._orders[first] = ExitStack()
        try:
            requests = held.enter_context(self.fleet.running(order, sinks, abort))
        except RequestError as error:  # its adapter has just been unloaded
            return abort(error)
        for number, request in enumerate(requests, first):
            self._requests[number] = request
            held.callback(self._requests.pop, number)
        return None

    def cancel(self, number: int) -> None:
        self.fleet.cancel(self._requests[number])

    def end(self, first: int) -> None:
        self._orders.pop(first).close()

    async def prepare_grammar(self, grammar: str) -> None:
        await self.fleet.prepare_grammar(grammar)

    async def profile(self, seconds: float) -> list[str]:
        return await self.fleet.profile(seconds)

    async def load_adapter(self, name: str, source: str, may_replace: bool) -> None:
        await self.fleet.adapters.load(name, source, may_replace)
        self.fleet.on_change()

    async def unload_adapter(self, name: str) -> None:
        await self.fleet.adapters.unload(name)
        self.fleet.on_change()
