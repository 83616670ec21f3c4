"""vLLM's /score and /classify. Their errors are OpenAI's."""

import time
from dataclasses import replace
from typing import Literal, Self

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BaseModel, Field, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import field_error
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.model_tasks import Task
from outrider_router.api.openai.embeddings import InputFields
from outrider_router.api.openapi import documented_responses
from outrider_router.api.pooling.body import PoolingBody, Texts
from outrider_router.api.pooling.embedding import TokensBody
from outrider_router.api.pooling.response import Listing, PoolingResponse, usage
from outrider_router.api.pooling.scoring import ScoringBody
from outrider_router.api.pooling.vectors import as_lists
from outrider_router.telemetry.request_context import Handler, current_request_context

HANDLERS = {
    ("POST", "/score"): Handler("score", "rerank"),
    ("POST", "/v1/score"): Handler("score", "rerank"),
    ("POST", "/classify"): Handler("classify", "classify"),
}


class _VllmBody(PoolingBody):
    use_activation: bool = Field(
        default=True,
        validation_alias=AliasChoices("use_activation", "activation", "softmax"),
        description="False gives logits, in place of what the model's own activation makes.",
    )

    def _fields(self, id_prefix: str, tokens: int, app_state: AppState) -> dict[str, object]:
        return {
            "id": f"{id_prefix}-{current_request_context().request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.served_name(app_state),
            "usage": usage(tokens),
        }


class ScoreBody(ScoringBody, _VllmBody):
    """One query for all the documents, or one for each."""

    queries: Texts = Field(
        validation_alias=AliasChoices("queries", "text_1", "data_1"), examples=["Where is Paris?"]
    )
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items"),
        examples=[["Cats purr.", "Paris is in France."]],
    )

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if (count := len(self.queries)) not in (1, documents := len(self.documents)):
            problem = f"has {count} texts for {documents} documents; give one, or one for each"
            raise field_error("queries", problem)
        return self

    async def answer(self, app_state: AppState) -> Listing:
        raw = not self.use_activation
        scores, tokens = await self.score(self.queries, self.documents, app_state, raw=raw)

        def items(rows: slice) -> list[dict[str, object]]:
            numbered = enumerate(scores[rows].tolist(), rows.start)
            return [{"object": "score", "index": i, "score": score} for i, score in numbered]

        fields = self._fields("score", tokens, app_state)
        return Listing(len(scores), items, tokens, within=(fields, "data"))


class ClassifyBody(TokensBody, InputFields, _VllmBody):
    """The body of /classify."""

    async def answer(self, app_state: AppState) -> Listing:
        request = self.to_request(await self.inputs(app_state), app_state)
        output = await app_state.engine.pool(replace(request, use_activation=self.use_activation))
        values, tokens = output.values, sum(output.token_counts)
        labels = app_state.engine.info.pooling.labels

        def items(rows: slice) -> list[dict[str, object]]:
            found = zip(values[rows].argmax(axis=1).tolist(), as_lists(values[rows]), strict=True)
            return [
                {"index": index, "label": labels[best], "probs": probs, "num_classes": len(probs)}
                for index, (best, probs) in enumerate(found, rows.start)
            ]

        fields = self._fields("classify", tokens, app_state)
        return Listing(len(values), items, tokens, values.shape[1], (fields, "data"))


class _List(BaseModel):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Score(BaseModel):
    """One document's."""

    object: Literal["score"]
    index: int
    score: float


class ScoreList(_List):
    """The response of /score."""

    data: list[Score]


class Classification(BaseModel):
    """One input's."""

    index: int
    label: str = Field(description="That of the largest value.")
    probs: list[float] = Field(description="In the order of `pooling.labels` in /info.")
    num_classes: int


class ClassificationList(_List):
    """The response of /classify."""

    data: list[Classification]


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["vLLM"])
    if Task.SCORE in app_state.tasks:

        @routes.post("/score", responses=documented_responses(ScoreList))
        @routes.post("/v1/score", include_in_schema=False)
        async def score(body: ScoreBody) -> Response:
            """An embedder scores by cosine."""
            return PoolingResponse(app_state, body.answer)

    if Task.CLASSIFY in app_state.tasks:

        @routes.post("/classify", responses=documented_responses(ClassificationList))
        async def classify(body: ClassifyBody) -> Response:
            return PoolingResponse(app_state, body.answer)

    return routes
