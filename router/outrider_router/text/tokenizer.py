"""A model's tokenizer, chat template and EOS ids."""

import json
from pathlib import Path
from typing import Any

from outrider_router.errors import StartupError, TemplateError
from outrider_router.text.vocabulary import Vocabulary


class ModelTokenizer:
    """`encode` and `render_chat` may take long, and may be called from any thread."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer  # only after __main__ has hidden torch from it

        try:
            self._chat: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._chat.backend_tokenizer
        except Exception as error:  # a broken file raises almost any type
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        # Given no files, transformers makes a tokenizer that has only special tokens.
        if not self.encode("a", add_special_tokens=False):
            raise StartupError(f"{folder} has no tokenizer.json, nor other tokenizer files")
        self.vocabulary = Vocabulary(self._backend)
        self.max_length = int(self._chat.model_max_length)
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.eos_ids = frozenset({*_configured_eos_ids(folder), self._chat.eos_token_id} - {None})

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        if self._chat.chat_template is None:
            raise TemplateError("this model has no chat template; use a completion route")
        try:
            text: str = self._chat.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and the messages are its input
            raise TemplateError(f"the chat template refused the messages: {error}") from error
        return text


def _configured_eos_ids(folder: Path) -> list[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        try:
            ids = json.loads(path.read_bytes()).get("eos_token_id")
        except FileNotFoundError:
            continue
        except (OSError, ValueError, AttributeError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []
