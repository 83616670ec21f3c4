"""Shards with no model, for testing the router."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from outrider_proto import generate_pb2 as pb
from outrider_proto.generate_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from outrider_runtime import __version__
from outrider_runtime.sockets import SERVER_OPTIONS

FAKE_VOCAB_SIZE = 3  # so that prompts and outputs often coincide
LOAD_STEPS = 2  # that pages from host memory take to arrive
POISON = 999  # a prompt that starts with it fails every step that it is in


@dataclass
class _Row:
    tokens: list[int]
    prompt_tokens: int
    computed: int
    seed: int
    pages: dict[int, int] = field(default_factory=dict)
    top_count: int | None = None  # if its prompt is scored


def expected_output(prompt, count, seed=0):
    """What `FakeShard` gives if every slot that it reads holds what it should."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token([tuple(tokens[: i + 1]) for i in range(len(tokens))], seed))
    return tokens[len(prompt) :]


def expected_scores(prompt, top_count):
    """What `FakeShard` gives for each token but the first: its logprob, and the top tokens."""
    slots = [tuple(prompt[: i + 1]) for i in range(len(prompt))]
    return [_score(slots[:at], prompt[at], top_count) for at in range(1, len(prompt))]


def _score(slots, token_id, top_count):
    top = [hash((rank, *slots)) % 500 for rank in range(top_count)]
    return -(hash((token_id, *slots)) % 4096) / 16, top


def _next_token(slots, seed):
    return hash((seed, *slots)) % FAKE_VOCAB_SIZE


