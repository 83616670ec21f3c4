"""A limit on a request's reasoning, and its form in token ids, which the shards enforce."""

from dataclasses import dataclass

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class ThinkingBudget:
    """After `max_tokens` of reasoning the model is made to write `end` and then `after_end`."""

    max_tokens: int
    start: str  # empty if the prompt has opened the reasoning
    end: str
    after_end: str = ""

    def tokenized(self, tokenizer: ModelTokenizer) -> pb.ThinkingBudget:
        forced_ids = tokenizer.encode(self.end + self.after_end, add_special_tokens=False)
        end = _pattern(self.end, tokenizer)
        if tokenizer.is_added(forced_ids[0]):  # the rest begins the next message
            del end.positions[1:]
        start = _pattern(self.start.rstrip(), tokenizer) if self.start else None
        return pb.ThinkingBudget(
            max_tokens=self.max_tokens, start=start, ends=[end], forced_ids=forced_ids
        )


def _pattern(marker: str, tokenizer: ModelTokenizer) -> pb.TokenPattern:
    """A marker that is spelled out may share its first and last tokens with the text around it."""
    token_ids, vocabulary = tokenizer.encode(marker, add_special_tokens=False), tokenizer.vocabulary
    positions = [[token_id] for token_id in token_ids]
    if not any(map(tokenizer.is_added, token_ids)):
        for index in (0, -1):
            if text := vocabulary.bytes_of(token_ids[index]).decode(errors="ignore").strip():
                positions[index] = vocabulary.ids_containing((text,))
    return pb.TokenPattern(positions=[pb.TokenIds(ids=ids) for ids in positions])
