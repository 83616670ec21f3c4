"""TEI's requests, and how each is answered."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PlainValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, Unsupported
from outrider_router.api.pooling.body import PoolingBody, TextsOrIds
from outrider_router.api.pooling.embedding import EmbeddingBody
from outrider_router.api.pooling.response import Listing
from outrider_router.api.pooling.scoring import ScoringBody, cosines
from outrider_router.api.pooling.vectors import as_lists
from outrider_router.engine.pooling_activations import Floats, sigmoid, softmax
from outrider_router.inputs.pooling.request import TextPair


class TeiBody(PoolingBody):
    """The Hub's clients put some options under `parameters`."""

    # Set by a client that takes the server for TGI.
    generation_option: SkipJsonSchema[Any] = Field(
        default=None, validation_alias=AliasChoices("stream", "max_new_tokens", "details")
    )

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(nested := fields.get("parameters"), dict):
            return nested | fields
        return fields

    async def answer(self, app_state: AppState) -> Listing:
        raise NotImplementedError


class EmbedBody(EmbeddingBody, TeiBody):
    """The body of /embed."""

    inputs: TextsOrIds = Field(examples=["Paris is in France."])
    normalize: bool = True

    async def answer(self, app_state: AppState) -> Listing:
        vectors, token_counts, _ = await self.embed(self.inputs, app_state)
        count, width = vectors.shape
        return Listing(count, lambda rows: as_lists(vectors[rows]), sum(token_counts), width)


class Sentences(Body):
    """Texts to compare with one."""

    source_sentence: str = Field(examples=["Where is Paris?"])
    sentences: list[str] = Field(min_length=1, examples=[["Cats purr.", "Paris is in France."]])


class SimilarityBody(TeiBody):
    """The body of /similarity. All the texts get the same prompt."""

    inputs: Sentences
    prompt_name: str | None = Field(default=None, max_length=1024)

    async def answer(self, app_state: AppState) -> Listing:
        source, others = (
            replace(self.to_request(texts, app_state), prompt_name=self.prompt_name)
            for texts in ([self.inputs.source_sentence], self.inputs.sentences)
        )
        scores, tokens = await cosines(source, others, app_state.engine)
        return Listing(len(scores), lambda rows: scores[rows].tolist(), tokens)


class RerankTextsBody(ScoringBody, TeiBody):
    """TEI's body for /rerank."""

    query: str = Field(examples=["Where is Paris?"])
    texts: list[str] = Field(min_length=1, examples=[["Cats purr.", "Paris is in France."]])
    raw_scores: bool = False
    return_text: bool = False

    async def answer(self, app_state: AppState) -> Listing:
        results, tokens = await self.rank(self.query, self.texts, app_state, raw=self.raw_scores)

        def item(index: int, score: float) -> dict[str, object]:
            text = {"text": self.texts[index]} if self.return_text else {}
            return {"index": index, "score": score, **text}

        return Listing(len(results), lambda rows: [item(*one) for one in results[rows]], tokens)


class Rank(BaseModel):
    """One text's place."""

    index: int
    score: float
    text: str | None = None


_Sequence = str | TextPair


def _sequence(value: Any) -> _Sequence:
    match value:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)] | {"text": str(first), "text_pair": str(second)}:
            return TextPair(first, second)
    raise ValueError('must be a text, a pair, or a batch such as [["a"], ["b", "c"]]')


def _tei_inputs(value: Any) -> _Sequence | list[_Sequence]:
    """To TEI, a list of strings is one text or one pair."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], str)
    return list(map(_sequence, value)) if is_batch else _sequence(value)


def _hub_inputs(value: Any) -> list[_Sequence]:
    """To the Hub's clients, it is a batch."""
    return list(map(_sequence, value if isinstance(value, list) and value else [value]))


_INPUTS_SCHEMA = str | list[str] | list[list[str]]


class PredictBody(TeiBody):
    """The body of /predict."""

    inputs: Annotated[Any, PlainValidator(_tei_inputs, json_schema_input_type=_INPUTS_SCHEMA)] = (
        Field(examples=["I loved Paris."])
    )
    raw_scores: bool = False
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    top_k: int | None = Field(default=None, ge=1)

    unsupported: ClassVar = {
        "candidate_labels": Unsupported("for zero-shot, send an NLI model a pair for each label")
    }

    async def answer(self, app_state: AppState) -> Listing:
        is_batch = isinstance(self.inputs, list)
        scores, tokens = await self._scores(self.inputs if is_batch else [self.inputs], app_state)
        labels = app_state.engine.info.pooling.labels

        def predictions(row: Floats) -> list[dict[str, object]]:
            order = np.argsort(-row, kind="stable")[: self.top_k]
            best = zip(order.tolist(), row[order].tolist(), strict=True)
            return [{"label": labels[label], "score": score} for label, score in best]

        if not is_batch:
            only = predictions(scores[0])
            return Listing(len(only), only.__getitem__, tokens)
        count, width = scores.shape
        return Listing(count, lambda rows: list(map(predictions, scores[rows])), tokens, 4 * width)

    async def _scores(self, inputs: list[_Sequence], app_state: AppState) -> tuple[Floats, int]:
        """By default the model's own, but a sigmoid for a single logit that is no regression's."""
        info = app_state.engine.info.pooling
        function = "none" if self.raw_scores else self.function_to_apply
        if function is None and info.output_size == 1 and not info.is_regression:
            function = "sigmoid"
        request = replace(self.to_request(inputs, app_state), use_activation=function is None)
        values, token_counts, _ = await app_state.engine.pool(request)
        apply = {"sigmoid": sigmoid, "softmax": softmax}.get(function or "none")
        return apply(values) if apply else values, sum(token_counts)


class TextClassificationBody(PredictBody):
    """As /predict, but the answer is always a batch."""

    inputs: Annotated[Any, PlainValidator(_hub_inputs, json_schema_input_type=_INPUTS_SCHEMA)] = (
        Field(examples=["I loved Paris."])
    )


class Prediction(BaseModel):
    """One label's score."""

    label: str
    score: float
