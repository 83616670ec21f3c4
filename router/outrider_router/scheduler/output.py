"""One scheduled step: the message for the shards, and the request behind each of its rows."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, pairwise, repeat

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import TokenIds
from outrider_router.kv_cache.score_cache import Scoring
from outrider_router.kv_cache.shared_prefixes import SharedPrefixGroup
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.request import MediaSpan, Request, RunningRequest
from outrider_router.scheduler.speculation_policy import DraftPolicy
from outrider_router.scheduler.step_budget import DecodeSteps

_TRACED_ADMISSIONS = 3  # a request's spans are few, however often it is preempted
_TOKEN_IDS_TAG = pb.NewRow.TOKEN_IDS_FIELD_NUMBER << 3 | 2  # a length, and that many bytes


class SchedulerOutput:
    """A step being built or in flight. Adding a request advances it as if the step had run."""

    def __init__(self, cache_groups: int = 1, *, sends_last_tokens: bool = False) -> None:
        self._sends_last_tokens = sends_last_tokens
        self.step = pb.Step(new_pages=[pb.NewPages()] * cache_groups)
        # Each request with the most tokens that this step samples for it.
        self._prefilled: list[tuple[Request, int]] = []
        self._decoded: list[tuple[Request, int]] = []
        self.encodes_for: list[Request] = []  # they have no rows yet
        self.is_long = False  # then the next step is scheduled only after the result of this one
        self._decode_steps = DecodeSteps()
        self._running: dict[Request, RunningRequest] = {}  # the decoding requests
        self._scorings: dict[int, Scoring] = {}  # by row index in the result

    def __iter__(self) -> Iterator[tuple[Request, int]]:
        """In the order of the result's rows."""
        return chain(self._prefilled, self._decoded)

    @property
    def has_work(self) -> bool:
        """A new row may have no chunk yet, if a cache group lacks pages for its first image."""
        return bool(self._prefilled or self._decoded or self.encodes_for or self.step.new_rows)

    @property
    def requests(self) -> list[Request]:
        return [*(request for request, _ in self), *self.encodes_for]

    @property
    def takes_prompts(self) -> bool:
        return self._decode_steps.takes_prompts

    def encode(self, name: str, cost: int, request: Request) -> None:
        self.step.encodes.add(name=name, cost=cost)
        self.encodes_for.append(request)

    def add_row(
        self, request: Request, state: RunningRequest, media_names: Mapping[MediaSpan, str]
    ) -> None:
        media = [_span_message(span, media_names.get(span)) for span in request.media]
        self.step.page_copies.extend(state.allocation.copies)
        new_row = self.step.new_rows.add(
            row=state.row,
            media=media,
            encoder_tokens=request.encoder_input.token_count if request.encoder_input else 0,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=state.scheduled_tokens,
            unpooled_tokens=request.unpooled_tokens,
            sampling=request.sampling,
            adapter=request.adapter,
            score_prompt=request.needs_prompt_logprobs,
            traceparent=request.traceparent if request.admissions <= _TRACED_ADMISSIONS else "",
        )
        new_row.MergeFromString(_serialized_ids(request.token_ids))

    def add_pages(self, state: RunningRequest) -> None:
        for group, table in state.allocation.tables.items():
            if table.sent_end < table.end:
                added, (first, pages) = self.step.new_pages[group], table.take_unsent()
                added.rows.extend([state.row] * len(pages))
                added.indices.extend(range(first, first + len(pages)))
                added.pages.extend(pages)

    def prefill(self, request: Request, state: RunningRequest, token_count: int) -> None:
        self.add_pages(state)
        self.step.prefill.rows.append(state.row)
        self.step.prefill.token_counts.append(token_count)
        state.scheduled_tokens += token_count
        if state.scoring:
            self._scorings[len(self._prefilled)] = state.scoring
        samples = int(state.unscheduled_tokens == 0)
        request.tokens_in_flight += samples
        request.steps_in_flight += 1
        self._prefilled.append((request, samples))

    def decode(
        self,
        running: dict[Request, RunningRequest],
        groups: list[SharedPrefixGroup],
        decode_steps: DecodeSteps,
    ) -> None:
        decode, tokens = self.step.decode, decode_steps.max_tokens
        decode.rows.extend([state.row for state in running.values()])
        decode.extra_passes, decode.draft_tokens = (
            decode_steps.passes - 1,
            decode_steps.draft_tokens,
        )
        if self._sends_last_tokens:
            decode.last_tokens.extend([request.tokens[-1] for request in running])
            decode.positions.extend([len(request.tokens) - 1 for request in running])
        for row_indices, page_count in groups:
            decode.shared_prefixes.add(row_indices=row_indices, page_count=page_count)
        self._decode_steps, self._running = decode_steps, running
        for request, state in running.items():
            state.scheduled_tokens += tokens
            request.tokens_in_flight += tokens
            request.steps_in_flight += 1
        for state in running.values() if decode_steps.draft_tokens else ():
            state.drafts_in_flight += tokens - decode_steps.passes
        self._decoded += zip(running, repeat(tokens))

    def request_outputs(self, result: pb.StepResult, policy: DraftPolicy) -> list[EngineCoreOutput]:
        """A record for each row of the result. Call it once: it also updates drafts and scores."""
        token_ids, logprobs = result.token_ids[:], result.logprobs[:]
        outputs = [
            EngineCoreOutput(token_ids[start:end], logprobs[start:end])
            for start, end in pairwise(accumulate(result.token_counts[:], initial=0))
        ]
        self._update_drafts(result, policy, outputs)
        self._update_scores(result, outputs)
        for index, extras in result.extras.items():
            outputs[index].extras += (extras,)
        return outputs

    def _update_scores(self, result: pb.StepResult, outputs: list[EngineCoreOutput]) -> None:
        """Caches the fresh prompt scores, and gives a request the cached ones that precede them."""
        for index, scoring in self._scorings.items():
            scoring.keep(result.extras[index])
            request, _ = self._prefilled[index]
            if not request.finished and (cached := scoring.take_cached()) is not None:
                outputs[index].extras = (cached,)

    def _update_drafts(
        self, result: pb.StepResult, policy: DraftPolicy, outputs: list[EngineCoreOutput]
    ) -> None:
        """Takes back the progress that was scheduled for the drafts that were not accepted."""
        passes, draft_tokens, estimate, _ = self._decode_steps
        policy.costs.note(estimate, result.seconds / passes)
        if not draft_tokens:
            return
        accepted, drafted, of_unfinished = result.accepted_drafts[:], passes * draft_tokens, []
        for index, (request, state) in enumerate(self._running.items()):
            counts = accepted[index * passes : (index + 1) * passes]
            state.scheduled_tokens -= drafted - sum(counts)
            state.drafts_in_flight -= drafted
            if not request.finished:
                request.drafts.add(draft_tokens, counts)
                of_unfinished += counts
                output = outputs[len(self._prefilled) + index]
                output.draft_tokens, output.accepted_draft_tokens = drafted, sum(counts)
        policy.common.add(draft_tokens, of_unfinished)

    def mark_done(self) -> None:
        """The step is in flight no more, with a result or without."""
        for request, samples in self:
            request.steps_in_flight -= 1
            request.tokens_in_flight -= samples


def _serialized_ids(token_ids: TokenIds) -> bytes:
    """A `NewRow` with only these. To set the field would make a Python object of each id."""
    content = np.asarray(token_ids).astype("<u4").tobytes()
    header, length = [_TOKEN_IDS_TAG], len(content)
    while length >= 0x80:  # a varint
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content


def _span_message(span: MediaSpan, name: str | None) -> pb.MediaSpan:
    return pb.MediaSpan(
        name=name,
        start=span.start,
        end=span.end,
        token_id=span.item.token_id,
        grids=[pb.Grid(**grid._asdict()) for grid in span.item.grids],
        attends_both_ways=span.item.is_indivisible,
        bidirectional_tokens=span.item.bidirectional_tokens,
    )
