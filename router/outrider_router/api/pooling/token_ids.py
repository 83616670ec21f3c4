"""Refuses token ids that another tokenizer has made, as far as that can be told.

LangChain's OpenAIEmbeddings sends tiktoken's ids by default. To another model they spell nonsense,
whose vectors look like any others.
"""

from dataclasses import replace

from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.pooling.request import PoolingRequest
from outrider_router.inputs.pooling.tokenizing import room_for_text

_OPENAI_MODELS = "text-embedding-"


def with_own_ids(
    request: PoolingRequest, engine: AsyncEngine, *, add_special_tokens: bool | None
) -> PoolingRequest:
    """A request that sets `add_special_tokens` vouches for its ids."""
    leading, trailing = engine.tokenizer.leading_ids, engine.tokenizer.trailing_ids

    def checked(index: int, ids: list[int]) -> list[int]:
        start, stop = len(leading), len(ids) - len(trailing)
        has_special = ids[:start] == leading and ids[stop:] == trailing
        if add_special_tokens is None:
            if not has_special:
                raise _foreign(index, "lacks the special tokens that this model's tokenizer adds")
            if not (leading or trailing) and (request.model or "").startswith(_OPENAI_MODELS):
                raise _foreign(index, "was made for one of OpenAI's models")
        own = ids[start:stop] if has_special else ids
        if not (has_special or add_special_tokens):
            return ids
        if request.truncate is not None:  # the engine would cut the special tokens off too
            limit = min(request.truncate, engine.limits.max_input_tokens)
            room = room_for_text(limit, len(leading + trailing))
            own = own[-room:] if request.keeps_end(engine.tokenizer) else own[:room]
        return leading + own + trailing

    inputs = enumerate(request.inputs)
    return replace(request, inputs=[checked(i, x) if isinstance(x, list) else x for i, x in inputs])


def _foreign(index: int, sign: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"input {index} is a list of token ids that {sign}. Send text: in LangChain's "
        "OpenAIEmbeddings, set check_embedding_ctx_length=False. If the ids are this model's, set "
        "add_special_tokens to true or false"
    )
