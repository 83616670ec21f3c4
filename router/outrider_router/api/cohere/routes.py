"""/v1/rerank and /v2/rerank. One answer has the fields of Cohere's and of Jina's."""

from typing import Any, ClassVar, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Unsupported, field_error
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.cohere.errors import CohereError
from outrider_router.api.openapi import documented_responses
from outrider_router.api.pooling.body import check_input_count
from outrider_router.api.pooling.response import Listing, PoolingResponse, usage
from outrider_router.api.pooling.scoring import ScoringBody
from outrider_router.telemetry.request_context import Handler, current_request_context

HANDLERS = {("POST", path): Handler("rerank", "rerank") for path in ("/v1/rerank", "/v2/rerank")}


class RerankBody(ScoringBody):
    """The body of /v1/rerank."""

    query: str = Field(examples=["Where is Paris?"])
    documents: list[Any] = Field(
        min_length=1,
        examples=[["Cats purr.", "Paris is in France."]],
        json_schema_extra={"items": {"anyOf": [{"type": "string"}, {"type": "object"}]}},
    )
    top_n: int = Field(default=0, ge=0, description="0: all.")
    rank_fields: list[str] = Field(
        default=["text"], min_length=1, max_length=64, description="The keys to read of an object."
    )
    return_documents: bool = True
    max_chunks_per_doc: int | None = Field(default=None, ge=1, description="1 truncates.")
    use_activation: bool = Field(default=True, description="False gives a reranker's logits.")

    unsupported: ClassVar = {
        "relevant_spans": Unsupported("documents are scored whole", ({"mode": "disabled"},)),
        "return_embeddings": Unsupported("use /v1/embeddings", (False,)),
    }

    @model_validator(mode="after")
    def _check_documents(self) -> Self:
        if len(set(self.rank_fields)) < len(self.rank_fields):
            raise field_error("rank_fields", "names a key twice")
        for index, document in enumerate(self.documents):
            if isinstance(document, dict):
                values = self._ranked_values(document)
                if set(map(type, values)) != {str} or document.get("image"):
                    problem = "must have strings under rank_fields, by default text, and no image"
                    raise field_error(f"documents.{index}", problem)
            elif not isinstance(document, str):
                raise field_error(f"documents.{index}", "must be a string or an object")
        return self

    @property
    def may_truncate(self) -> bool:
        return super().may_truncate or self.max_chunks_per_doc == 1

    def _ranked_values(self, document: dict[str, Any]) -> list[Any]:
        return [document[key] for key in self.rank_fields if document.get(key) is not None]

    async def answer(self, app_state: AppState) -> Listing:
        check_input_count(len(documents := self.documents), app_state)
        texts = [d if isinstance(d, str) else "\n".join(self._ranked_values(d)) for d in documents]
        results, tokens = await self.rank(self.query, texts, app_state, raw=not self.use_activation)
        results = results[: self.top_n or None]

        def item(index: int, score: float) -> dict[str, object]:
            result: dict[str, object] = {"index": index, "relevance_score": score}
            if self.return_documents:
                document = documents[index]
                result["document"] = {"text": document} if isinstance(document, str) else document
            return result

        fields = {
            "id": current_request_context().request_id,
            "model": self.served_name(app_state),
            "usage": usage(tokens),
            "meta": {"tokens": {"input_tokens": tokens}},
        }
        return Listing(
            len(results),
            lambda rows: [item(*result) for result in results[rows]],
            tokens,
            within=(fields, "results"),
        )


class RerankV2Body(RerankBody):
    """The body of /v2/rerank."""

    return_documents: bool = False


class RerankResult(BaseModel):
    """One document's place."""

    index: int
    relevance_score: float = Field(description="A reranker's is 0 to 1; an embedder's is a cosine.")
    document: dict[str, Any] | None = None


class Reranked(BaseModel):
    """The documents, the best first."""

    id: str
    model: str
    results: list[RerankResult]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]
    meta: dict[Literal["tokens"], dict[Literal["input_tokens"], int]]


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["Cohere and Jina"])
    responses = documented_responses(Reranked, error=CohereError)

    @routes.post("/v1/rerank", responses=responses)
    async def rerank_v1(body: RerankBody) -> Response:
        return PoolingResponse(app_state, body.answer)

    @routes.post("/v2/rerank", responses=responses)
    async def rerank_v2(body: RerankV2Body) -> Response:
        return PoolingResponse(app_state, body.answer)

    return routes
