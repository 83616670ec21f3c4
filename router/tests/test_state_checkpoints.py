"""Prefix caching on a hybrid model, at real lengths, on a shard that checks each state it reads."""

import operator
import random
from itertools import accumulate

import pytest

from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts, state_group
from histories import Rig
from multi_group_shard import MultiGroupShard
from outrider_router.inputs.message_ends import find_message_ends

PAGE = 16
END, THINK = 1, 2
HEADER = [3, 3, 3]  # as "\n<|im_start|>assistant"
WITH_AND_WITHOUT_DRAFTS = pytest.mark.parametrize(
    "drafts", [{}, ALWAYS_DRAFTS], ids=["plain", "drafts"]
)


def chained(digest, token_id):
    return hash((digest, token_id))


def token_after(digest):
    return 4 + digest % 400


class StateShard(MultiGroupShard):
    """A state is a hash of its tokens. The KV cache, which is slow to check, is left out."""

    def _apply(self, step):
        super()._apply(step)
        for new in step.new_rows:
            row = self.rows[new.row]
            row.digests = list(accumulate(row.tokens, chained, initial=0))

    def drafts(self, row, count):
        """A random number of them are right."""
        digest, drafts = chained(row.digests[row.computed], row.tokens[-1]), []
        for _ in range(digest % (count + 2)):
            drafts.append(token_after(digest))
            digest = chained(digest, drafts[-1])
        return (drafts + [0] * count)[:count]

    def _write(self, work):
        for row, count in work:
            if row.computed >= row.sent_tokens:
                new = row.tokens[row.computed : row.computed + count]
                row.digests[row.computed :] = accumulate(
                    new, chained, initial=row.digests[row.computed]
                )

    def _commit(self, work):
        store, writers, readers = self._stores[1], {}, []
        for row, count in work:
            start, end, table = row.computed, row.computed + count, row.tables[1]
            if start:
                readers.append((page := table[(start - 1) // PAGE], row))
                assert store[page] == row.digests[start], "it resumed from another state"
            for index in range(start // PAGE, -(-end // PAGE)):
                assert writers.setdefault(table[index], row) is row
                store[table[index]] = row.digests[min((index + 1) * PAGE, end)]
        assert all(writers.get(page, row) is row for page, row in readers)

    def sample(self, row):
        return token_after(row.digests[row.computed]), 0.0


class Hybrid(Rig):
    """Finds the ends of messages as the engine does."""

    def __init__(self, states=200, page_count=2000, max_prefill_tokens=2048, **options):
        options |= {"extra_groups": [state_group(states)], "max_row_tokens": 2**16}
        super().__init__(
            page_count, PAGE, StateShard, max_prefill_tokens=max_prefill_tokens, **options
        )

    def add(self, prompt, new_tokens, *args, **options):
        ends = find_message_ends(prompt, [END], THINK)
        return super().add(prompt, new_tokens, *args, message_ends=ends, **options)

    def ask(self, prompt, new_tokens=2, **options):
        request = self.add(prompt, new_tokens, **options)
        self.finish_all()
        return request.sink

    def fill(self, count):
        """With other conversations' latest states, as in a server that has run for a while."""
        for prompt in random_prompts([40] * count, seed=77):
            self.ask(prompt)
        return self


def message(length, seed):
    return [*HEADER, *random_prompts([length], seed)[0], END]


def whole_pages(tokens):
    return len(tokens) // PAGE * PAGE


@pytest.mark.parametrize("states", [(200, 0), (8, 20)], ids=["empty", "full"])
@pytest.mark.parametrize("length", [20, 333, 2990])
def test_a_system_prompt_is_reused_from_its_second_request(length, states):
    rig, system = Hybrid(states[0]).fill(states[1]), message(length, 0)
    prompts = [system + message(own, own) + HEADER for own in (700, 3, 90)]
    cached = [rig.ask(prompt).cached_tokens for prompt in prompts]
    assert cached == [0, whole_pages(system), whole_pages(system)]


@pytest.mark.parametrize("others", [0, 300], ids=["empty", "full"])
@pytest.mark.parametrize("length", [130, 1000, 2300, 5100])
def test_a_plain_prefix_is_mostly_reused_by_its_second_request_and_then_all(length, others):
    rig = Hybrid(300).fill(others)
    prefix, *endings = random_prompts([length, 600, 50, 200])
    _, second, third = (rig.ask(prefix + ending).cached_tokens for ending in endings)
    assert length - second < max(128, length / 9)
    assert third == whole_pages(prefix)


@pytest.mark.parametrize("max_prefill_tokens", [100, 8192])
def test_requests_that_arrive_together_compute_a_prefix_once(max_prefill_tokens):
    rig = Hybrid(max_prefill_tokens=max_prefill_tokens)
    prefix, *endings = random_prompts([1111, *range(30, 330, 30)])
    requests = [rig.add(prefix + ending, 3) for ending in endings]
    rig.finish_all()
    assert [request.sink.cached_tokens for request in requests] == [0] + [1104] * 9
    assert rig.scheduler.stats.preemptions == 0


@pytest.mark.parametrize("length", [320, 321, 335])
def test_the_choices_of_a_prompt_compute_it_once(length):
    rig = Hybrid()
    choices = rig.add_choices(random_prompts([length]), 8, 3)
    rig.finish_all()
    assert [c.sink.cached_tokens for c in choices] == [0] + [(length - 1) // PAGE * PAGE] * 7
    assert [len(step.new_rows) for step in rig.steps[:2]] == [1, 7]


def test_unrelated_or_salted_prompts_do_not_wait_for_each_other():
    rig, prompts = Hybrid(), random_prompts([300] * 3)
    for prompt, scope in zip([*prompts, prompts[0]], [b"", b"", b"", b"salt"], strict=True):
        rig.add(prompt, 1, cache_scope=scope)
    assert len(rig.schedule().new_rows) == 4


@pytest.mark.parametrize("is_foreseen", [True, False], ids=["length", "stop"])
def test_the_next_turn_resumes_within_a_page_of_the_outputs_end(is_foreseen):
    """After a stop, the steps in flight go on for up to nine tokens."""
    rig = Hybrid(24, costs=FAST_DEVICE).fill(30)
    for count in range(30, 50):
        prompt, more = random_prompts([70, 20], seed=count)
        first = rig.ask(prompt, count) if is_foreseen else rig.ask(prompt, 99, stop_after=count)
        assert len(first.text) - rig.ask(first.text + more).cached_tokens <= PAGE


@pytest.mark.parametrize(
    ("states", "costs"), [(14, None), (60, FAST_DEVICE)], ids=["one pass", "five passes"]
)
def test_the_next_turns_hit_is_as_long_with_drafts_as_without(states, costs):
    """With five passes a step, the steps in flight may go on for several pages after a stop."""

    def hits(**drafts):
        rig, found = Hybrid(states, costs=costs, **drafts).fill(states), []
        for count in range(30, 47):
            prompt, more = random_prompts([70, 20], seed=count)
            both = rig.add(prompt, count), rig.add(more, 99, stop_after=count)
            rig.finish_all()
            for first in both:
                found.append(rig.ask([*first.sink.text, 5, 5], 1).cached_tokens)
                assert bool(drafts) == (0 < first.sink.accepted < first.sink.drafted)
        return found

    assert all(map(operator.ge, hits(**ALWAYS_DRAFTS), hits()))


def test_a_state_is_left_behind_once_the_row_is_past_it_whatever_its_drafts_do():
    rig = Hybrid(8, **ALWAYS_DRAFTS)
    request, (pool,), held = rig.add([5] * 10, 400), rig.kv_cache.bounded_pools, set()
    while not request.finished:
        rig.top_up(2)
        held.add(pool.page_count - pool.available)
        rig.update()
    assert held == {1, 2}


def test_a_turn_resumes_before_a_tool_loop_whose_thinking_is_stripped():
    rig = Hybrid(8)  # so that only the states that are needed stay
    question = message(200, 0) + message(150, 1)
    kept, stripped = list(question), list(question)
    for turn in range(10):
        reply = rig.ask([*kept, *HEADER, THINK], 60)
        assert turn == 0 or reply.cached_tokens >= len(kept) - 105 - PAGE
        result = message(100, 10 + turn)
        kept = [*reply.text, END, *result]
        stripped += [*HEADER, *reply.token_ids[40:], END, *result]
    next_turn = rig.ask([*stripped, *message(30, 2), *HEADER, THINK])
    assert next_turn.cached_tokens == whole_pages(question)


@WITH_AND_WITHOUT_DRAFTS
def test_a_long_conversation_does_not_displace_the_others(drafts):
    rig = Hybrid(24, **drafts)
    others = [rig.ask(prompt, 20).text for prompt in random_prompts([100] * 6)]
    text = []
    for more in random_prompts([150] * 40, seed=1):
        reply = rig.ask(text + more, 40)
        assert len(text) - reply.cached_tokens <= PAGE
        text = reply.text
    assert [rig.ask([*other, 5, 5]).cached_tokens for other in others] == [112] * 6


def test_a_long_output_keeps_the_state_before_its_thinking():
    rig, question = Hybrid(24), message(100, 0)
    thinking = rig.add([*question, *HEADER, THINK], 800)
    for prompt in random_prompts([40] * 40, seed=1):
        rig.add(prompt, 1)
        for _ in range(20):
            rig.top_up(1) and rig.update()
    rig.finish_all()
    answer = [*question, *HEADER, *thinking.sink.token_ids[-9:], END]
    assert rig.ask(answer + message(9, 2)).cached_tokens == whole_pages(question)


@pytest.mark.parametrize(("states", "page_count"), [(6, 2000), (200, 80)])
@WITH_AND_WITHOUT_DRAFTS
def test_a_conversation_resumes_from_host_memory(states, page_count, drafts):
    """Speculative checkpoints are not offloaded: there is room for two a conversation."""
    rig = Hybrid(states, page_count, host_page_counts=[1000, 16], **drafts)
    texts = [rig.ask(prompt, 30).text for prompt in random_prompts([600] * 6)]
    assert [rig.ask([*text, 5], 1).cached_tokens for text in texts] == [624] * 6
    assert any(t.group == 1 and not t.to_host for step in rig.steps for t in step.transfers)


@pytest.mark.parametrize(
    ("states", "share"), [(400, 1), pytest.param(56, 0.99, marks=pytest.mark.slow)]
)
def test_agents_that_start_together_recompute_next_to_nothing(states, share):
    """The `agent` benchmark, with shorter outputs."""
    rig = Hybrid(states, 8000, max_prefill_tokens=8192)
    shared, *own = random_prompts([4096, *[8 * 768] * 16])
    requests = [rig.add(shared + tokens[:768], 40) for tokens in own]
    latest = dict(zip(requests, own, strict=True))
    while rig.top_up(2):
        rig.update()
        for request in [request for request in latest if request.finished]:
            tokens, end = latest.pop(request), request.prompt_tokens - len(shared) + 768
            if end <= len(tokens):
                requests.append(rig.add(shared + tokens[:end], 40))
                latest[requests[-1]] = tokens
    repeated = sum(request.prompt_tokens for request in requests) - 4096 - 128 * 768
    assert len(requests) == 128
    assert sum(request.sink.cached_tokens for request in requests) >= share * repeated


@WITH_AND_WITHOUT_DRAFTS
def test_checkpoints_leave_the_states_to_running_requests(drafts):
    rig = Hybrid(17, **drafts)
    for prompt in random_prompts([300] * 16):
        rig.add(prompt, 60)
    rig.finish_all()
    assert max(len(step.decode.rows) for step in rig.steps) == 16


def test_without_prefix_caching_a_request_stays_in_one_state():
    rig = Hybrid(prefix_caching=False)
    rig.ask(message(500, 0) + message(50, 1), 50)
    assert len({page for step in rig.steps for page in step.new_pages[1].pages}) == 1


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]
)
@WITH_AND_WITHOUT_DRAFTS
def test_in_any_history_of_chats_a_resumed_state_is_that_of_its_tokens(seed, drafts):
    draw = random.Random(seed)
    rig = Hybrid(
        states := draw.choice([3, 5, 12, 60]),
        page_count=draw.choice([70, 400]),
        max_prefill_tokens=draw.choice([23, 160, 2048]),
        costs=draw.choice([None, FAST_DEVICE]),
        host_page_counts=draw.choice([(), (40, 3), (500, 50)]),
        stage_count=draw.choice([1, 1, 2]),
        **drafts,
    )
    depth, requests = draw.randint(1, 4), []
    while len(requests) < 60:
        if (action := draw.random()) < 0.1:
            text = draw.choice(requests[-8:]).sink.text if requests else []
            text = text[: draw.choice([len(text), draw.randint(0, len(text))])][:700]
            prompt = text + message(draw.randint(0, 200), draw.random())
            prompt += draw.choice([[], [*HEADER, THINK], [7] * 40])
            count, stop_after = draw.choice([1, 1, 3]), draw.randint(1, 80)
            requests += rig.add_choices([prompt], count, draw.randint(1, 60), stop_after=stop_after)
        elif action < 0.11 and requests:
            rig.scheduler.finish_request(draw.choice(requests))
        elif action < 0.6 and len(rig.in_flight) < depth:
            rig.schedule()
        elif rig.in_flight:
            rig.update()
    rig.finish_all(depth)
    assert all(request.finished for request in requests)
    assert states < 12 or any(request.sink.cached_tokens for request in requests)
    rig.assert_no_page_leaked()
