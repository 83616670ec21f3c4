"""Turns a prompt into token ids, within the limit on its length."""

from collections.abc import Callable, Sequence

from outrider_router.errors import InvalidRequestError, PromptTooLongError
from outrider_router.inputs.chunked_tokenizer import TooManyTokensError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt, TemplatedPrompt
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.shard_client.limits import Limits

IdsWithin = Callable[[str, int], Sequence[int]]


def encode_prompt(
    prompt: Prompt,
    request: GenerateRequest,
    tokenizer: ModelTokenizer,
    limits: Limits,
    ids_within: IdsWithin | None = None,
) -> Sequence[int]:
    """`ids_within` stands in for the tokenizer's, for a text that is not truncated."""
    max_tokens = limits.max_input_tokens
    kept = min(request.truncate, max_tokens) if request.truncate else None
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    if not isinstance(prompt, list):
        token_ids = _encode_text(prompt, request, tokenizer, kept, max_tokens, ids_within)
    elif kept:
        token_ids = prompt[-kept:] if request.truncation_side == "left" else prompt[:kept]
    else:
        token_ids = prompt
    if not token_ids:
        raise InvalidRequestError("the prompt has no tokens")
    if len(token_ids) > max_tokens:
        raise PromptTooLongError(
            f"the prompt has {len(token_ids)} tokens, and the limit is {max_tokens}",
            max_tokens,
            len(token_ids),
        )
    return token_ids


def special_ids(
    prompt: str | TemplatedPrompt, tokenizer: ModelTokenizer, add_special_tokens: bool | None
) -> tuple[list[int], list[int]]:
    """What goes before and after the text's own tokens. A template mostly writes its own."""
    if add_special_tokens is None:
        add_special_tokens = isinstance(prompt, str) or (
            not prompt.is_complete and tokenizer.lacks_bos(prompt.text)
        )
    return (tokenizer.leading_ids, tokenizer.trailing_ids) if add_special_tokens else ([], [])


def _encode_text(
    prompt: str | TemplatedPrompt,
    request: GenerateRequest,
    tokenizer: ModelTokenizer,
    kept: int | None,
    max_tokens: int,
    ids_within: IdsWithin | None,
) -> Sequence[int]:
    text = prompt.text if isinstance(prompt, TemplatedPrompt) else prompt
    leading, trailing = special_ids(prompt, tokenizer, request.add_special_tokens)
    if kept:  # the special tokens stay, as far as they leave room for one of the text's
        leading = leading[: kept - 1]
        trailing = trailing[: kept - 1 - len(leading)]
        take = tokenizer.last_ids if request.truncation_side == "left" else tokenizer.first_ids
        return [*leading, *take(text, kept - len(leading) - len(trailing)), *trailing]
    try:
        token_ids = (ids_within or tokenizer.ids_within)(text, max_tokens)
    except TooManyTokensError:
        raise PromptTooLongError(
            f"the prompt has {len(text)} characters, too many for the limit of {max_tokens} tokens",
            max_tokens,
        ) from None
    return pack(leading) + pack(token_ids) + pack(trailing)
