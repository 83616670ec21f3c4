"""What a caller of `AsyncEngine.pool` gets, and how it is put together from the steps' results."""

import asyncio
import math
import time
from copy import copy
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.pooling_activations import Floats, activate
from outrider_router.errors import EngineError, RequestError
from outrider_router.inputs.pooling.request import PoolingRequest
from outrider_router.inputs.pooling.validation import PoolingMessage
from outrider_router.scheduler.core_output import EngineCoreOutput

_NOT_FINITE = "the model's output is not finite; a wider --dtype may help"


class PoolingOutput(NamedTuple):
    """A vector for each input of a `PoolingRequest`, in their order."""

    values: Floats  # [inputs, PoolingInfo.output_size], finite float32
    token_counts: list[int]  # after truncation, with the prompt and the special tokens
    cached_tokens: int = 0  # of all of them


class PoolingCollector:
    """Gathers a request's vectors, which come in any order. `sinks` are for its prompts."""

    def __init__(self, tokenized: PoolingMessage, output_size: int, received_at: float) -> None:
        self.token_counts = tokenized.token_counts
        self.received_at, self.queued_at = received_at, time.perf_counter()
        self.scheduled_at = self.finished_at = math.inf
        self.scheduled_tokens = self.cached_tokens = 0
        prompts = tokenized.message.prompts
        sizes = (len(one.sequences.lengths) // 4 if one.sequences else 1 for one in prompts)
        self._spans = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self._values = np.empty((len(self.token_counts), output_size), np.float32)
        self._pending = len(prompts)
        self._error: RequestError | None = None
        self._done = asyncio.Event()

    def sinks(self) -> "list[_Sink]":
        return [_Sink(self, span) for span in self._spans]

    def put(self, span: slice, output: EngineCoreOutput) -> None:
        if output.error is not None:
            self.abort(EngineError(output.error))
        elif output.cached_tokens is not None:
            self.scheduled_at = min(self.scheduled_at, time.perf_counter())
            self.scheduled_tokens += sum(self.token_counts[span])
            self.cached_tokens += output.cached_tokens
        for extras in output.extras:
            self._values[span].ravel()[:] = np.frombuffer(extras.pooled, "<f4")
            self._pending -= 1
            if not self._pending:
                self.finished_at = time.perf_counter()
                self._done.set()

    def abort(self, error: RequestError) -> None:
        self._error = self._error or error
        self._done.set()

    async def result(self, request: PoolingRequest, info: pb.PoolingInfo) -> PoolingOutput:
        await self._done.wait()
        if self._pending and self._error:
            raise copy(self._error)  # whose traceback would otherwise hold this in a cycle
        if not np.isfinite(self._values).all():
            raise EngineError(_NOT_FINITE)
        activation = info.activation if request.use_activation else info.ACTIVATION_NONE
        if info.task == info.TASK_EMBED and request.normalize is not None:
            activation = info.ACTIVATION_NORMALIZE if request.normalize else info.ACTIVATION_NONE
        values = activate(self._values, activation)
        return PoolingOutput(values, self.token_counts, self.cached_tokens)


class _Sink(NamedTuple):
    collector: PoolingCollector
    span: slice

    def put(self, output: EngineCoreOutput, /) -> None:
        self.collector.put(self.span, output)
