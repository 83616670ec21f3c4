"""Tries each grammar before a shard sees it.

A compile can take very long or overflow the stack, and a thread cannot be stopped, so it is
tried in a process of its own.
"""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError, UnavailableError

MAX_COMPILE_SECONDS = 3
MAX_GRAMMAR_CHARS = 2 << 20
_WORKERS = 2  # so that one slow grammar does not hold up the others
_CACHE_SIZE = 64
_ATTEMPTS = 3
_MAX_START_SECONDS = 60
_COMMAND = (sys.executable, "-P", "-m", "outrider_router.inputs.structured_output.worker")
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL}


class _WorkerLostError(Exception):
    """The worker gave no answer. `crashed`: it aborted or overflowed its stack in a compile."""

    def __init__(self, *, crashed: bool = False) -> None:
        self.crashed = crashed


class _Worker:
    """Its process starts on first use, and ends by itself when ours does."""

    def __init__(self, vocabulary: pb.GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: Process | None = None

    async def find_error(self, grammar: str) -> str:
        """Empty if there is none. Only the compile itself can raise `TimeoutError`."""
        try:
            if self._process is None or self._process.returncode is not None:
                await self._start()
            async with asyncio.timeout(MAX_COMPILE_SECONDS):
                return await self._exchange(grammar.encode())
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _start(self) -> None:
        try:
            async with asyncio.timeout(_MAX_START_SECONDS):
                self._process = await asyncio.create_subprocess_exec(
                    *_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
                )
                await self._exchange(self._vocabulary.SerializeToString())
        except (OSError, _WorkerLostError) as error:  # a TimeoutError is an OSError
            raise _WorkerLostError from error

    async def _exchange(self, message: bytes) -> str:
        process = self._process
        assert process and process.stdin and process.stdout
        if not process.stdin.is_closing():  # uvloop raises on a write to a closed pipe
            process.stdin.write(b"%d\n%b" % (len(message), message))
        line = await process.stdout.readline()
        if not line.endswith(b"\n"):
            raise _WorkerLostError(crashed=-await process.wait() in _CRASH_SIGNALS)
        return str(json.loads(line))


class GrammarChecker:
    """Refuses the grammars that do not compile, and remembers those that do."""

    def __init__(
        self,
        vocabulary: pb.GrammarVocabulary | None,
        prepare: Callable[[str], Awaitable[None]],
        *,
        compiles: bool = True,
    ) -> None:
        """`prepare` is called for a grammar that has passed. Without a vocabulary, none does.

        Unless this one `compiles`, it starts no process, and `prepare` must refuse a bad grammar.
        """
        self._compiles = compiles
        self.enabled = vocabulary is not None
        self._prepare = prepare
        self._passed: OrderedDict[str, None] = OrderedDict()
        self._idle = asyncio.LifoQueue[_Worker]()
        for _ in range(_WORKERS):
            self._idle.put_nowait(_Worker(vocabulary or pb.GrammarVocabulary()))

    async def check(self, grammar: str) -> None:
        if not self.enabled:
            raise InvalidRequestError("grammars, and so forced tool calls, are off on this server")
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"the grammar is over {MAX_GRAMMAR_CHARS} characters")
        if grammar not in self._passed:
            worker = await self._idle.get()
            try:
                if grammar not in self._passed:  # an equal one may have passed meanwhile
                    await self._compile(worker, grammar)
            finally:
                self._idle.put_nowait(worker)
        self._passed[grammar] = None
        self._passed.move_to_end(grammar)
        if len(self._passed) > _CACHE_SIZE:
            self._passed.popitem(last=False)

    async def close(self) -> None:
        while not self._idle.empty():
            await self._idle.get_nowait().stop()

    async def _compile(self, worker: _Worker, grammar: str) -> None:
        if self._compiles and (error := await _find_error(worker, grammar)):
            raise InvalidRequestError(f"the grammar cannot be used: {error}")
        await self._prepare(grammar)


async def _find_error(worker: _Worker, grammar: str) -> str:
    """A worker may die of any signal, so a grammar is blamed only if it crashes two."""
    crashes = 0
    for _ in range(_ATTEMPTS):
        try:
            return await worker.find_error(grammar)
        except TimeoutError:
            return f"it takes over {MAX_COMPILE_SECONDS} s to compile"
        except _WorkerLostError as lost:
            crashes += lost.crashed
            if crashes == 2:
                return "it is too complex to compile"
    raise UnavailableError("the process that compiles grammars was stopped, or cannot start")
