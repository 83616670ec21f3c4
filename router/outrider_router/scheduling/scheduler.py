"""Continuous batching that runs ahead: a step is planned before earlier ones have settled."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduling.adapter_slots import AdapterSlots
from outrider_router.scheduling.caution import BatchLimits, new_canary
from outrider_router.scheduling.images import Entry, ImageCache
from outrider_router.scheduling.pacing import ChunkBudget, Decoding, Pacer, Stride
from outrider_router.scheduling.plan import Plan
from outrider_router.scheduling.pool import PagePool
from outrider_router.scheduling.request import Request, Seat
from outrider_router.scheduling.sharing import Group, GroupFinder
from outrider_router.scheduling.waiting import WaitingLine

MAX_FAILED_STEPS = 3
_PROBATION_TOKENS = 2  # one from a prefill and one from a decode, since either may be what fails


class Load(NamedTuple):
    waiting: int = 0
    running: int = 0
    running_max_tokens: int = 0
    free_pages: int = 0
    cached_pages: int = 0  # that no request holds
    held_pages: int = 0
    host_pages: int = 0
    preemptions: int = 0  # ever


class Scheduler:
    """Send every plan to the shards and settle every one, both in the order planned."""

    def __init__(
        self,
        pool: PagePool,
        *,
        max_rows: int,
        max_prefill_tokens: int,
        costs: pb.StepCosts | None = None,
        draft_costs: Sequence[pb.DraftCost] = (),
        max_row_tokens: int = 2**32,
        rope_switch: pb.RopeSwitch | None = None,
        adapter_slots: int = 0,
        image_cache_tokens: int = 0,
        epoch: int = 1,
    ) -> None:
        """Drafts stay within `max_row_tokens`, the length that the shards' rows were made for."""
        self._pacer = Pacer(costs, draft_costs)
        self._max_row_tokens = max_row_tokens
        self._rope_switch = rope_switch
        self._pool = pool
        self._limits = BatchLimits(max_rows, max_prefill_tokens)
        self.epoch = epoch
        self._step_ids = count()
        self._find_groups = GroupFinder(pool.page_tokens)
        self._waiting = WaitingLine()
        self._adapter_slots = AdapterSlots(adapter_slots)
        self.images = ImageCache(image_cache_tokens)
        self._images_go_first = False
        self._running: dict[Request, Seat] = {}  # in order of admission
        self._free_rows = list(reversed(range(max_rows)))
        self._released_rows: list[int] = []  # that the shards have not been told of
        self._unfitting: tuple[Request, int] | None = None  # until the pool's `returns` rise
        self.in_flight: deque[Plan] = deque()
        self._preemptions = 0
        self._canary: Request | None = None

    @property
    def load(self) -> Load:
        pool = self._pool
        return Load(
            waiting=len(self._waiting) + len(self.images),
            running=len(self._running),
            running_max_tokens=sum(request.max_total_tokens for request in self._running),
            free_pages=pool.free_pages,
            cached_pages=pool.available_pages - pool.free_pages,
            held_pages=pool.page_count - pool.available_pages,
            host_pages=pool.host.used_pages if pool.host else 0,
            preemptions=self._preemptions,
        )

    def add(self, request: Request) -> None:
        cached_tokens = self._cached_tokens(request)
        start = 0 if request.owes_prompt_scores else request.uncut(cached_tokens)[0]
        if self.images.hold(request, start):
            self._waiting.add(request, cached_tokens / len(request.tokens))

    def refuse_image(self, entry: Entry, reason: str, *, is_our_fault: bool = False) -> None:
        for request, span in self.images.abandon(entry):
            self.finish(request)
            end = request.sink.fail if is_our_fault else request.sink.refuse
            end(f"image {span.image.number}: {reason}")

    def finish(self, request: Request) -> None:
        """End a request wherever it stands. Its tokens still in flight are dropped."""
        if request.finished:
            return
        request.finished = True
        if request in self._running:
            self._unseat(request)
        elif request not in self.images:
            self._waiting.remove(request)
        self.images.release(request)

    def plan(self) -> Plan | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        self._pool.begin_step()
        plan = Plan(2 if self._pool.side else 1)
        plan.step.dropped_images.extend(self.images.take_dropped())
        self._add_work(plan)
        if not (plan.has_work or plan.step.dropped_images):
            return None
        self._images_go_first = not (self._images_go_first and plan.encodes_for)
        plan.step.epoch, plan.step.id = self.epoch, next(self._step_ids)
        plan.step.transfers.extend(self._pool.take_transfers())
        plan.step.released_rows.extend(self._released_rows)
        self._released_rows.clear()
        self.in_flight.append(plan)
        return plan

    def settle(self, plan: Plan, result: pb.StepResult) -> None:
        self.in_flight.popleft().land()
        if plan.step.epoch != self.epoch:
            return
        if result.HasField("error"):
            self._start_over([plan], result.error)
            return
        if self._pool.host:
            self._pool.host.loaded_pages = result.loaded_pages
        outputs = zip(result.token_ids, result.logprobs, strict=True)
        # By the plan's requests, not by rows: a row may have a new owner by now.
        requests = [request for request, _ in plan]
        if requests and not requests[0].probation:
            self._limits.note_success()
        plan.settle_drafts(result, self._pacer.drafting)
        for place, notes in result.notes.items():
            if not requests[place].finished:
                requests[place].sink.annotate(notes)
        for request, token_count in zip(requests, result.token_counts, strict=True):
            for _ in range(token_count):
                self._deliver(request, *next(outputs))

    def lose(self, reason: str) -> None:
        """The shards are gone, and with them the steps in flight. Plan nothing until `resume`."""
        plans, self.in_flight = self.in_flight, deque()
        for plan in plans:
            plan.land()
        self._start_over([plan for plan in plans if plan.step.epoch == self.epoch], reason)

    def resume(self, pool: PagePool, epoch: int) -> None:
        self._pool, self.epoch, self._unfitting = pool, max(epoch, self.epoch), None
        self._send_canary()

    def _cached_tokens(self, request: Request) -> int:
        scope, _ = request.terms(self._rope_switch)
        return self._pool.cached_tokens(request.tokens, scope, request.image_ends)

    def _send_canary(self) -> None:
        """It runs first and alone: if the shards fail on everything, no client is blamed."""
        if self._canary is not None:
            self.finish(self._canary)
        self._canary = new_canary()
        self._canary.probation = _PROBATION_TOKENS
        self._waiting.put_back(self._canary)

    def _deliver(self, request: Request, token_id: int, logprob: float) -> None:
        if request.finished:
            return
        request.tokens.append(token_id)
        if request.probation:
            request.probation -= 1
            request.failed_steps *= bool(request.probation)
        wants_more = request.sink.accept(token_id, logprob)
        if not wants_more or len(request.tokens) == request.max_total_tokens:
            self.finish(request)

    def _add_work(self, plan: Plan) -> None:
        first = self._next_in_line()
        if not (self._try_suspect(plan) or self._try_suspect_image(plan, self._images_go_first)):
            decoding = self._decode(plan)
            if plan.takes_prompts:
                self._fill(plan, self._budget(decoding))
            self._try_suspect_image(plan, has_turn=not plan.has_work)
        if not plan.has_work and self._next_in_line() is not first:  # it waits for its images now
            self._add_work(plan)

    def _decode(self, plan: Plan) -> Decoding:
        seats = {
            request: seat
            for request, seat in self._running.items()
            if seat.unscheduled_tokens <= 0 and request.unplanned_tokens > 0
        }
        stride = self._stride(seats)
        tokens = stride.most_tokens
        seats = {r: seat for r, seat in seats.items() if self._make_room(plan, r, seat, tokens)}
        decoding, groups = self._describe(seats)
        if seats:
            plan.decode(seats, groups, stride)
        return decoding

    def _stride(self, seats: dict[Request, Seat]) -> Stride:
        """More than one token only while no prompt could be worked on."""
        first = self._adapter_slots.next_in(self._waiting)
        has_prompts = (first is not None and self._may_admit(first)) or self._cut_prompts()
        if not seats or has_prompts or any(self.images.to_encode()):
            return Stride()
        room = min(
            self._max_row_tokens - max([seat.scheduled_tokens for seat in seats.values()]),
            min([seat.most_tokens - seat.scheduled_tokens for seat in seats.values()]),
            self._pool.growth // len(seats) * self._pool.page_tokens,  # none is preempted
        )
        return self._pacer.stride(seats, self._describe(seats)[0], room)

    def _describe(self, seats: dict[Request, Seat]) -> tuple[Decoding, list[Group]]:
        groups = self._find_groups([seat.lease for seat in seats.values()])
        keys = sum([seat.scheduled_tokens for seat in seats.values()])
        shared = sum(len(places) * pages for places, pages in groups) * self._pool.page_tokens
        return Decoding(len(seats), keys - shared, shared), groups

    def _budget(self, decoding: Decoding) -> ChunkBudget:
        return self._pacer.budget(self._limits.prefill_tokens, decoding)

    def _cut_prompts(self) -> list[Request]:
        return [request for request, seat in self._running.items() if seat.unscheduled_tokens > 0]

    def _fill(self, plan: Plan, budget: ChunkBudget) -> None:
        """Images and prompts take turns at going first, so that neither holds the other up."""
        turns = (self._fill_with_prompts, self._fill_with_images)
        for fill in reversed(turns) if self._images_go_first else turns:
            if not budget.is_spent:
                fill(plan, budget)

    def _fill_with_images(self, plan: Plan, budget: ChunkBudget) -> None:
        for entry in self.images.in_turn():
            if budget.is_spent:
                break
            self._encode(plan, entry, next(iter(entry.holders)), budget)

    def _encode(self, plan: Plan, entry: Entry, request: Request, budget: ChunkBudget) -> None:
        work = budget.take_encoding(entry.work_left or 0)
        plan.encode(entry.name, work, request)
        self.images.note_encoded(entry, work)

    def _fill_with_prompts(self, plan: Plan, budget: ChunkBudget) -> None:
        """Admission stops at a prompt that is cut short, so there is at most one to go on with."""
        for request in self._cut_prompts():
            self._prefill(plan, request, budget)
        while (first := self._next_in_line()) and not (first.probation or budget.is_spent):
            if not self._admit(plan, first, budget):
                break

    def _next_in_line(self) -> Request | None:
        """Restarted shards may have found less memory than the limits were set for."""
        for request in self.images.take_ready():
            if request.is_resumed:
                self._waiting.put_back(request)
            else:
                self._waiting.add(request, self._cached_tokens(request) / len(request.tokens))
        capacity = self._pool.page_count * self._pool.page_tokens
        while first := self._adapter_slots.next_in(self._waiting):
            if len(first.tokens) <= capacity:
                break
            self._fail(first, f"the request has outgrown the KV cache of {capacity} tokens")
        return first

    def _try_suspect(self, plan: Plan) -> bool:
        """Each request of a failed step runs alone for its probation. True while one does."""
        newest = next(reversed(self._running), None)
        if newest is not None and newest.probation:
            seat = self._running[newest]
            if seat.unscheduled_tokens > 0:  # with no side page for it, the others must go on
                return self._prefill(plan, newest, self._budget(Decoding()))
            if newest.awaited_tokens < newest.probation and newest.unplanned_tokens:
                if not self._make_room(plan, newest, seat, 1):
                    return self._try_suspect(plan)
                plan.decode({newest: seat}, [], Stride())
            return True
        while (first := self._next_in_line()) and first.probation and self._may_admit(first):
            if self._cut_prompts():
                break
            if self.in_flight:  # a crash does not tell which of the steps in flight caused it
                return True
            if not self._admit(plan, first, self._budget(Decoding())):
                break
            if first in self._running:
                return True
        return False

    def _try_suspect_image(self, plan: Plan, has_turn: bool) -> bool:
        """Its steps are alone too. They may be many, so others come between them."""
        if any(request.probation for one in self.in_flight for request in one.encodes_for):
            return True
        entry = next(self.images.to_encode(), None)
        if not has_turn or entry is None or entry.suspect is None:
            return False
        if not self.in_flight:
            self._encode(plan, entry, entry.suspect, self._budget(Decoding(len(self._running))))
        return True

    def _may_admit(self, request: Request) -> bool:
        may_fit = (request, self._pool.returns) != self._unfitting
        return may_fit and len(self._running) < self._limits.rows

    def _admit(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
        """True if it has left the line: for a seat, or to wait for its images."""
        # With steps in flight, its row would come without its latest tokens.
        if request.steps_in_flight or not self._may_admit(request):
            return False
        scope, most_tokens = request.terms(self._rope_switch)
        lease = self._pool.lease(
            request.tokens,
            spare_pages=len(self._running),  # or the next row to grow would preempt the newcomer
            scope=scope,
            reuse=not request.owes_prompt_scores,
            may_start_at=lambda position: request.uncut(position)[0] == position,
            ends=request.image_ends,
        )
        if lease is None:
            self._unfitting = (request, self._pool.returns)
            return False
        self._waiting.remove(request)
        cached_tokens = lease.cached_tokens
        if not self.images.hold(request, cached_tokens):
            self._pool.release(lease, request.tokens, 0)
            return True
        seat = Seat(self._free_rows.pop(), lease, len(request.tokens), cached_tokens, most_tokens)
        self._running[request] = seat
        self._adapter_slots.take(request)
        request.admissions += 1
        if request.admissions == 1:
            request.sink.begin(cached_tokens)
        plan.add_row(request, seat, self.images.names(request))
        self._prefill(plan, request, budget)
        return True

    def _prefill(self, plan: Plan, request: Request, budget: ChunkBudget) -> bool:
        """The chunk shrinks to what there are side pages for. False if that is nothing."""
        if plan.step.decode.rows and self._pool.is_loading:  # they would wait for the copy too
            budget.is_spent = True
            return False
        seat = self._running[request]
        start = seat.scheduled_tokens
        before, after = request.uncut(start + budget.take(seat.unscheduled_tokens, start))
        wanted_end = before if before > start else after  # even if that is over the budget
        end = self._pool.cover(seat.lease, start, wanted_end, spare_pages=len(self._running) - 1)
        end = request.uncut(end)[0]
        budget.is_spent |= end < seat.sent_tokens
        if end > start:
            plan.prefill(request, seat, end - start)
            # Shared already: a layer writes all of a step's KV before any row attends to it.
            self._pool.share(seat.lease, request.tokens, end)
            self.images.release(request, before=end)
        return end > start

    def _make_room(self, plan: Plan, request: Request, seat: Seat, tokens: int) -> bool:
        """Find slots for the next tokens, preempting the newest requests: at worst, this one."""
        if request not in self._running:
            return False  # preempted just now
        if seat.scheduled_tokens >= seat.most_tokens:
            self._requeue(request)
            return False
        pages = seat.lease.pages
        held = len(pages)
        while seat.scheduled_tokens + tokens > len(pages) * self._pool.page_tokens:
            if not self._pool.grow(seat.lease, settled_tokens=len(request.tokens) - 1):
                self._preemptions += 1
                self._requeue(newest := next(reversed(self._running)))
                if newest is request:
                    return False
        if len(pages) > held:
            plan.add_pages(seat)
        return True

    def _requeue(self, request: Request) -> None:
        self._unseat(request)
        self._waiting.put_back(request)

    def _unseat(self, request: Request) -> None:
        seat = self._running.pop(request)
        self._adapter_slots.give_back(request)
        self.images.release(request)
        # A token that is sampled has no KV until a later step; one in flight has no known id.
        computed_tokens = min(seat.scheduled_tokens, len(request.tokens))
        self._pool.release(seat.lease, request.tokens, computed_tokens)
        self._free_rows.append(seat.row)
        self._released_rows.append(seat.row)

    def _start_over(self, failed: list[Plan], reason: str) -> None:
        """The tree may name pages that were never written, and later steps built on them."""
        for request in reversed(list(self._running)):
            self._requeue(request)
        self._pool.clear()
        self.images.clear()
        self._released_rows.clear()
        self.epoch += 1
        requests = {request for plan in failed for request in plan.requests}
        for request in requests:
            request.probation = _PROBATION_TOKENS
            request.failed_steps += len(requests) == 1
            if request.finished:
                continue
            if request.failed_steps >= MAX_FAILED_STEPS:
                self._fail(request, reason)
                self._limits.reset()  # it was not the batch
            elif request.failed_steps == MAX_FAILED_STEPS - 1 and request is not self._canary:
                self._send_canary()
        if len(requests) > 1:
            self._limits.note_failure([plan.step for plan in failed])

    def _fail(self, request: Request, reason: str) -> None:
        self.finish(request)
        request.sink.fail(reason)
