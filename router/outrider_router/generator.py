"""Takes a query through validation to the engine, and sees that it ends."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from outrider_router.engine import Engine
from outrider_router.errors import InvalidRequestError, OverloadedError, UnavailableError
from outrider_router.generation import Generation
from outrider_router.limits import Limits
from outrider_router.query import Query
from outrider_router.scheduling.radix import pack
from outrider_router.scheduling.request import Request
from outrider_router.text.output import OutputText
from outrider_router.text.prompts import encode_prompt
from outrider_router.text.tokenizer import ModelTokenizer

TOKENIZER_THREADS = 4


class Generator:
    def __init__(self, engine: Engine, tokenizer: ModelTokenizer, limits: Limits) -> None:
        self.closed_because: str | None = None
        self._engine = engine
        self._tokenizer = tokenizer
        self._limits = limits
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenize")
        self._open_requests = 0
        self._generations: set[Generation] = set()

    @asynccontextmanager
    async def generate(self, query: Query) -> AsyncIterator[Generation]:
        """Leaving the block, in whatever way, stops the work and frees the request's pages."""
        if self._open_requests >= self._limits.max_concurrent_requests:
            raise OverloadedError(
                f"the server is at its limit of {self._limits.max_concurrent_requests} requests"
            )
        self._open_requests += 1
        try:
            generation, request = self._prepare(query, await self._encode(query))
            if self.closed_because is not None:
                raise UnavailableError(self.closed_because)
            self._generations.add(generation)
            self._engine.submit(request)
            try:
                yield generation
            finally:
                self._engine.cancel(request)
                self._generations.remove(generation)
        finally:
            self._open_requests -= 1

    def close(self, reason: str) -> None:
        """Fail every open request, and those to come."""
        self.closed_because = reason
        for generation in self._generations:
            generation.abort(UnavailableError(reason))

    async def _encode(self, query: Query) -> list[int]:
        encode = partial(
            encode_prompt,
            query.prompt,
            self._tokenizer,
            vocab_size=self._limits.vocab_size,
            max_tokens=self._limits.max_input_tokens,
        )
        return await asyncio.get_running_loop().run_in_executor(self._threads, encode)

    def _prepare(self, query: Query, prompt: list[int]) -> tuple[Generation, Request]:
        room = self._limits.max_total_tokens - len(prompt)
        if query.required_new_tokens > room:
            raise InvalidRequestError(
                f"the prompt's {len(prompt)} tokens and {query.max_new_tokens} new ones exceed "
                f"the limit of {self._limits.max_total_tokens} tokens in total"
            )
        max_new_tokens = min(query.max_new_tokens or room, room)
        output = OutputText(
            self._tokenizer.vocabulary,
            max_tokens=max_new_tokens,
            eos_ids=frozenset() if query.ignore_eos else self._tokenizer.eos_ids,
            stops=query.stops,
            keep_stop=query.keep_stop,
        )
        generation = Generation(output, len(prompt), max_new_tokens)
        total_tokens = len(prompt) + max_new_tokens
        return generation, Request(pack(prompt), total_tokens, query.sampling, generation)
