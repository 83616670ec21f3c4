"""The token ids of recent prompts, so that a conversation's history is tokenized once."""

import sys
import threading
from collections import OrderedDict
from itertools import count
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from outrider_router.inputs.chunked_tokenizer import TooManyTokensError
from outrider_router.inputs.tokenizer import AT_ONCE_CHARS, ModelTokenizer
from outrider_router.kv_cache.radix_tree import TokenIds, pack

CAPACITY_BYTES = 64 << 20
_MIN_BLOCK_CHARS = 4096
_ENTRY_BYTES = 512  # beside its text and ids


class _Key(NamedTuple):
    parent: bytes | int  # the scope, or the number of the block before
    text: str


class _Block(NamedTuple):
    number: int
    token_ids: npt.NDArray[np.uint32]


class TokenCache:
    """A tree of blocks of text, for any thread. The least recently used leaves are dropped.

    As in the prefix cache, a block is found only after the same text and in the same scope. So the
    time that a prompt takes tells nothing of another scope's texts, or of the middle of any.
    """

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        max_bytes: int = CAPACITY_BYTES,
        min_block_chars: int = _MIN_BLOCK_CHARS,
    ) -> None:
        self.held_bytes = 0
        self._tokenizer = tokenizer
        self._max_bytes = max_bytes
        self._min_block_chars = min_block_chars
        self._blocks: OrderedDict[_Key, _Block] = OrderedDict()  # least recently used first
        self._numbers = count()
        self._lock = threading.Lock()

    def ids_within(self, text: str, limit: int, scope: bytes) -> TokenIds:
        """As `ModelTokenizer.ids_within`. Nothing is kept of a text that is over the limit."""
        path: list[tuple[_Key, _Block]] = []
        parent: bytes | int = scope
        token_count, chars_left = 0, len(text)
        for block_text in self._tokenizer.splitter.blocks(text, self._min_block_chars):
            if token_count > limit and chars_left > AT_ONCE_CHARS:
                raise TooManyTokensError
            key = _Key(parent, block_text)
            with self._lock:
                block = self._blocks.get(key)
            if block is None:
                token_ids = self._tokenizer.ids_within(block_text, limit - token_count)
                block = _Block(next(self._numbers), np.array(token_ids, np.uint32))
            path.append((key, block))
            parent = block.number
            token_count += len(block.token_ids)
            chars_left -= len(block_text)
        if token_count <= limit:
            self._keep(path[:-1])  # the next turn's text goes on in the last block
        packed = pack([])
        packed.frombytes(np.concatenate([b.token_ids for _, b in path], dtype=np.uint64).tobytes())
        return packed

    def _keep(self, path: list[tuple[_Key, _Block]]) -> None:
        with self._lock:
            for key, block in reversed(path):  # so that a block outlasts those after it
                if key not in self._blocks:
                    self._blocks[key] = block
                    self.held_bytes += _size(key, block)
                self._blocks.move_to_end(key)
            while self.held_bytes > self._max_bytes:
                self.held_bytes -= _size(*self._blocks.popitem(last=False))


def _size(key: _Key, block: _Block) -> int:
    return sys.getsizeof(key.text) + block.token_ids.nbytes + _ENTRY_BYTES
