"""The likeliest tokens at a position."""

from collections.abc import Sequence

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import Processor, Rows, log_softmax

_IMPOSSIBLE_BELOW = -1e15


def ranking(token_ids: list[int], logprobs: list[float]) -> pb.Ranking:
    count = sum(logprob > _IMPOSSIBLE_BELOW for logprob in logprobs)
    return pb.Ranking(token_ids=token_ids[:count], logprobs=logprobs[:count])


class TopLogprobs(Processor[tuple[int, float]]):
    """Changes nothing. It comes last, to see the distribution that is sampled from."""

    def admit(self, new: pb.NewRow) -> tuple[int, float] | None:
        asked = new.sampling
        return (asked.top_logprobs, asked.temperature or 1) if asked.top_logprobs else None

    def __call__(self, logits: Tensor, states: Sequence[tuple[int, float]], rows: Rows) -> Tensor:
        counts, temperatures = zip(*states, strict=True)
        best = log_softmax(logits / rows.column(temperatures)).topk(max(counts))
        notes = rows.outcome.result.notes

        def fill(token_ids: list[list[int]], logprobs: list[list[float]]) -> None:
            for index, (place, count) in enumerate(zip(rows.places.tolist(), counts, strict=True)):
                notes[place].top.append(ranking(token_ids[index][:count], logprobs[index][:count]))

        rows.outcome.when_done(fill, best.indices, best.values)
        return logits
