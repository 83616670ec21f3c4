"""Refuses token ids that another tokenizer has made, as far as that can be told.

LangChain's OpenAIEmbeddings sends tiktoken's ids by default. To another model they spell nonsense,
whose vectors look like any others.
"""

from collections.abc import Sequence

from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.pooling.request import PoolingInput

_OPENAI_MODELS = "text-embedding-"


def with_own_ids(
    inputs: Sequence[PoolingInput],
    engine: AsyncEngine,
    *,
    add_special_tokens: bool | None,
    model: str | None,
) -> list[PoolingInput]:
    """A request that sets `add_special_tokens` vouches for its ids."""
    leading, trailing = list(engine.tokenizer.leading_ids), list(engine.tokenizer.trailing_ids)

    def checked(index: int, ids: list[int]) -> list[int]:
        has_special = ids[: len(leading)] == leading and ids[len(ids) - len(trailing) :] == trailing
        if add_special_tokens is not None:
            return [*leading, *ids, *trailing] if add_special_tokens and not has_special else ids
        if not has_special:
            raise _foreign(index, "lacks the special tokens that this model's tokenizer adds")
        if not (leading or trailing) and (model or "").startswith(_OPENAI_MODELS):
            raise _foreign(index, "was made for one of OpenAI's models")
        return ids

    return [checked(i, one) if isinstance(one, list) else one for i, one in enumerate(inputs)]


def _foreign(index: int, sign: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"input {index} is a list of token ids that {sign}. Send text: in LangChain's "
        "OpenAIEmbeddings, set check_embedding_ctx_length=False. If the ids are this model's, set "
        "add_special_tokens to true or false"
    )
