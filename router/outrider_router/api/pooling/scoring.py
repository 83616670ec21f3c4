"""Scores documents against queries: by a reranker's logit, or by the cosine of an embedder's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field

from outrider_router.api.app_state import AppState
from outrider_router.api.model_tasks import Task
from outrider_router.api.pooling.body import PoolingBody, check_input_count
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.pooling_activations import Floats, sigmoid
from outrider_router.engine.pooling_output import PoolingOutput
from outrider_router.errors import PromptTooLongError
from outrider_router.inputs.chunked_tokenizer import START, STOP
from outrider_router.inputs.pooling.request import PoolingRequest, TextPair
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_runtime.tasks import all_of


class Scores(NamedTuple):
    """A score for each document."""

    values: Floats
    prompt_tokens: int


class Ranking(NamedTuple):
    """Documents' indexes with their scores, the best first."""

    results: list[tuple[int, float]]
    prompt_tokens: int


class ScoringBody(PoolingBody):
    """The fields of the routes that score or rerank."""

    instruction: str | None = Field(
        default=None,
        max_length=4096,
        description="Takes the place of the model's prompt for queries.",
    )
    max_tokens_per_query: int = Field(default=0, ge=0, description="As `max_tokens_per_doc`.")
    max_tokens_per_doc: int = Field(
        default=0,
        ge=0,
        description="Cut each document to so many tokens, and each input to the model's length.",
    )

    @property
    def may_truncate(self) -> bool:
        return super().may_truncate or bool(self.max_tokens_per_doc or self.max_tokens_per_query)

    async def score(
        self, queries: Sequence[str], documents: Sequence[str], app_state: AppState, *, raw: bool
    ) -> Scores:
        """There is one query, or one for each document. `raw` skips a reranker's activation."""
        engine = app_state.engine
        check_input_count(len(documents), app_state)
        queries = await _cut_all(queries, self.max_tokens_per_query, engine)
        documents = await _cut_all(documents, self.max_tokens_per_doc, engine)
        if Task.EMBED in app_state.tasks:
            return await cosines(
                replace(self.to_request(queries, app_state), role="query", prompt=self.instruction),
                replace(self.to_request(documents, app_state), role="document"),
                engine,
            )
        pairs = [TextPair(queries[i % len(queries)], text) for i, text in enumerate(documents)]
        request = self.to_request(pairs, app_state)
        output = await engine.pool(
            replace(request, prompt=self.instruction, use_activation=not raw)
        )
        return Scores(output.values[:, 0], sum(output.token_counts))

    async def rank(
        self, query: str, documents: Sequence[str], app_state: AppState, *, raw: bool
    ) -> Ranking:
        """Unless `raw`, a reranker's scores are between 0 and 1, whatever its own activation."""
        values, prompt_tokens = await self.score([query], documents, app_state, raw=True)
        order = np.argsort(-values, kind="stable")
        scores = values if raw or Task.EMBED in app_state.tasks else sigmoid(values)
        return Ranking(
            list(zip(order.tolist(), scores[order].tolist(), strict=True)), prompt_tokens
        )


async def cosines(
    queries: PoolingRequest, documents: PoolingRequest, engine: AsyncEngine
) -> Scores:
    """There is one query, or one for each document."""

    async def embed(name: str, request: PoolingRequest) -> PoolingOutput:
        try:
            return await engine.pool(replace(request, normalize=True))
        except PromptTooLongError as error:  # its index is into one of two lists
            raise PromptTooLongError(f"{name}: {error}") from None

    left, right = await all_of([embed("query", queries), embed("documents", documents)])
    values = np.clip(np.vecdot(left.values, right.values), -1, 1)
    return Scores(values, sum(left.token_counts) + sum(right.token_counts))


async def _cut_all(texts: Sequence[str], max_tokens: int, engine: AsyncEngine) -> Sequence[str]:
    # A token has at least a byte, and SentencePiece may put one more in front.
    if not max_tokens or all(len(text.encode()) < max_tokens for text in texts):
        return texts
    cut = partial(_first_tokens, count=max_tokens, tokenizer=engine.tokenizer)
    return await engine.run_in_thread(lambda: list(map(cut, texts)))


def _first_tokens(text: str, count: int, tokenizer: ModelTokenizer) -> str:
    """The text of up to `count` tokens. A character that they split is left out."""
    stop = 0
    for chunk in tokenizer.chunks(text):
        kept = chunk[:count]
        stop = int(kept[-1, STOP]) if len(kept) else stop
        if len(chunk) > count:
            return text[: min(stop, int(chunk[count, START]))]
        count -= len(chunk)
    return text
