"""TEI's routes. Given a URL, the Hub's client posts every task to that URL itself."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from pydantic import Discriminator, Tag

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import by_key
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.cohere.routes import RerankBody, Reranked
from outrider_router.api.model_tasks import Task, unserved_error
from outrider_router.api.openapi import documented_responses
from outrider_router.api.pooling.response import PoolingResponse
from outrider_router.api.tei.bodies import (
    EmbedBody,
    PredictBody,
    Prediction,
    Rank,
    RerankTextsBody,
    Sentences,
    SimilarityBody,
    TeiBody,
    TextClassificationBody,
)
from outrider_router.telemetry.request_context import Handler, current_request_context

HANDLERS = {
    ("POST", "/embed"): Handler("embed", "embeddings"),
    ("POST", "/similarity"): Handler("similarity", "embeddings"),
    ("POST", "/rerank"): Handler("rerank", "rerank"),
    ("POST", "/predict"): Handler("predict", "classify"),
}

_AnyRerank = Annotated[
    Annotated[RerankBody, Tag("<documents>")] | Annotated[RerankTextsBody, Tag("<texts>")],
    by_key("documents", "texts"),
]
_Vectors = list[list[float]]
# For each body that `/` takes: the path that it stands for, and that path's task.
_ROOT_BODIES: dict[type[TeiBody], tuple[str, Task]] = {
    EmbedBody: ("/embed", Task.EMBED),
    SimilarityBody: ("/similarity", Task.EMBED),
    RerankTextsBody: ("/rerank", Task.SCORE),
    TextClassificationBody: ("/predict", Task.CLASSIFY),
}


def _root_tag(body: Any) -> str:
    fields = vars(body) if isinstance(body, TeiBody) else body if isinstance(body, dict) else {}
    inputs = fields.get("inputs")
    if isinstance(inputs, Sentences) or (isinstance(inputs, dict) and "sentences" in inputs):
        return "<sentences>"
    return "<texts>" if "texts" in fields else "<inputs>"


_Pairs = Annotated[SimilarityBody, Tag("<sentences>")] | Annotated[RerankTextsBody, Tag("<texts>")]
_ToEmbedder = Annotated[Annotated[EmbedBody, Tag("<inputs>")] | _Pairs, Discriminator(_root_tag)]
_ToClassifier = Annotated[
    Annotated[TextClassificationBody, Tag("<inputs>")] | _Pairs, Discriminator(_root_tag)
]


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["TEI"])
    if Task.EMBED in app_state.tasks:

        @routes.post("/embed", responses=documented_responses(_Vectors))
        async def embed(body: EmbedBody) -> Response:
            return PoolingResponse(app_state, body.answer)

        @routes.post("/similarity", responses=documented_responses(list[float]))
        async def similarity(body: SimilarityBody) -> Response:
            return PoolingResponse(app_state, body.answer)

    if Task.SCORE in app_state.tasks:

        @routes.post("/rerank", responses=documented_responses(Reranked | list[Rank]))
        async def rerank(body: Annotated[_AnyRerank, Body()]) -> Response:
            """With `documents` as /v1/rerank, and with `texts` as TEI's."""
            return PoolingResponse(app_state, body.answer)

    if Task.CLASSIFY in app_state.tasks:
        predictions = list[Prediction] | list[list[Prediction]]

        @routes.post("/predict", responses=documented_responses(predictions))
        async def predict(body: PredictBody) -> Response:
            return PoolingResponse(app_state, body.answer)

    root_body = _ToEmbedder if Task.EMBED in app_state.tasks else _ToClassifier
    any_answer = _Vectors | list[float] | list[Rank] | list[list[Prediction]]

    @routes.post("/invocations", responses=documented_responses(any_answer))
    @routes.post("/", responses=documented_responses(any_answer))
    async def by_body(body: Annotated[root_body, Body()]) -> Response:  # type: ignore[valid-type]
        """The body and the model tell the task."""
        return _answer_at_root(body, app_state)

    return routes


def _answer_at_root(body: TeiBody, app_state: AppState) -> Response:
    path, task = _ROOT_BODIES[type(body)]
    current_request_context().set_handler(HANDLERS["POST", path])
    if task not in app_state.tasks or body.generation_option is not None:
        raise unserved_error(app_state.tasks)
    return PoolingResponse(app_state, body.answer)
