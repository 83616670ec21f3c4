"""Where a tokenizer puts special tokens around a pair of texts, and each token's type."""

from typing import NamedTuple, Self

from tokenizers import Tokenizer


class PairLayout(NamedTuple):
    """Special tokens stand before, between and after the two texts."""

    special_ids: tuple[list[int], list[int], list[int]]
    special_types: tuple[bytes, bytes, bytes]
    text_types: tuple[bytes, bytes]  # of one token

    @classmethod
    def of(cls, backend: Tokenizer, *, add_special_tokens: bool) -> Self:
        probe = backend.encode("a", "a", add_special_tokens=add_special_tokens)
        ids, types = probe.ids, bytes(probe.type_ids)
        own = [index for index, text in enumerate(probe.sequence_ids) if text is not None]
        first, second = own[: len(own) // 2], own[len(own) // 2 :]
        a, b, c = slice(first[0]), slice(first[-1] + 1, second[0]), slice(second[-1] + 1, None)
        text_types = bytes([types[first[0]]]), bytes([types[second[0]]])
        return cls((ids[a], ids[b], ids[c]), (types[a], types[b], types[c]), text_types)

    def types(self, first_tokens: int, second_tokens: int) -> bytes:
        """A byte for each token of a pair whose texts have so many."""
        (before, between, after), (first, second) = self.special_types, self.text_types
        return before + first * first_tokens + between + second * second_tokens + after
