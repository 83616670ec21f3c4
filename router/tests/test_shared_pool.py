"""KV pages and recurrent states share the memory by need."""

import random
from functools import partial

import pytest

from driving import FAST_DEVICE, FULL_GROUP, Driver, random_prompts, state_group
from histories import Rig, run_history
from multi_group_shard import MultiGroupShard
from outrider_proto import generate_pb2 as pb


class OverlaidShard(MultiGroupShard):
    """Writing a page destroys the states of its run, and writing a state destroys the pages."""

    def __init__(self, shared, *shape, extra_groups):
        # The ids of states are sparse.
        groups = [(g, count and 2 * shared.run_count) for g, count in extra_groups]
        super().__init__(*shape, extra_groups=groups)
        self._shared = shared
        self._is_state = [False, *(g.kind == g.KIND_STATE for g, _ in groups)]
        self._holds_states = {}  # by run
        self._copying = set()  # runs with a transfer that nothing has waited for

    def _run_of(self, group, page):
        shared = self._shared
        run = page % shared.run_count if self._is_state[group] else page // shared.run_pages
        assert run < shared.run_count - 1
        return run

    def _claim(self, group, page):
        run, is_state = self._run_of(group, page), self._is_state[group]
        if self._holds_states.get(run, is_state) != is_state:
            assert run not in self._copying
            size, count = self._shared.run_pages, self._shared.run_count
            lost = range(run * size, (run + 1) * size) if is_state else (run, run + count)
            for other in (g for g, kind in enumerate(self._is_state) if kind != is_state):
                for store, slot in (one for p in lost for one in self._slots_of(other, p)):
                    store.pop(slot, None)
        self._holds_states[run] = is_state

    def _transfer(self, group, page, host_page, to_host):
        if not to_host:
            self._claim(group, page)
        if host_page != "on the way":
            self._copying.add(self._run_of(group, page))
        super()._transfer(group, page, host_page, to_host)

    def _apply(self, step):
        if step.epoch != self._epoch:
            self._copying.clear()
        loaded = 0
        for resize in step.resizes:
            for transfer in resize.transfers:
                loaded += 0 if transfer.to_host else len(transfer.pages)
                for page, host_page in zip(transfer.pages, transfer.host_pages, strict=True):
                    self._transfer(transfer.group, page, host_page, transfer.to_host)
            self._copying.clear()
            for moves in resize.moves:
                assert len({*moves.sources, *moves.targets}) == 2 * len(moves.sources)
                for source, target in zip(moves.sources, moves.targets, strict=True):
                    self._transfer(moves.group, source, "on the way", to_host=True)
                    self._transfer(moves.group, target, "on the way", to_host=False)
        for added in step.new_pages:
            assert len(set(zip(added.rows, added.indices, strict=True))) == len(added.rows)
        super()._apply(step)
        self._loads[-1] += loaded

    def _write(self, work):
        written = set()
        for row, count in work:
            for at in range(row.computed, row.computed + count):
                for group, table in {0: row.pages, **row.tables}.items():
                    self._claim(group, page := table[at // self._page_tokens])
                    written.add((self._run_of(group, page), self._is_state[group]))
        assert len(dict(written)) == len(written)
        super()._write(work)


def shared_rig(runs, run_pages, *, max_pages=2**30, has_more_groups=False, **options):
    shared = pb.SharedPool(run_count=runs + 1, run_pages=run_pages)
    states = state_group(2 * (runs - 1))
    return Rig(
        min((runs - 2) * run_pages, max_pages),
        new_shard=partial(OverlaidShard, shared),
        extra_groups=[states, FULL_GROUP, states] if has_more_groups else [states],
        shared_pool=shared,
        **options,
    )


def moved_groups(rig):
    return {moves.group for step in rig.steps for one in step.resizes for moves in one.moves}


def random_history(seed):
    draw = random.Random(seed)
    run_pages, has_more_groups = draw.choice([1, 3, 8]), draw.random() < 0.3
    host_counts = [draw.randint(4, 60), draw.randint(1, 12)] * (1 + has_more_groups)
    rig = shared_rig(
        2 + -(-24 // run_pages) + draw.choice([0, 2, 30]),
        run_pages,
        max_pages=draw.choice([2**30, 2**30, 25]),
        has_more_groups=has_more_groups,
        max_prefill_tokens=draw.choice([3, 16, 64]),
        host_page_counts=draw.choice([(), host_counts]),
        prefix_caching=draw.random() < 0.9,
        **draw.choice([{}, {"costs": FAST_DEVICE}, {"stage_count": 2}]),
    )
    run_history(rig, draw, 25, draw.randint(1, 4), draw.choice([0, 0, 0.01]))
    return rig


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)])
def test_no_memory_has_two_owners_and_nothing_leaks_or_starves(seeds):
    assert set().union(*(moved_groups(random_history(seed)) for seed in seeds)) >= {0, 1}


