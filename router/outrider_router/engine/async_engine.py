"""Takes a query through validation to the back end, and sees that it ends."""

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

from outrider_router.engine.client import EngineClient, EngineRequest
from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.engine.request_output import (
    CompletionOutput,
    OutputQueue,
    PromptScores,
    RequestOutput,
)
from outrider_router.errors import InvalidRequestError, UnavailableError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.thread_pool import TieredThreadPool
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import Choice, validate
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
    async def generate(self, query: GenerateRequest) -> AsyncIterator[RequestOutput]:
        """Leaving the block, in whatever way, stops the work and frees the pages."""
        received_at = time.perf_counter()
        request_context = current_request_context()
        async with AsyncExitStack() as held:
            held.enter_context(self.counted(len(query.prompts) * query.choices))
            _check_sampling_size(query)
            choices = await self._validate(query, request_context.trace, held)
            _check_score_count(query, choices)
            if self.closed_because is not None:
                raise UnavailableError(self.closed_because)
            output_queue = OutputQueue()
            generations = list(self._generations(query, choices, output_queue))
            answer = RequestOutput(generations, output_queue, received_at)
            adapter = self._client.adapters.name_for(query.model, query.adapter_id)
            traceparent = held.enter_context(request_context.scheduling(query, answer, adapter))
            group = (os.getpid(), id(request_context))
            order = EngineRequest(
                choices,
                query.choices,
                group,
                adapter,
                query.priority,
                query.score_prompt,
                traceparent,
            )
            held.enter_context(self._client.running(order, generations, output_queue.abort))
            self._output_queues.add(output_queue)
            held.callback(self._output_queues.remove, output_queue)
            yield answer

    async def complete(self, query: GenerateRequest) -> RequestOutput:
        async with self.generate(query) as answer:
            while not answer.finished:
                await answer.output_queue.take()
        return answer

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
        self, query: GenerateRequest, trace: Trace, held: AsyncExitStack
    ) -> list[Choice]:
        with trace.span("validate") as parent:
            prompts = await held.enter_async_context(self.multimodal_prompts(query.prompts))
            with trace.span("tokenize", parent):
                work = partial(validate, query, prompts, self._tokenizer, self._limits)
                choices = await self.in_thread(work, query.characters)
            if query.sampling.grammar:
                with trace.span("compile_grammar", parent):
                    await self._grammars.check(query.sampling.grammar)
        return choices

    def _generations(
        self, query: GenerateRequest, choices: list[Choice], output_queue: OutputQueue
    ) -> Iterator[CompletionOutput]:
        for first in range(0, len(choices), query.choices):
            scores = PromptScores(first, output_queue) if query.score_prompt else None
            for index, choice in enumerate(choices[first : first + query.choices], first):
                yield CompletionOutput(
                    index, choice, self._output(query, choice), output_queue, scores
                )

    def _output(self, query: GenerateRequest, choice: Choice) -> Detokenizer:
        return Detokenizer(
            self._tokenizer.vocabulary,
            min_tokens=query.sampling.min_tokens,
            max_tokens=choice.max_new_tokens,
            eos_ids=choice.end_ids,
            stops=query.stops,
            keep_stop=query.keep_stop,
            call_splitter=query.new_call_splitter(),
            repetition=query.repetition,
            visible_ids=query.visible_ids,
            starts_a_text=self._limits.is_encoder_decoder,
        )


def _check_sampling_size(query: GenerateRequest) -> None:
    outputs = len(query.prompts) * query.choices
    if outputs > 1 and outputs * (size := query.sampling.ByteSize()) > MAX_SAMPLING_BYTES:
        raise InvalidRequestError(
            f"each of the {outputs} outputs has {size} bytes of grammar, logit_bias and other "
            f"sampling fields; the limit is {MAX_SAMPLING_BYTES} in all"
        )


def _check_score_count(query: GenerateRequest, choices: list[Choice]) -> None:
    if not query.score_prompt:
        return
    count = sum(len(choice.prompt_ids) for choice in choices) * (1 + query.sampling.top_logprobs)
    if count > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"the request asks for {count} prompt logprobs over all its choices, top tokens "
            f"included; the limit is {MAX_PROMPT_LOGPROBS}"
        )