class FakeShard:
    """A two-layer model over paged memory, whose tokens depend on every slot that it reads.

    The first layer stores a slot's token, and the second all the tokens that the slot saw.
    A wrong read can give the right token by chance, so it also makes the logprob negative.
    """

    def __init__(self, page_count, page_tokens):
        self.fail_next = False
        self.rows = {}
        self.scored_tokens = 0
        self._page_count = page_count
        self._page_tokens = page_tokens
        self._layers = ({}, {})
        self._epoch = None
        self._host = {}
        self._loads = []  # how many pages each step of the epoch has asked for

    def launch(self, step):
        result = self.run(step)
        return lambda: result

    def run(self, step):
        self._apply(step)
        draft_tokens = step.decode.draft_tokens
        assert not (step.decode.extra_passes and step.prefill.rows)
        self._check_shared_prefixes(step.decode)
        if step.decode.last_tokens:
            rows = [self.rows[row] for row in step.decode.rows]
            assert step.decode.last_tokens == [row.tokens[-1] for row in rows]
            assert step.decode.positions == [row.computed for row in rows]
            assert not step.decode.extra_passes
        chunks = list(zip(step.prefill.rows, step.prefill.token_counts, strict=True))
        work = [(self.rows[r], count) for r, count in chunks + [(r, 1) for r in step.decode.rows]]
        assert len({id(row) for row, _ in work}) == len(work)
        poisoned = any(row.tokens[0] == POISON for row, _ in work)
        failing, self.fail_next = self.fail_next or poisoned, False
        sampled, accepted = [[] for _ in work], [[] for _ in step.decode.rows]
        extras = {}
        for _ in range(1 + step.decode.extra_passes):
            prefills, decodes = work[: len(chunks)], work[len(chunks) :]
            for row, _ in decodes if draft_tokens else ():
                row.tokens += self.drafts(row, draft_tokens)
            if not failing:
                self._write([*prefills, *((row, 1 + draft_tokens) for row, _ in decodes)])
                for place, (row, count) in enumerate(prefills):
                    if row.top_count is not None:
                        extras[place] = self._score_chunk(row, count)
            if draft_tokens:
                decodes = [(row, 1 + self._reject_wrong_drafts(row)) for row, _ in decodes]
                for (_, count), counts in zip(decodes, accepted, strict=True):
                    counts.append(count - 1)
            if not failing:
                self._commit(prefills + decodes)
            for place, (row, count) in enumerate(prefills + decodes):
                self._advance(row, count, sampled[place], is_prefill=place < len(chunks))
        if failing:  # steps after this one still run, on whatever it left in the pages
            return pb.StepResult(epoch=step.epoch, id=step.id, error="boom")
        return pb.StepResult(
            epoch=step.epoch,
            id=step.id,
            token_counts=map(len, sampled),
            token_ids=[token_id for own in sampled for token_id, _ in own],
            logprobs=[logprob for own in sampled for _, logprob in own],
            accepted_drafts=[count for counts in accepted for count in counts],
            extras=extras,
            loaded_pages=sum(self._loads[:-LOAD_STEPS]),
        )

    def _score_chunk(self, row, count):
        extras = pb.RowExtras(prompt_position=row.computed + 1)
        for at in range(row.computed + 1, min(row.computed + count + 1, len(row.tokens))):
            logprob, top = self.score(row, at)
            extras.prompt_logprobs.append(logprob)
            extras.prompt_top.add(token_ids=top, logprobs=[-1 - rank for rank in range(len(top))])
        self.scored_tokens += len(extras.prompt_logprobs)
        return extras

    def score(self, row, at):
        return _score(self._read(1, row, at), row.tokens[at], row.top_count)

    def drafts(self, row, count):
        """Right for a while, and then wrong."""
        right = hash(tuple(row.tokens)) % (count + 2)
        return (expected_output(row.tokens, right, row.seed) + [POISON] * count)[:count]

    def _reject_wrong_drafts(self, row):
        """Returns how many are right. The KV of the others stays in the row's pages."""
        start = row.computed
        row.computed += 1
        while row.computed < len(row.tokens) and self.sample(row)[0] == row.tokens[row.computed]:
            row.computed += 1
        del row.tokens[row.computed :]
        row.computed = start
        return len(row.tokens) - start - 1

    def _commit(self, work):
        """For recurrent states: of the tokens that were written, these are no rejected drafts."""

    def _advance(self, row, count, sampled, *, is_prefill):
        for tokens in [count] if is_prefill else [1] * count:
            row.computed += tokens
            assert row.computed <= len(row.tokens)
            if row.computed == len(row.tokens) or not is_prefill:
                sampled.append(self.sample(row))
        if row.computed == len(row.tokens):
            row.tokens.append(sampled[-1][0])

    def sample(self, row):
        slots = self._read(1, row, row.computed)
        intact = slots == [tuple(row.tokens[: i + 1]) for i in range(row.computed)]
        return _next_token(slots, row.seed), 0.0 if intact else -1.0

    def _apply(self, step):
        if step.epoch != self._epoch:
            self._epoch, self.rows, self._loads = step.epoch, {}, []
        self._loads.append(sum(len(t.pages) for t in step.transfers if not t.to_host))
        for transfer in step.transfers:
            for page, host_page in zip(transfer.pages, transfer.host_pages, strict=True):
                self._transfer(transfer.group, page, host_page, transfer.to_host)
        for copy in step.page_copies:
            self._transfer(copy.group, copy.source, "on the way", to_host=True)
            self._transfer(copy.group, copy.target, "on the way", to_host=False)
        for row in step.released_rows:
            del self.rows[row]
        for new in step.new_rows:
            assert new.row not in self.rows
            assert new.cached_tokens < len(new.token_ids)
            self.rows[new.row] = _Row(
                list(new.token_ids), new.prompt_tokens, new.cached_tokens, new.sampling.seed
            )
            if new.score_prompt:
                self.rows[new.row].top_count = new.sampling.top_logprobs
        added = step.new_pages[0]
        for row, index, page in zip(added.rows, added.indices, added.pages, strict=True):
            assert page < self._page_count
            self.rows[row].pages[index] = page

    def _transfer(self, group, page, host_page, to_host):
        slots = self._slots_of(group, page)
        if to_host:
            self._host[group, host_page] = [store.get(slot, -1) for store, slot in slots]
        else:
            for (store, slot), content in zip(slots, self._host[group, host_page], strict=True):
                store[slot] = content

    def _slots_of(self, group, page):
        return [(layer, (page, at)) for layer in self._layers for at in range(self._page_tokens)]

    def _check_shared_prefixes(self, decode):
        places = [place for prefix in decode.shared_prefixes for place in prefix.row_indices]
        assert len(set(places)) == len(places)
        for prefix in decode.shared_prefixes:
            rows = [self.rows[decode.rows[place]] for place in prefix.row_indices]
            assert len({tuple(row.pages[i] for i in range(prefix.page_count)) for row in rows}) == 1
            assert min(row.computed for row in rows) >= prefix.page_count * self._page_tokens

    def _write(self, work):
        positions = [(row, row.computed + i) for row, count in work for i in range(count)]
        for row, at in positions:
            self._layers[0][self._slot(row, at)] = row.tokens[at]
        for row, at in positions:
            self._layers[1][self._slot(row, at)] = tuple(self._read(0, row, at + 1))

    def _slot(self, row, position):
        return row.pages[position // self._page_tokens], position % self._page_tokens

    def _read(self, layer, row, count):
        return [self._layers[layer].get(self._slot(row, at), -1) for at in range(count)]


class ScriptedShard(FakeShard, ShardServicer):
    """Serves gRPC on a socket. Every request's output is `script`, over and over."""

    PAGE_COUNT = 256
    VOCAB_SIZE = 509

    def __init__(self, socket, costs=None, draft_costs=(), vision=None, adapter_slots=0):
        super().__init__(self.PAGE_COUNT, 16)
        self.script = [0]
        self.logprob = -0.5
        self.costs = costs
        self.draft_costs = draft_costs
        self.vision = vision
        self.adapter_slots = adapter_slots
        self.steps = []
        self.images = []
        self.after_step = lambda step, result: None
        self.before_step = lambda step: None
        self.gate = threading.Event()  # steps run only while it is set
        self.gate.set()
        self._socket = socket
        self.start()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS)
        add_ShardServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix:{self._socket}")
        self._server.start()

    @property
    def last_row(self):
        return next(step.new_rows[-1] for step in reversed(self.steps) if step.new_rows)

    def stop(self):
        stopped = self._server.stop(None)
        self.gate.set()
        stopped.wait()

    def hold_at(self, step_count):
        self.before_step = lambda step: len(self.steps) == step_count and self.gate.clear()

    def sample(self, row):
        return self.script[(row.computed - row.prompt_tokens) % len(self.script)], self.logprob

    def score(self, row, at):
        return _score([tuple(row.tokens[:at])], row.tokens[at], row.top_count)

    def drafts(self, row, count):
        start = len(row.tokens) - row.prompt_tokens
        return [self.script[(start + i) % len(self.script)] for i in range(count)]

    def _write(self, work):
        for row, count in work:
            self._slot(row, row.computed + count - 1)  # it must have been given the page

    def Info(self, request, context):
        return pb.InfoResponse(
            version=__version__,
            stage_count=1,
            world_size=1,
            vocab_size=self.VOCAB_SIZE,
            max_positions=self.PAGE_COUNT * 16,
            cache_groups=[pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL, page_tokens=16)],
            vision=self.vision,
            adapter_slots=self.adapter_slots,
            loads_adapters=self.adapter_slots > 0,
        )

    def SetAdapters(self, request, context):
        for adapter in request.adapters:
            adapter.digest = adapter.source
        return request

    def Warmup(self, request, context):
        return pb.WarmupResponse(
            page_counts=[self.PAGE_COUNT],
            max_prefill_tokens=512,
            costs=self.costs,
            draft_costs=self.draft_costs,
        )

    def PutMedia(self, request, context):
        self.images.append(request)
        return pb.PutMediaResponse(cost=1)

    def PrepareGrammar(self, request, context):
        return pb.PrepareGrammarResponse()

    def Run(self, steps, context):
        for step in steps:
            self.steps.append(step)
            self.before_step(step)
            self.gate.wait()
            result = self.run(step)
            self.after_step(step, result)
            yield result
