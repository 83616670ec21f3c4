"""Embeds a request's inputs, for any dialect."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Unsupported
from outrider_router.api.pooling.body import PoolingBody
from outrider_router.api.pooling.token_ids import with_own_ids
from outrider_router.engine.pooling_activations import normalized
from outrider_router.engine.pooling_output import PoolingOutput
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.pooling.request import PoolingInput, PoolingRequest

_OWN_PROMPT = Unsupported("use input_type or prompt_name, or put a prompt before each text")


class TokensBody(PoolingBody):
    """A body whose inputs may be token ids."""

    add_special_tokens: bool | None = Field(
        default=None, description="By default they are added to text, and ids must have them."
    )

    def to_request(self, inputs: Sequence[PoolingInput], app_state: AppState) -> PoolingRequest:
        request, add = super().to_request(inputs, app_state), self.add_special_tokens
        request = with_own_ids(request, app_state.engine, add_special_tokens=add)
        return replace(request, add_special_tokens=add is not False)


class EmbeddingBody(TokensBody):
    """The fields that decide the vectors."""

    dimensions: int | None = Field(
        default=None,
        ge=1,
        validation_alias=AliasChoices("dimensions", "output_dimension"),
        description="Keep a vector's first values, and normalize it again.",
    )
    normalize: bool | None = Field(
        default=None,
        validation_alias=AliasChoices("normalize", "normalized", "use_activation"),
        description="By default, as the model's files say.",
    )
    prompt_name: str | None = Field(
        default=None, max_length=1024, description="One of `pooling.prompts` in /info."
    )
    input_type: Literal["query", "document", "passage"] | None = Field(
        default=None, description="Use the model's prompt for such texts, if it has one."
    )

    unsupported: ClassVar = {
        "task": _OWN_PROMPT,
        "prompt": _OWN_PROMPT,
        "instruction": _OWN_PROMPT,
        "late_chunking": Unsupported("each input is embedded alone", (False,)),
        "output_dtype": Unsupported("vectors are float32", ("float",)),
        "embedding_type": Unsupported("use encoding_format", ("float",)),
    }

    async def embed(self, inputs: Sequence[PoolingInput], app_state: AppState) -> PoolingOutput:
        pooling = app_state.engine.info.pooling
        size = self.dimensions or pooling.output_size
        if size > pooling.output_size:
            raise InvalidRequestError(
                f"dimensions: {size} is over this model's {pooling.output_size}"
            )
        normalize = self.normalize
        if normalize is None:
            normalize = pooling.activation == pb.PoolingInfo.ACTIVATION_NORMALIZE
        request = replace(
            self.to_request(inputs, app_state),
            normalize=normalize,
            prompt_name=self.prompt_name,
            role="document" if self.input_type == "passage" else self.input_type,
        )
        output = await app_state.engine.pool(request)
        if size == pooling.output_size:
            return output
        kept = output.values[:, :size]
        return output._replace(values=normalized(kept) if normalize else kept)
