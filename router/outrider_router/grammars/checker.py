"""Tries each grammar before a shard sees it.

A compile can take very long or overflow the stack, and a thread cannot be stopped, so it is
tried in a process of its own.
"""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError

MAX_COMPILE_SECONDS = 3
MAX_GRAMMAR_CHARS = 2 << 20
_WORKERS = 2  # so that one slow grammar does not hold up the others
_REMEMBERED = 64


class _Worker:
    """Its process starts on first use, and ends by itself when ours does."""

    def __init__(self, vocabulary: pb.GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: Process | None = None

    async def find_error(self, grammar: str) -> str:
        """Empty if there is none."""
        try:
            if self._process is None or self._process.returncode is not None:
                command = (sys.executable, "-P", "-m", "outrider_router.grammars.worker")
                self._process = await asyncio.create_subprocess_exec(
                    *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
                )
                await self._ask(self._vocabulary.SerializeToString())
            async with asyncio.timeout(MAX_COMPILE_SECONDS):
                return await self._ask(grammar.encode())
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _ask(self, message: bytes) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(b"%d\n%b" % (len(message), message))
        if not (line := await self._process.stdout.readline()):
            raise EOFError
        return str(json.loads(line))


class GrammarChecker:
    def __init__(
        self, vocabulary: pb.GrammarVocabulary | None, prepare: Callable[[str], Awaitable[None]]
    ) -> None:
        """`prepare` is called for a grammar that has passed. Without a vocabulary, none does."""
        self._enabled = vocabulary is not None
        self._prepare = prepare
        self._passed: OrderedDict[str, None] = OrderedDict()
        self._idle = asyncio.LifoQueue[_Worker]()
        for _ in range(_WORKERS):
            self._idle.put_nowait(_Worker(vocabulary or pb.GrammarVocabulary()))

    async def check(self, grammar: str) -> None:
        if not self._enabled:
            raise InvalidRequestError("grammars, and so forced tool calls, are off on this server")
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"the grammar is over {MAX_GRAMMAR_CHARS} characters")
        if grammar not in self._passed:
            worker = await self._idle.get()
            try:
                if grammar not in self._passed:  # its twin may have passed meanwhile
                    await self._compile(worker, grammar)
            finally:
                self._idle.put_nowait(worker)
        self._passed[grammar] = None
        self._passed.move_to_end(grammar)
        if len(self._passed) > _REMEMBERED:
            self._passed.popitem(last=False)

    async def close(self) -> None:
        while not self._idle.empty():
            await self._idle.get_nowait().stop()

    async def _compile(self, worker: _Worker, grammar: str) -> None:
        try:
            error = await worker.find_error(grammar)
        except TimeoutError:
            error = f"it takes over {MAX_COMPILE_SECONDS} s to compile"
        except EOFError:
            error = "it is too complex to compile"
        if error:
            raise InvalidRequestError(f"the grammar cannot be used: {error}")
        await self._prepare(grammar)