def large_driver(runs=64, run_pages=32):
    """Its shard computes nothing."""

    def launch(step):
        left.update({row.row: len(row.token_ids) - row.cached_tokens for row in step.new_rows})
        for row, count in zip(step.prefill.rows, step.prefill.token_counts, strict=True):
            left[row] -= count
        counts = [int(left[row] == 0) for row in (*step.prefill.rows, *step.decode.rows)]
        zeros = [0] * sum(counts)
        return lambda: pb.StepResult(token_counts=counts, token_ids=zeros, logprobs=zeros)

    left = {}
    return Driver(
        launch,
        (runs - 2) * run_pages,
        max_rows=256,
        max_prefill_tokens=2048,
        max_row_tokens=2**20,
        extra_groups=[state_group(2 * (runs - 1))],
        shared_pool=pb.SharedPool(run_count=runs + 1, run_pages=run_pages),
    )


def most_rows(steps):
    return max(len(step.decode.rows) for step in steps)


def test_many_short_requests_and_a_few_long_ones_get_nearly_all_in_turn():
    driver = large_driver()  # 128 states, or 32,768 tokens
    for turn, lengths in enumerate([[20] * 100, [10_000] * 3, [20] * 100, [31_000]]):
        driver.steps.clear()
        driver.generate(random_prompts(lengths, turn), 40)
        assert most_rows(driver.steps) == len(lengths)
    assert driver.scheduler.stats.preemptions == 0


def test_growing_requests_take_the_memory_of_cached_states():
    driver = large_driver(runs=16, run_pages=8)
    driver.generate(random_prompts([40] * 30), 2)
    driver.generate(random_prompts([10, 10], 1), 850)
    assert driver.scheduler.stats.preemptions == 0


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    driver, prompts = large_driver(), iter(random_prompts([20] * 400))
    for _ in range(80):
        driver.add(next(prompts), 10)
    long = driver.add(random_prompts([30_000], 1)[0], 2)
    while not long.finished:
        driver.add(next(prompts), 10)
        driver.top_up(2)
        driver.update()


@pytest.mark.parametrize(("count", "length"), [(36, 50), (3, 8000)])
def test_the_memory_goes_to_the_kind_of_cache_in_recent_use(count, length):
    """Either kind of prompt needs more than half of it to stay cached."""
    driver = large_driver()
    for prompt in random_prompts([8000] * 5 if count > 3 else [50] * 150, 1):
        driver.generate([prompt], 2)
    prompts = random_prompts([length] * count)
    for _ in range(2):
        outputs = [driver.generate([prompt], 2)[0] for prompt in prompts]
    assert all(output.cached_tokens >= length - 32 for output in outputs)


def test_making_room_for_a_prompt_spares_the_state_that_it_resumes_from():
    driver = large_driver()
    (first,), (more,) = random_prompts([60]), random_prompts([31_000], 1)
    for prompt in [first, *random_prompts([50] * 30, 2)]:
        driver.generate([prompt], 2)
    assert driver.generate([first + more], 2)[0].cached_tokens >= 32


def test_the_metrics_count_states_as_the_pages_that_they_displace():
    driver = large_driver()
    driver.add([5] * 10, 5)
    driver.schedule()
    stats = driver.scheduler.stats
    assert (stats.held_pages, stats.cached_pages, stats.free_pages) == (17, 0, 64 * 32 - 17)
