"""The engine's interface: `GenerateRequest`s in, `RequestOutput`s out, with no HTTP."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from functools import partial
from pathlib import Path
from typing import Self

from outrider_router.engine.builder import EngineBuilder
from outrider_router.engine.client import EngineClient, EngineInfo, ModelLocation
from outrider_router.engine.pooling_output import PoolingCollector, PoolingOutput
from outrider_router.engine.pooling_telemetry import observe_pooling
from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.engine.request_output import (
    CompletionOutput,
    OutputQueue,
    PromptLogprobs,
    RequestOutput,
)
from outrider_router.engine.request_telemetry import observe_request
from outrider_router.errors import SHUTTING_DOWN, InvalidRequestError, UnavailableError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.inputs.generation_rules import GenerationRules
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.pooling.images import with_decoded_images
from outrider_router.inputs.pooling.request import PoolingRequest
from outrider_router.inputs.pooling.validation import is_quick_to_tokenize, validate_pooling
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.thread_pool import TieredThreadPool
from outrider_router.inputs.token_cache import CAPACITY_BYTES, TokenCache
from outrider_router.inputs.validation import EngineRequest, is_quick_to_validate, validate
from outrider_router.outputs.detokenizer import Detokenizer
from outrider_router.shard_client.client import ShardClient
from outrider_router.shard_client.limits import caches_prefixes
from outrider_router.telemetry import metrics
from outrider_router.telemetry.request_context import current_request_context
from outrider_router.telemetry.spans import Trace
from outrider_runtime.config import OutriderConfig

# What is repeated for each choice takes the router's memory.
MAX_PROMPT_LOGPROBS = 1 << 23
MAX_SAMPLING_BYTES = 16 << 20


class AsyncEngine:
    """Tokenizes requests, runs them on the replicas, and detokenizes their outputs.

    engine = await AsyncEngine.from_config(config, ModelLocation(folder, name), shards)
    output = await engine.complete(GenerateRequest(["Hello"], pb.Sampling(), max_new_tokens=8))
    await engine.shutdown()
    """

    def __init__(
        self,
        builder: EngineBuilder,
        client: EngineClient,
        engine_info: EngineInfo,
        request_limiter: RequestLimiter,
    ) -> None:
        """Starts the `client`, on the running event loop."""
        config, (self.info, _, self.limits) = builder.config, engine_info
        metrics.fit_buckets(self.limits)
        self.client = client
        self.tokenizer = builder.tokenizer
        if self.info.pooling.lower_case:
            self.tokenizer.use_lower_case()
        is_caching = caches_prefixes(config, self.info)
        cache_bytes = CAPACITY_BYTES * config.budget_scale // max(config.worker_count, 1)
        self._token_cache = TokenCache(self.tokenizer, cache_bytes) if is_caching else None
        self._vision = builder.multimodal_processor(self.info)
        self.modalities = list(self._vision.layouts) if self._vision else []
        reason = self.info.no_vision_reason if config.multimodal.max_images else "--max-images is 0"
        self.chat_template = builder.chat_template(self._vision, reason)
        vocabulary, compiles = engine_info.grammar_vocabulary, not client.checks_grammars
        self.grammars = GrammarChecker(vocabulary, client.prepare_grammar, compiles=compiles)
        self.count_request = request_limiter.count_request
        self.run_in_thread = TieredThreadPool(config.request.validation_workers).run
        self._generation_rules = None
        if self.limits.is_encoder_decoder and config.model.generation_config == "auto":
            folder = builder.model.folder
            self._generation_rules = GenerationRules.read(folder, self.limits.vocab_size)
        self.shutdown_reason: str | None = None
        self._output_queues: set[OutputQueue | PoolingCollector] = set()
        self._draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.core_task = asyncio.create_task(self._run())  # ends if the model is lost for good

    @classmethod
    async def from_config(
        cls,
        config: OutriderConfig,
        model: ModelLocation,
        shards: Sequence[ShardClient],
        *,
        memory_file: Path | None = None,
    ) -> Self:
        """A running engine that schedules in this process. `shards` has a client per replica."""
        builder = await asyncio.to_thread(EngineBuilder, config, model)
        replica_pool, engine_info = await builder.connect(shards, memory_file)
        return cls(builder, replica_pool, engine_info, RequestLimiter(config.request_cap))

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[RequestOutput]:
        """Tokens arrive in the output's queue. Leaving the block aborts what still runs."""
        if self.info.HasField("pooling"):
            raise InvalidRequestError("this model pools its inputs, and generates no text")
        received_at = time.perf_counter()
        context = current_request_context()
        async with AsyncExitStack() as stack:
            stack.enter_context(self.count_request(len(request.prompts) * request.choices))
            _check_sampling_size(request)
            message = await self._validate(request, context.trace, stack)
            _check_prompt_logprob_count(request, message)
            if self.shutdown_reason is not None:
                raise UnavailableError(self.shutdown_reason)
            output_queue = OutputQueue()
            completions = list(self._completions(request, message, output_queue))
            output = RequestOutput(completions, output_queue, received_at)
            message.adapter = self.client.adapters.name_for(request.model, request.adapter_id)
            message.group = (os.getpid(), id(context))
            message.traceparent = stack.enter_context(
                observe_request(context, request, output, message.adapter)
            )
            stack.enter_context(self.client.running(message, completions, output_queue.abort))
            self._output_queues.add(output_queue)
            stack.callback(self._output_queues.remove, output_queue)
            yield output

    async def complete(self, request: GenerateRequest) -> RequestOutput:
        """As `generate`, but it waits for the end."""
        async with self.generate(request) as output:
            while not output.finished:
                await output.output_queue.take()
        return output

    async def pool(self, request: PoolingRequest) -> PoolingOutput:
        """A vector for each input: an embedding, or a classifier's scores. Cancel it to abort."""
        if not self.info.HasField("pooling"):
            raise InvalidRequestError("this model generates text, and does not pool its inputs")
        received_at, context, info = (
            time.perf_counter(),
            current_request_context(),
            self.info.pooling,
        )
        with ExitStack() as stack:
            stack.enter_context(self.count_request())
            with context.trace.span("validate") as parent, context.trace.span("tokenize", parent):
                request = await with_decoded_images(request, self._vision, self.run_in_thread)
                work = partial(validate_pooling, request, self.tokenizer, info, self.limits)
                is_quick = is_quick_to_tokenize(request, info)
                tokenized = (
                    work() if is_quick else await self.run_in_thread(work, request.characters)
                )
            if self.shutdown_reason is not None:
                raise UnavailableError(self.shutdown_reason)
            collector = PoolingCollector(tokenized, info.output_size, received_at)
            message = tokenized.message
            message.adapter = self.client.adapters.name_for(request.model, request.adapter_id)
            message.group = (os.getpid(), id(context))
            message.traceparent = stack.enter_context(
                observe_pooling(context, request, collector, message.adapter)
            )
            stack.enter_context(self.client.running(message, collector.sinks(), collector.abort))
            self._output_queues.add(collector)
            stack.callback(self._output_queues.remove, collector)
            return await collector.result(request, info)

    def expand_media(
        self, prompts: Sequence[Prompt]
    ) -> AbstractAsyncContextManager[Sequence[Prompt | MultimodalPrompt]]:
        """With their media written out as tokens."""
        if self._vision is None:
            return nullcontext(prompts)
        return self._vision.expand_media(prompts, self.run_in_thread)

    def drain(self, seconds: float) -> None:
        """Open requests get this long to finish. Shards that are lost now are not waited for."""
        self._draining.set_result(None)
        asyncio.get_running_loop().call_later(seconds, self._abort_all, SHUTTING_DOWN)

    async def shutdown(self) -> None:
        """Fails the open requests and any later ones, and stops the engine. The shards live on."""
        self._abort_all(SHUTTING_DOWN)
        self.core_task.cancel()
        await asyncio.wait([self.core_task])
        await self.client.close()
        await self.grammars.close()

    async def _run(self) -> None:
        try:
            await self.client.run(self._draining)
        finally:
            self._abort_all("the server has lost its model")

    def _abort_all(self, reason: str) -> None:
        self.shutdown_reason = self.shutdown_reason or reason
        for output_queue in self._output_queues:
            output_queue.abort(UnavailableError(reason))

    async def _validate(
        self, request: GenerateRequest, trace: Trace, stack: AsyncExitStack
    ) -> EngineRequest:
        with trace.span("validate") as parent:
            prompts = await stack.enter_async_context(self.expand_media(request.prompts))
            with trace.span("tokenize", parent):
                work = partial(
                    validate, request, prompts, self.tokenizer, self.limits, self._token_cache
                )
                if is_quick_to_validate(request):
                    message = work()
                else:
                    message = await self.run_in_thread(work, request.characters)
            if self._generation_rules:
                self._generation_rules.add_to(message, request)
            if request.sampling.grammar:
                with trace.span("compile_grammar", parent):
                    await self.grammars.check(request.sampling.grammar)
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
            self.tokenizer.vocabulary,
            min_tokens=request.sampling.min_tokens,
            max_tokens=max_tokens,
            eos_ids=end_ids,
            stops=request.stops,
            keep_stop=request.keep_stop,
            parser=request.new_parser() if request.new_parser else None,
            repetition=request.repetition,
            visible_ids=request.visible_ids,
            starts_a_text=self.limits.is_encoder_decoder,
            forces_eos=bool(self._generation_rules and self._generation_rules.forces_eos),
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
