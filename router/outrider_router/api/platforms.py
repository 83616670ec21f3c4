"""The bodies that SageMaker and Vertex AI send: each may be in either dialect."""

import asyncio
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, at_most
from outrider_router.api.cache_salt import SaltedBody, only_salt
from outrider_router.api.openai.chat import chat_job
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import CompletionBody
from outrider_router.api.tgi.generate import GenerateBody, Parameters, RootBody


def _by_key(*keys: str) -> Discriminator:
    def first_key(body: Any) -> str | None:
        fields = vars(body) if isinstance(body, Body) else body
        if not isinstance(fields, dict):
            return None
        return next((f"<{key}>" for key in keys if fields.get(key) is not None), None)

    message = f"must be an object with one of {', '.join(keys)}"
    return Discriminator(first_key, custom_error_type="dialect", custom_error_message=message)


Invocation = Annotated[
    Annotated[RootBody, Tag("<inputs>")]
    | Annotated[ChatBody, Tag("<messages>")]
    | Annotated[CompletionBody, Tag("<prompt>")],
    _by_key("inputs", "messages", "prompt"),
]
_Instance = Annotated[
    Annotated[GenerateBody, Tag("<inputs>")] | Annotated[ChatBody, Tag("<messages>")],
    _by_key("inputs", "messages"),
]


class VertexBody(SaltedBody):
    """Its `cache_salt` holds for every instance."""

    instances: list[_Instance] = Field(min_length=1, max_length=1024)

    @model_validator(mode="after")
    def _share_salt(self) -> Self:
        for instance in self.instances:
            instance.cache_salt = only_salt([self.cache_salt, instance.cache_salt])
        return self


async def predict(body: VertexBody, app_state: AppState) -> list[str]:
    at_most("instances", len(body.instances), app_state.config.request.max_client_batch_size)
    tasks = [asyncio.create_task(_predict(instance, app_state)) for instance in body.instances]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _predict(instance: GenerateBody | ChatBody, app_state: AppState) -> str:
    if isinstance(instance, ChatBody):
        query = (await chat_job(instance, app_state)).query
    else:  # TGI always samples here, and keeps only the first two
        asked = instance.parameters
        kept = Parameters(
            do_sample=True,
            max_new_tokens=asked.max_new_tokens,
            seed=asked.seed,
            adapter_id=asked.adapter_id,
        )
        query = kept.to_query(instance.inputs, app_state, stream=False)
        query = replace(query, cache_salt=instance.cache_salt)
    return (await app_state.engine.complete(query)).generations[0].text
