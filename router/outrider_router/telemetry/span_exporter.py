"""Passes finished spans to the process that exports them, and keeps that process alive."""

import asyncio
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from outrider_router.telemetry.content import (
    MAX_ATTRIBUTE_BYTES,
    TRUNCATED,
    Content,
    content_attributes,
)
from outrider_router.telemetry.records import SpanTree
from outrider_runtime.config import ObservabilityConfig, to_json
from outrider_runtime.errors import StartupError
from outrider_runtime.tracing import otlp_protocol

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

_MAX_UNSENT_BYTES = 16 << 20
_MAX_UNSENT_CONTENT_BYTES = 64 << 20  # beyond this, spans go without their content
_SECONDS_TO_FLUSH = 3
_SECONDS_BEFORE_RESTART = 1

log = logging.getLogger(__name__)


class SpanExporter:
    """It drops spans rather than make a request wait. Without tracing, it does nothing."""

    def __init__(self, settings: ObservabilityConfig) -> None:
        self.sampler = _sampler() if otlp_protocol(settings) else None
        self._settings = settings
        self._process: Process | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._is_dropping = False
        self._max_unsent = _MAX_UNSENT_BYTES + settings.trace_content * _MAX_UNSENT_CONTENT_BYTES
        self._max_attribute_bytes = _max_attribute_bytes() if self.sampler else 0
        self._content_thread = ThreadPoolExecutor(1, "trace_content")
        self._adding_content: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        if self.sampler is not None:
            process = await self._start()
            assert process.stdout is not None
            if (answer := await process.stdout.readline()) != b"\n":
                raise StartupError(answer.decode() or "the exporter of spans has not started")
            self._keeping = asyncio.create_task(self._keep(process))

    def send(self, tree: SpanTree, content: Callable[[], Content] | None) -> None:
        """`content` is for the root span. It grows with the request, so a thread writes it."""
        if content is None:
            self._write(tree)
        else:
            task = asyncio.create_task(self._send_with_content(tree, content))
            self._adding_content.add(task)
            task.add_done_callback(self._adding_content.discard)

    async def _send_with_content(self, tree: SpanTree, content: Callable[[], Content]) -> None:
        attributes = {TRUNCATED: True}
        try:
            written = await asyncio.get_running_loop().run_in_executor(
                self._content_thread,
                lambda: content_attributes(content(), self._max_attribute_bytes),
            )
            if self._unsent_bytes() < _MAX_UNSENT_CONTENT_BYTES:
                attributes = written
        finally:
            tree.spans[0].attributes |= attributes
            self._write(tree)

    def _unsent_bytes(self) -> int:
        stdin = self._process.stdin if self._process else None
        return stdin.transport.get_write_buffer_size() if stdin else 0

    def _write(self, tree: SpanTree) -> None:
        stdin = self._process.stdin if self._process else None
        if stdin is None or stdin.is_closing():
            return
        was_dropping = self._is_dropping
        self._is_dropping = self._unsent_bytes() > (0 if was_dropping else self._max_unsent)
        if not self._is_dropping:
            stdin.write(msgspec.json.encode(tree) + b"\n")
        elif not was_dropping:
            log.warning("dropping spans until their exporter has caught up; sample fewer")

    async def close(self) -> None:
        if self._adding_content:
            await asyncio.wait(self._adding_content, timeout=_SECONDS_TO_FLUSH)
        if self._keeping is not None:
            self._keeping.cancel()
        if (process := self._process) is not None and process.stdin is not None:
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _SECONDS_TO_FLUSH)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    process.kill()

    async def _start(self) -> Process:
        command = (sys.executable, "-P", "-m", "outrider_router.telemetry.exporter_process")
        self._process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        assert self._process.stdin is not None
        self._process.stdin.write(f"{to_json(self._settings)}\n".encode())
        return self._process

    async def _keep(self, process: Process) -> None:
        while True:
            log.warning("the exporter of spans ended with %d; restarting it", await process.wait())
            await asyncio.sleep(_SECONDS_BEFORE_RESTART)
            process = await self._start()


def _max_attribute_bytes() -> int:
    """The SDK would cut JSON that is longer than its OTEL_* limit in the middle of a value."""
    from opentelemetry.sdk.trace import SpanLimits

    return min(SpanLimits().max_span_attribute_length or MAX_ATTRIBUTE_BYTES, MAX_ATTRIBUTE_BYTES)


def _sampler() -> "Sampler":
    """The one that OTEL_TRACES_SAMPLER names."""
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    try:
        return TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
    except ValueError as error:
        raise StartupError(f"an OTEL_* variable is not valid: {error}") from error
