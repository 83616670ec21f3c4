"""From a prompt in any form to token ids that are safe to give a shard."""

from outrider_router.errors import InvalidRequestError
from outrider_router.query import Chat, Prompt
from outrider_router.text.tokenizer import ModelTokenizer


def encode_prompt(
    prompt: Prompt, tokenizer: ModelTokenizer, *, vocab_size: int, max_tokens: int
) -> list[int]:
    if not prompt:
        raise InvalidRequestError("the prompt is empty")
    if isinstance(prompt, list):
        token_ids = prompt
    else:
        text = tokenizer.render_chat(prompt.messages) if isinstance(prompt, Chat) else prompt
        if len(text) > max_tokens * tokenizer.longest_token_chars:  # spare the tokenizer
            raise InvalidRequestError(
                f"the prompt has {len(text)} characters, too many for the limit of "
                f"{max_tokens} tokens"
            )
        # A chat template writes its own BOS.
        token_ids = tokenizer.encode(text, add_special_tokens=not isinstance(prompt, Chat))
    if not token_ids:
        raise InvalidRequestError("the prompt has no tokens")
    if len(token_ids) > max_tokens:
        raise InvalidRequestError(
            f"the prompt has {len(token_ids)} tokens, and the limit is {max_tokens}"
        )
    for token_id in (min(token_ids), max(token_ids)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(
                f"the prompt has the token id {token_id}, and the model's are 0 to {vocab_size - 1}"
            )
    return token_ids
