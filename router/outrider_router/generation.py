"""One request's output, on its way from the scheduler to a client."""

import asyncio
import math

from outrider_router.errors import GenerationError, RequestError
from outrider_router.text.output import OutputText, Token


class Generation:
    """The scheduler's `Sink`. Tokens wait here, so a slow reader never delays a step."""

    def __init__(self, output: OutputText, prompt_tokens: int, max_new_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.max_new_tokens = max_new_tokens
        self.cached_tokens = 0
        self.tokens: list[Token] = []
        self._output = output
        self._taken = 0
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def finished(self) -> bool:
        return bool(self.tokens) and self.tokens[-1].finish is not None

    def begin(self, cached_tokens: int) -> None:
        self.cached_tokens = cached_tokens

    def accept(self, token_id: int, logprob: float) -> bool:
        if self._error is not None:
            return False
        if not math.isfinite(logprob):
            self.fail("the model's logits are not finite; a wider --dtype may help")
            return False
        token = self._output.add(token_id, logprob)
        self.tokens.append(token)
        # A turn later, so that the next step leaves before hundreds of clients are written to.
        self._loop.call_soon(self._news.set)
        return token.finish is None

    def fail(self, reason: str) -> None:
        self.abort(GenerationError(reason))

    def abort(self, error: RequestError) -> None:
        self._error = error
        self._news.set()

    async def take(self) -> list[Token]:
        """Wait for tokens, and return all that are new. Call it only until the last has come."""
        while self._taken == len(self.tokens):
            if self._error is not None:
                raise self._error
            self._news.clear()
            await self._news.wait()
        fresh = self.tokens[self._taken :]
        self._taken = len(self.tokens)
        return fresh
