"""Turns a prompt into token ids, within the limit on its length."""

from outrider_router.errors import InvalidRequestError
from outrider_router.limits import Limits
from outrider_router.query import Prompt, Query, Templated
from outrider_router.text.tokenizer import ModelTokenizer


def encode_prompt(
    prompt: Prompt, query: Query, tokenizer: ModelTokenizer, limits: Limits
) -> list[int]:
    longest, truncate = limits.max_input_tokens, query.truncate
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    if isinstance(prompt, list):
        token_ids = prompt
    elif isinstance(prompt, str) and truncate:
        token_ids = tokenizer.encode_end(prompt, truncate)
    else:
        text = prompt.text if isinstance(prompt, Templated) else prompt
        if len(text) > longest * tokenizer.longest_token_chars:  # spare the tokenizer
            raise InvalidRequestError(
                f"the prompt has {len(text)} characters, too many for the limit of {longest} tokens"
            )
        adds_bos = isinstance(prompt, str) or tokenizer.lacks_bos(text)
        token_ids = tokenizer.encode(text, add_special_tokens=adds_bos)
    if not token_ids:
        raise InvalidRequestError("the prompt has no tokens")
    if len(token_ids) > longest:
        raise InvalidRequestError(
            f"the prompt has {len(token_ids)} tokens, and the limit is {longest}"
        )
    return token_ids
