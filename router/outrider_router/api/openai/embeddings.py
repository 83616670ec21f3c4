"""OpenAI's /v1/embeddings, with vLLM's additions."""

import re
from typing import Any, ClassVar, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, Unsupported, field_error
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.chat_rendering import render_prompt
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.messages import Message, for_template
from outrider_router.api.openapi import documented_responses
from outrider_router.api.pooling.body import TextsOrIds
from outrider_router.api.pooling.embedding import EmbeddingBody
from outrider_router.api.pooling.response import Listing, PoolingResponse, usage
from outrider_router.api.pooling.vectors import as_bytes, as_lists
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.media import markers
from outrider_router.inputs.pooling.request import ImageInput, PoolingInput
from outrider_router.telemetry.request_context import Handler

HANDLERS = {("POST", "/v1/embeddings"): Handler("embeddings", "embeddings")}

_IMAGE_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,", re.IGNORECASE)
_ONLY_FLOAT32 = "base64 holds little-endian float32"


class InputFields(Body):
    """Texts or token ids, or else one conversation for the chat template."""

    input: TextsOrIds | None = Field(default=None, examples=["Paris is in France."])
    messages: list[Message] | None = Field(default=None, min_length=1, max_length=8192)
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise field_error("input", "give either it or messages")
        return self

    async def inputs(self, app_state: AppState) -> list[PoolingInput]:
        embeds_images = app_state.engine.info.HasField("vision")
        if self.messages is None:
            return [_image_if_data_url(one) if embeds_images else one for one in self.input or ()]
        if embeds_images:
            return [_text_or_image(self.messages)]
        chat = ChatBody(
            messages=self.messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return [await render_prompt(chat.to_chat, app_state)]


def _image_if_data_url(one: str | list[int]) -> PoolingInput:
    """Any other URL is a text."""
    is_image = isinstance(one, str) and _IMAGE_DATA_URL.match(one)
    return ImageInput(markers.mark_url(str(one))) if is_image else one


def _text_or_image(messages: list[Message]) -> PoolingInput:
    """For a model that has a tower for each, and no chat template."""
    segments, items = markers.split("".join(one["content"] for one in for_template(messages)))
    if not items:
        return segments[0]
    if len(items) > 1 or "".join(segments).strip():
        raise InvalidRequestError("messages: this model embeds either a text or one image")
    return ImageInput(markers.mark(items[0]))


class EmbeddingsBody(EmbeddingBody, InputFields):
    """The body of /v1/embeddings."""

    encoding_format: Literal["float", "base64"] = "float"

    unsupported: ClassVar = {
        **EmbeddingBody.unsupported,
        "embed_dtype": Unsupported(_ONLY_FLOAT32, ("float32",)),
        "endianness": Unsupported(_ONLY_FLOAT32, ("native", "little")),
        "chat_template": Unsupported("the model's own template is used"),
    }

    async def answer(self, app_state: AppState) -> Listing:
        output = await self.embed(await self.inputs(app_state), app_state)
        vectors, tokens = output.values, sum(output.token_counts)
        encode = as_bytes if self.encoding_format == "base64" else as_lists

        def items(rows: slice) -> list[dict[str, object]]:
            return [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(encode(vectors[rows]), rows.start)
            ]

        fields = {"object": "list", "model": self.served_name(app_state), "usage": usage(tokens)}
        return Listing(len(vectors), items, tokens, vectors.shape[1], (fields, "data"))


class Embedding(BaseModel):
    """One input's vector."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64, little-endian float32.")


class EmbeddingList(BaseModel):
    """The response of /v1/embeddings."""

    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["OpenAI"])

    @routes.post("/v1/embeddings", responses=documented_responses(EmbeddingList))
    async def embeddings(body: EmbeddingsBody) -> Response:
        return PoolingResponse(app_state, body.answer)

    return routes
