"""One step: the message for the shards, and whose rows it holds."""

from collections.abc import Iterator
from itertools import chain

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduling.pacing import ChunkBudget
from outrider_router.scheduling.request import Request, Seat
from outrider_router.scheduling.sharing import find_groups

LEAST_SHARED_TOKENS = 128


class Plan:
    """Adding work advances the request's progress as if that work had been done."""

    def __init__(self, budget: ChunkBudget, passes: int) -> None:
        """Each decoding row gets `passes` tokens. With more than one, there is no prefill."""
        self.step = pb.Step(new_pages=[pb.NewPages()], decode=pb.Decode(repeats=passes - 1))
        self.budget = budget
        self.passes = passes
        self._decoding: list[Seat] = []
        # Each request with the number of tokens that this step samples for it.
        self._prefilled: list[tuple[Request, int]] = []
        self._decoded: list[tuple[Request, int]] = []

    def __iter__(self) -> Iterator[tuple[Request, int]]:
        """In the order of the result's rows."""
        return chain(self._prefilled, self._decoded)

    @property
    def has_work(self) -> bool:
        return bool(self._prefilled or self._decoded)

    def add_row(self, request: Request, seat: Seat) -> None:
        self.step.new_rows.add(
            row=seat.row,
            token_ids=request.tokens,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=seat.scheduled_tokens,
            sampling=request.sampling,
            score_prompt=request.owes_prompt_scores,
        )
        self.add_pages(seat, 0)

    def add_pages(self, seat: Seat, first: int) -> None:
        added, pages = self.step.new_pages[0], seat.lease.pages
        added.rows.extend([seat.row] * (len(pages) - first))
        added.indices.extend(range(first, len(pages)))
        added.pages.extend(pages[first:])

    def prefill(self, request: Request, seat: Seat) -> None:
        """As much of the request's prompt as the budget allows."""
        count = self.budget.take(seat.sent_tokens - seat.scheduled_tokens, seat.scheduled_tokens)
        self.step.prefill.rows.append(seat.row)
        self.step.prefill.token_counts.append(count)
        seat.scheduled_tokens += count
        self._prefilled.append(_awaiting(request, int(seat.scheduled_tokens == seat.sent_tokens)))

    def decode(self, request: Request, seat: Seat) -> None:
        self._decoding.append(seat)
        seat.scheduled_tokens += self.passes
        self.budget.add_decoding(seat.scheduled_tokens)
        self._decoded.append(_awaiting(request, self.passes))

    def close(self, page_tokens: int) -> None:
        """Write the decoding rows into the step."""
        decode, leases = self.step.decode, [seat.lease for seat in self._decoding]
        decode.rows.extend([seat.row for seat in self._decoding])
        for places, page_count in find_groups(leases, -(-LEAST_SHARED_TOKENS // page_tokens)):
            decode.shared_prefixes.add(places=places, page_count=page_count)


def _awaiting(request: Request, samples: int) -> tuple[Request, int]:
    request.awaited_tokens += samples
    request.steps_in_flight += 1
    return request, samples
