"""A model's tokenizer and EOS ids."""

import json
from pathlib import Path
from typing import Any

from outrider_proto.process.folders import image_processor_file, without_byte_order_marks
from outrider_router.errors import StartupError
from outrider_router.text.vocabulary import Vocabulary


class ModelTokenizer:
    """Its methods may take long, and may be called from any thread."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer  # only after __main__ has hidden torch from it

        try:
            with without_byte_order_marks(folder) as clean:
                self.pretrained: Any = AutoTokenizer.from_pretrained(
                    clean, trust_remote_code=trust_remote_code
                )
        except Exception as error:  # a broken file raises almost any type
            needs_trust = not trust_remote_code and "trust_remote_code" in str(error)
            cause = (
                "it has code of its own, which needs --trust-remote-code" if needs_trust else error
            )
            raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from error
        if not hasattr(self.pretrained, "backend_tokenizer"):
            raise StartupError(
                f"the tokenizer in {folder} is a {type(self.pretrained).__name__}, which exists "
                "only as Python code; convert it to a tokenizer.json"
            )
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # Given no files, transformers makes a tokenizer that has only special tokens.
        if not self.encode("a", add_special_tokens=False):
            raise StartupError(f"{folder} has no tokenizer.json, nor other tokenizer files")
        self._has_processor = image_processor_file(folder) is not None
        self.vocabulary = Vocabulary(self._backend)
        self.max_length = int(self.pretrained.model_max_length)
        self.longest_token_chars = max(map(len, self._backend.get_vocab()))
        self.eos_ids = frozenset(
            {*_configured_eos_ids(folder), self.pretrained.eos_token_id} - {None}
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        return token_ids

    def lacks_bos(self, templated: str) -> bool:
        """A vision model's template may leave its BOS to transformers' processor."""
        bos = self.pretrained.bos_token
        return self._has_processor and not (bos and templated.startswith(bos))

    def encode_end(self, text: str, count: int) -> list[int]:
        """The last tokens of a plain prompt, after the BOS if it gets one: `count` in all."""
        # No token is longer, so what is cut off here cannot be among those kept.
        text = text[-2 * count * self.longest_token_chars :]
        (encoding,) = self._backend.encode_batch_fast([text])
        token_ids: list[int] = encoding.ids
        added = min([*encoding.special_tokens_mask, 0].index(0), count - 1)
        return token_ids[:added] + token_ids[added:][added - count :]

    def spans(self, text: str, *, add_special_tokens: bool) -> list[tuple[int, int, int]]:
        """Each token's id, with the characters of `text` that it starts and stops at."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return [(i, a, b) for i, (a, b) in zip(encoding.ids, encoding.offsets, strict=True)]

    def whole_token(self, token_id: int) -> str:
        """The text of an added token. Raises `ValueError` for any other id."""
        if (token := self._backend.get_added_tokens_decoder().get(token_id)) is None:
            raise ValueError(f"the tokenizer has no added token {token_id}")
        return str(token.content)

    def to_json(self) -> str:
        content: str = self._backend.to_str()
        return content


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _configured_eos_ids(folder: Path) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        config = read_config(folder / name)
        ids = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        if ids is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(isinstance(token_id, int) and token_id >= 0 for token_id in ids):
                raise StartupError(f"eos_token_id in {folder / name} must be token ids")
            return list(ids)
    return []
