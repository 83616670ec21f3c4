"""The routes that list the model and its adapters, and that load and unload those."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from outrider_router.api.bodies import Body
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.openapi import documented_responses
from outrider_router.engine.lora_registry import AdapterNames


class ModelCard(BaseModel):
    """The served model, or one of its LoRA adapters."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str
    parent: str | None = Field(default=None, description="For an adapter, the base model.")


class ModelList(BaseModel):
    """The served model, then its LoRA adapters."""

    object: Literal["list"] = "list"
    data: list[ModelCard]


class UnloadBody(Body):
    """Names the LoRA adapter to unload."""

    lora_name: str = Field(min_length=1, max_length=1024)


class LoadBody(UnloadBody):
    """Names a LoRA adapter, and says where to load it from."""

    lora_path: str = Field(
        min_length=1, max_length=4096, description="A folder, or a Hub id with perhaps @revision."
    )
    load_inplace: bool = Field(default=False, description="Replace an adapter of that name.")


def listing_routes(model_id: str, adapters: AdapterNames) -> APIRouter:
    """The routes that load and unload are vLLM's."""
    listing, changing = APIRouter(), APIRouter(route_class=JsonRoute)

    def card(adapter: str | None) -> ModelCard:
        return ModelCard(id=adapter or model_id, owned_by=model_id, parent=adapter and model_id)

    @listing.get("/v1/models", response_model_exclude_none=True)
    async def models() -> ModelList:
        return ModelList(data=[card(name) for name in (None, *adapters.names)])

    @listing.get("/v1/models/{name:path}", response_model_exclude_none=True)
    async def one_model(name: str) -> ModelCard:
        """On a server without adapters, any name means the served model."""
        return card(adapters.name_for(name))

    @changing.post("/v1/load_lora_adapter", responses=documented_responses(ModelCard))
    async def load_adapter(body: LoadBody) -> ModelCard:
        """Needs `--runtime-adapters`."""
        await adapters.load(body.lora_name, body.lora_path, may_replace=body.load_inplace)
        return card(body.lora_name)

    @changing.post("/v1/unload_lora_adapter", responses=documented_responses(ModelCard))
    async def unload_adapter(body: UnloadBody) -> ModelCard:
        """Requests that already use it go on to their end."""
        await adapters.unload(body.lora_name)
        return card(body.lora_name)

    listing.include_router(changing)
    return listing
