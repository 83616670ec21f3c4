"""A model's tokenizer and EOS ids."""

import sys
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from tokenizers import normalizers

from outrider_router.inputs.chunked_tokenizer import ID, Chunker, Tokens
from outrider_router.inputs.pair_layout import PairLayout
from outrider_router.inputs.text_blocks import BlockSplitter
from outrider_router.inputs.tokenizer_files import load_tokenizer, read_config
from outrider_router.outputs.vocabulary import Vocabulary
from outrider_runtime.errors import StartupError
from outrider_runtime.folders import image_processor_file

_MIN_MARGIN_CHARS = 256
_MIN_WINDOW_CHARS = 8192
AT_ONCE_CHARS = 65536  # chunks need offsets, which make tokenizing slower


class ModelTokenizer:
    """Encodes text for one model. Its methods may take long, and may run in any thread."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        loaded = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        self.pretrained, self._backend = loaded.pretrained, loaded.backend
        self.leading_ids, self.trailing_ids = loaded.leading_ids, loaded.trailing_ids
        self._has_processor = image_processor_file(folder) is not None
        self.vocabulary = Vocabulary(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self.max_length = int(self.pretrained.model_max_length)
        margin_chars = max(_MIN_MARGIN_CHARS, 2 * max(map(len, self._backend.get_vocab())))
        self.window_chars = max(_MIN_WINDOW_CHARS, 16 * margin_chars)
        self._chunker = Chunker(self._backend, margin_chars, self.window_chars)
        self.eos_ids = frozenset(
            {*_configured_eos_ids(folder), self.pretrained.eos_token_id} - {None}
        )
        template = str(self.pretrained.chat_template)
        between_messages = (
            token.content
            for token_id, token in added.items()
            if token_id in self.eos_ids or token.content in template
        )
        self.splitter = BlockSplitter(added.values(), between_messages)
        self.pair_layout = cache(partial(PairLayout.of, self._backend))

    def use_lower_case(self) -> None:
        """Before any text is encoded. As sentence-transformers' do_lower_case."""
        others = filter(None, [self._backend.normalizer])
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """For texts of up to `AT_ONCE_CHARS`: without special tokens, and on several cores."""
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        token_ids = self.first_ids(text, sys.maxsize)
        return (
            [*self.leading_ids, *token_ids, *self.trailing_ids] if add_special_tokens else token_ids
        )

    def first_ids(self, text: str, count: int) -> list[int]:
        """Up to `count` ids, without special tokens. The rest of a long text is not read."""
        if len(text) <= AT_ONCE_CHARS:
            return self._encode_at_once(text)[:count]
        token_ids: list[int] = []
        for chunk in self._chunker.chunks(text):
            token_ids += chunk[: count - len(token_ids), ID].tolist()
            if len(token_ids) == count:
                break
        return token_ids

    def ids_within(self, text: str, limit: int) -> list[int]:
        """All ids, without special tokens. Raises `TooManyTokensError` if it stops past `limit`."""
        if len(text) <= AT_ONCE_CHARS:
            return self._encode_at_once(text)
        chunks = self._chunker.chunks(text, limit)
        return [token_id for chunk in chunks for token_id in chunk[:, ID].tolist()]

    def last_ids(self, text: str, count: int) -> list[int]:
        """Up to `count` ids, without special tokens."""
        if len(text) <= AT_ONCE_CHARS:
            return list(deque(self._encode_at_once(text), count))
        token_ids: deque[int] = deque(maxlen=count)
        for chunk in self._chunker.chunks_near_end(text, count):
            token_ids += chunk[:, ID].tolist()
        return list(token_ids)

    def chunks(self, text: str) -> Iterator[Tokens]:
        """The tokens with their offsets in characters, without special tokens."""
        return self._chunker.chunks(text)

    def lacks_bos(self, templated: str) -> bool:
        """A vision model's template may leave its BOS to transformers' processor."""
        bos = self.pretrained.bos_token
        return self._has_processor and not (bos and templated.startswith(bos))

    def whole_token(self, token_id: int) -> str:
        """The text of an added token. Raises `ValueError` for any other id."""
        if (token := self._backend.get_added_tokens_decoder().get(token_id)) is None:
            raise ValueError(f"the tokenizer has no added token {token_id}")
        return str(token.content)

    def is_added(self, token_id: int) -> bool:
        return token_id in self._added_ids

    def to_json(self) -> str:
        content: str = self._backend.to_str()
        return content

    def _encode_at_once(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids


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
