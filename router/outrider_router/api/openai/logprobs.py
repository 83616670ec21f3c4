"""Logprobs and token ids in the responses on /v1."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from outrider_proto import generate_pb2 as pb
from outrider_router.api.openai.base_body import OpenAIBody
from outrider_router.engine.request_output import CompletionOutput
from outrider_router.outputs.detokenizer import OutputToken
from outrider_router.outputs.vocabulary import Vocabulary


def top_tokens(ranking: pb.TopLogprobs | None, count: int | None) -> Iterable[tuple[int, float]]:
    """A shard returns as many for the prompt as for the output, so one may have too many."""
    return islice(zip(ranking.token_ids, ranking.logprobs, strict=True), count) if ranking else ()


class LogprobsFormatter:
    """Formats one request's logprobs and token ids, for the prompt and the output."""

    def __init__(self, body: OpenAIBody, vocabulary: Vocabulary, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._body = body
        self._bytes_of = vocabulary.bytes_of
        self._alternative_count = len(body.logprob_token_ids) or body.top_count
        self._scored: dict[int, msgspec.Raw] = {}  # by the prompt's index
        # Then a stream has a chunk even for a token that adds no text.
        self.is_requested = (
            body.top_count is not None or body.return_token_ids or body.prompt_logprobs is not None
        )

    def name(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._text(token_id)

    def alternatives(self, token: OutputToken) -> Iterable[tuple[int, float]]:
        """The likeliest ids at its position, or those of `logprob_token_ids`, with logprobs."""
        return top_tokens(token.top, self._alternative_count)

    def output_fields(self, tokens: Sequence[OutputToken]) -> dict[str, Any]:
        """vLLM's additions to a choice."""
        return {"token_ids": [token.id for token in tokens]} if self._body.return_token_ids else {}

    def prompt_fields(self, completion: CompletionOutput) -> dict[str, Any]:
        """vLLM's additions about its prompt. This may take long, the first time for each prompt."""
        report: dict[str, Any] = {}
        if self._body.return_token_ids:
            report["prompt_token_ids"] = completion.prompt_ids.tolist()
        if self._body.prompt_logprobs is not None:
            if (index := completion.index // self._choices_per_prompt) not in self._scored:
                positions = [None, *self._scored_positions(completion)]
                self._scored[index] = msgspec.Raw(msgspec.json.encode(positions))
            report["prompt_logprobs"] = self._scored[index]
        return report

    def _scored_positions(self, completion: CompletionOutput) -> Iterator[msgspec.Raw]:
        """Each is encoded at once, since as objects a long prompt's take ten times the memory."""
        later_ids = completion.prompt_ids[1:]
        scores = zip(later_ids, completion.prompt_logprobs, completion.prompt_top, strict=True)
        for token_id, logprob, ranking in scores:
            position = {token_id: self._ranked(token_id, logprob, None)}
            top = top_tokens(ranking, self._body.prompt_logprobs)
            for rank, (other, other_logprob) in enumerate(top, 1):
                position[other] = self._ranked(other, other_logprob, rank)
            yield msgspec.Raw(msgspec.json.encode(position))

    def _ranked(self, token_id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": self._text(token_id)}

    def _text(self, token_id: int) -> str:
        """Part of a character is written as escapes, which keeps tokens apart."""
        return self._bytes_of(token_id).decode(errors="backslashreplace")
