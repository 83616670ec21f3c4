"""The bodies that SageMaker and Vertex AI exchange. A request may be in either dialect."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, Tag, model_validator

from outrider_router.api.bodies import by_key
from outrider_router.api.cache_salt import SaltedBody, only_salt
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import CompletionBody
from outrider_router.api.tgi.generate import GenerateBody, RootBody

Invocation = Annotated[
    Annotated[RootBody, Tag("<inputs>")]
    | Annotated[ChatBody, Tag("<messages>")]
    | Annotated[CompletionBody, Tag("<prompt>")],
    by_key("inputs", "messages", "prompt"),
]
_Instance = Annotated[
    Annotated[GenerateBody, Tag("<inputs>")] | Annotated[ChatBody, Tag("<messages>")],
    by_key("inputs", "messages"),
]


class VertexBody(SaltedBody):
    """Its `cache_salt` holds for every instance."""

    instances: list[_Instance] = Field(min_length=1, max_length=1024)

    @model_validator(mode="after")
    def _share_salt(self) -> Self:
        for instance in self.instances:
            instance.cache_salt = only_salt([self.cache_salt, instance.cache_salt])
        return self


class Predictions(BaseModel):
    """The response of /vertex: each instance's text."""

    predictions: list[str]
