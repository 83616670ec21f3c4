"""The fields that every pooling route takes, and the limits on a request's inputs."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, field_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.cache_salt import SaltedBody
from outrider_router.errors import BatchSizeError
from outrider_router.inputs.pooling.request import PoolingInput, PoolingRequest

MAX_INPUTS = 10_000  # as Cohere's; OpenAI's is 2,048
MAX_OUTPUT_VALUES = 1 << 24  # 4,096 vectors of 4,096


def _texts(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and set(map(type, texts)) == {str}):
        raise ValueError("must be a string, or a list of one or more strings")
    return texts


def _texts_or_ids(value: Any) -> list[str | list[int]]:
    def is_input(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    if is_input(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_input, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of those; none may be []")


# Both are lists once they are validated.
Texts = Annotated[list[str], PlainValidator(_texts, json_schema_input_type=str | list[str])]
TextsOrIds = Annotated[
    list[str | list[int]],
    PlainValidator(_texts_or_ids, json_schema_input_type=str | list[int] | list[str | list[int]]),
]
_Side = Annotated[  # TEI writes "Left"
    Literal["left", "right"], BeforeValidator(lambda s: s.lower() if isinstance(s, str) else s)
]


class PoolingBody(SaltedBody):
    """Each dialect's way to ask for truncation works on all the routes."""

    model: str | None = Field(default=None, max_length=1024)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31, description="Lower is sooner.")
    truncate: bool = Field(
        default=False,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut an input to the model's length, instead of refusing it.",
    )
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Cut each input to so many tokens. -1: the model's length."
    )
    truncation_side: _Side | None = Field(
        default=None,
        validation_alias=AliasChoices("truncation_side", "truncation_direction"),
        description="The end that loses tokens. By default the tokenizer's, mostly right.",
    )

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _leave_tokens(cls, count: int) -> int:
        if count == 0:
            raise ValueError("0 would leave no input")
        return count

    @property
    def may_truncate(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    def to_request(self, inputs: Sequence[PoolingInput], app_state: AppState) -> PoolingRequest:
        count = self.truncate_prompt_tokens or -1
        request = PoolingRequest(
            inputs,
            truncate=(count if count > 0 else sys.maxsize) if self.may_truncate else None,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            priority=self.priority,
            model=self.model,
        )
        _check_size(request, app_state)
        return request

    def served_name(self, app_state: AppState) -> str:
        """Of what answers: an adapter, or the model."""
        return app_state.engine.client.adapters.name_for(self.model) or app_state.model_id


def check_input_count(count: int, app_state: AppState) -> None:
    limit = min(MAX_INPUTS, MAX_OUTPUT_VALUES // app_state.engine.info.pooling.output_size)
    if count > limit:
        raise BatchSizeError(f"the request has {count} inputs; the limit is {limit}")


def _check_size(request: PoolingRequest, app_state: AppState) -> None:
    check_input_count(len(request.inputs), app_state)
    # A query is read again with each document, so a small body can be much work.
    limit = 2 * app_state.config.server.payload_limit
    if (characters := request.characters) > limit:
        raise BatchSizeError(
            f"the request has {characters} characters, with the query once for each document; "
            f"the limit is {limit}"
        )
