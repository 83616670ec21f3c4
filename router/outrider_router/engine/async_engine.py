"""Takes a request through validation to the back end, and sees that it ends."""

import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
)
from functools import partial
from typing import TYPE_CHECKING

from outrider_router.engine.client import EngineClient
from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.engine.request_output import (
    CompletionOutput,
    OutputQueue,
    PromptLogprobs,
    RequestOutput,
)
from outrider_router.engine.request_telemetry import observe_request
from outrider_router.errors import InvalidRequestError, UnavailableError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.thread_pool import TieredThreadPool
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import EngineRequest, validate
from outrider_router.outputs.detokenizer import Detokenizer
from outrider_router.shard_client.limits import Limits
from outrider_router.telemetry.request_context import current_request_context
from outrider_router.telemetry.spans import Trace

if TYPE_CHECKING:
    from outrider_router.inputs.media.processor import MultimodalProcessor

# What is repeated for each choice takes the router's memory.
MAX_PROMPT_LOGPROBS = 1 << 23
MAX_SAMPLING_BYTES = 16 << 20


class AsyncEngine:
    def __init__(
        self,
        client: EngineClient,
        tokenizer: ModelTokenizer,
        grammars: GrammarChecker,
        request_limiter: RequestLimiter,
        limits: Limits,
        thread_count: int,
        vision: "MultimodalProcessor | None" = None,
    ) -> None:
        self.closed_because: str | None = None
        self.counted = request_limiter.counted
        self.in_thread = TieredThreadPool(thread_count).run
        self._client = client
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._limits = limits
        self._vision = vision
        self._output_queues: set[OutputQueue] = set()

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[RequestOutput]:
        """Leaving the block, in whatever way, stops the work and frees the pages."""
        received_at = time.perf_counter()
        context = current_request_context()
        async with AsyncExitStack() as stack:
            stack.enter_context(self.counted(len(request.prompts) * request.choices))
            _check_sampling_size(request)
            message = await self._validate(request, context.trace, stack)
            _check_prompt_logprob_count(request, message)
            if self.closed_because is not None:
                raise UnavailableError(self.closed_because)
            output_queue = OutputQueue()
            completions = list(self._completions(request, message, output_queue))
            output = RequestOutput(completions, output_queue, received_at)
            message.adapter = self._client.adapters.name_for(request.model, request.adapter_id)
            message.group = (os.getpid(), id(context))
            message.traceparent = stack.enter_context(
                observe_request(context, request, output, message.adapter)
            )
            stack.enter_context(self._client.running(message, completions, output_queue.abort))
            self._output_queues.add(output_queue)
            stack.callback(self._output_queues.remove, output_queue)
            yield output

    async def complete(self, request: GenerateRequest) -> RequestOutput:
        async with self.generate(request) as output:
            while not output.finished:
                await output.output_queue.take()
        return output

    def multimodal_prompts(
        self, prompts: Sequence[Prompt]
    ) -> AbstractAsyncContextManager[Sequence[Prompt | MultimodalPrompt]]:
        """With their images written out as tokens."""
        if self._vision is None:
            return nullcontext(prompts)
        return self._vision.expand_images(prompts, self.in_thread)

    def close(self, reason: str) -> None:
        """Fail every open request, and those to come."""
        self.closed_because = reason
        for output_queue in self._output_queues:
            output_queue.abort(UnavailableError(reason))

    async def _validate(
        self, request: GenerateRequest, trace: Trace, stack: AsyncExitStack
    ) -> EngineRequest:
        with trace.span("validate") as parent:
            prompts = await stack.enter_async_context(self.multimodal_prompts(request.prompts))
            with trace.span("tokenize", parent):
                work = partial(validate, request, prompts, self._tokenizer, self._limits)
                message = await self.in_thread(work, request.characters)
            if request.sampling.grammar:
                with trace.span("compile_grammar", parent):
                    await self._grammars.check(request.sampling.grammar)
        return message

    def _completions(
        self, request: GenerateRequest, message: EngineRequest, output_queue: OutputQueue
    ) -> Iterator[CompletionOutput]:
        for number, prompt in enumerate(message.prompts):
            first = number * request.choices
            logprobs = PromptLogprobs(first, output_queue) if request.score_prompt else None
            for index, sampling in enumerate(prompt.samplings, first):
                detokenizer = self._detokenizer(request, prompt.max_new_tokens, message.end_ids)
                yield CompletionOutput(index, prompt, sampling, detokenizer, output_queue, logprobs)

    def _detokenizer(
        self, request: GenerateRequest, max_tokens: int, end_ids: frozenset[int]
    ) -> Detokenizer:
        return Detokenizer(
            self._tokenizer.vocabulary,
            min_tokens=request.sampling.min_tokens,
            max_tokens=max_tokens,
            eos_ids=end_ids,
            stops=request.stops,
            keep_stop=request.keep_stop,
            call_splitter=request.new_call_splitter(),
            repetition=request.repetition,
            visible_ids=request.visible_ids,
            starts_a_text=self._limits.is_encoder_decoder,
        )


def _check_sampling_size(request: GenerateRequest) -> None:
    outputs = len(request.prompts) * request.choices
    if outputs > 1 and outputs * (size := request.sampling.ByteSize()) > MAX_SAMPLING_BYTES:
        raise InvalidRequestError(
            f"each of the {outputs} outputs has {size} bytes of grammar, logit_bias and other "
            f"sampling fields; the limit is {MAX_SAMPLING_BYTES} in all"
        )


def _check_prompt_logprob_count(request: GenerateRequest, message: EngineRequest) -> None:
    if not request.score_prompt:
        return
    tokens = sum(len(prompt.prompt_ids) for prompt in message.prompts)
    count = tokens * request.choices * (1 + request.sampling.top_logprobs)
    if count > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"the request asks for {count} prompt logprobs over all its choices, top tokens "
            f"included; the limit is {MAX_PROMPT_LOGPROBS}"
        )
