"""The scheduler shares among client requests, not among their choices. No test reads a clock."""

import random
from collections import Counter

import pytest

from driving import Driver, random_prompts, window_group
from histories import Rig, assert_right
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.admission_order import ARRIVALS_PER_PRIORITY

# About those of a 135M model on two cores, and of an 8B model on an H100.
CPU = pb.StepCosts(
    pass_seconds=0.01, prefill_token_seconds=2e-3, score_token_seconds=1e-3, shares_cores=True
)
GPU = pb.StepCosts(pass_seconds=0.005, prefill_token_seconds=2e-5, score_token_seconds=1e-5)
SLOW_GPU = pb.StepCosts(pass_seconds=0.02, prefill_token_seconds=5e-4)


def new_driver(costs=None, max_rows=1024, **options):
    """Its steps are only scheduled, never run."""
    return Driver(lambda _: None, 8192, max_rows=max_rows, costs=costs, **options)


def schedule_steps(driver, steps=1):
    """The requests in the last of so many more steps."""
    for _ in range(steps):
        driver.schedule()
    return driver.in_flight[-1][0].requests


def run(rig, steps):
    for _ in range(steps):
        rig.schedule(), rig.update()


def admissions(rig):
    return [row.token_ids[0] for step in rig.steps for row in step.new_rows]


def test_requests_take_turns_in_the_queue():
    rig = Rig(max_rows=1)
    rig.add_choices([[0]], 4, 1), rig.add_choices([[1], [1, 1]], 1, 1), rig.add([2], 1)
    rig.finish_all()
    assert admissions(rig) == [0, 1, 2, 0, 1, 0, 0]


@pytest.mark.parametrize(("priority", "order"), [(-1, [0, 0, 0, 1, 1]), (1, [1, 1, 0, 0, 0])])
@pytest.mark.parametrize("max_rows", [1, 2, 8])
def test_priority_goes_before_turns(priority, order, max_rows):
    rig = Rig(max_rows=max_rows)
    rig.add_choices([[0]], 3, 2, priority=priority), rig.add([1], 2), rig.add([1], 2)
    rig.finish_all()
    assert admissions(rig) == order


def test_a_later_priority_wears_off_once_for_all_of_a_requests_choices():
    rig = Rig(max_rows=1)
    rig.add_choices([[0]], 2, 1, priority=1)
    for _ in range(ARRIVALS_PER_PRIORITY):
        rig.scheduler.finish_request(rig.add([2], 1))
    rig.add([1], 1), rig.add([1], 1)
    run(rig, 1)
    rig.add([2], 1)
    rig.finish_all()
    assert admissions(rig) == [0, 1, 1, 0, 2]


@pytest.mark.parametrize("wide_count", [1, 3])
def test_newcomers_get_rows_at_once_from_requests_that_hold_them_all(wide_count):
    rig = Rig(page_count=512, max_rows=12)
    wide = [r for _ in range(wide_count) for r in rig.add_choices([[0, 1]], 16, 12)]
    run(rig, 3)
    newcomers = [rig.add([2, token], 3) for token in range(3)]
    run(rig, 1)
    assert all(request.sink.token_ids for request in newcomers)
    rig.finish_all()
    for request in wide:
        assert_right(request, 12)
    rig.assert_no_page_leaked()


def test_a_later_priority_takes_no_row_from_others():
    rig = Rig(page_count=512, max_rows=4)
    rig.add_choices([[0, 1]], 4, 12)
    run(rig, 2)
    rig.add([2], 1, priority=1)
    rig.finish_all()
    assert rig.scheduler.stats.preemptions == 0


def test_two_multi_choice_requests_end_up_with_equal_rows_and_then_preempt_no_more():
    rig = Rig(page_count=1024, max_rows=8)
    rig.add_choices([[0]], 20, 40)
    run(rig, 2)
    rig.add_choices([[1]], 20, 40)
    run(rig, 20)
    assert sorted(Counter(request.group for request in schedule_steps(rig)).values()) == [4, 4]
    assert rig.scheduler.stats.preemptions == 4


def test_a_newcomer_gets_pages_from_a_request_that_holds_them_all():
    rig = Rig(page_count=48)
    wide = rig.add_choices(random_prompts([12] * 10), 1, 8)
    run(rig, 2)
    newcomer = rig.add([2] * 30, 2)
    run(rig, 3)
    assert newcomer.sink.token_ids
    assert not any(request.finished for request in wide)
    rig.finish_all()
    for request in wide:
        assert_right(request, 8)
    rig.assert_no_page_leaked()


def test_when_pages_run_out_a_multi_choice_request_is_preempted_before_a_newer_one():
    rig = Rig(page_count=30)
    wide = rig.add_choices([[0, 1]], 6, 20)
    run(rig, 2)
    newcomer = rig.add([2], 20)
    rig.finish_all()
    assert newcomer.admissions == 1 < max(request.admissions for request in wide)
    for request in [*wide, newcomer]:
        assert_right(request, 20)


def test_a_full_batch_of_small_groups_keeps_their_choices_together():
    """They share their prompts' pages, which running one choice of each would not."""
    driver = new_driver(max_rows=256, max_prefill_tokens=8192)
    for prompt in random_prompts([20] * 100):
        driver.add_choices([prompt], 4, 100)
    sizes = Counter(Counter(request.group for request in schedule_steps(driver, 5)).values())
    assert sizes[4] >= (256 - 64) // 4 - 1  # while under 64 run, a group's share is less than 4
    assert driver.scheduler.stats.preemptions == 0


@pytest.mark.parametrize("wide_count", [1, 4])
@pytest.mark.parametrize("stage_count", [1, 2])
def test_on_a_cpu_multi_choice_requests_keep_steps_short_and_others_are_in_each(
    wide_count, stage_count
):
    driver = new_driver(CPU, stage_count=stage_count)
    for seed in range(wide_count):
        driver.add_choices(random_prompts([8] * 128, seed), 8, 64)
    for number in range(40):
        if number == 20:
            newcomer = driver.add([5] * 4, 100)
        requests, step = schedule_steps(driver), driver.steps[-1]
        assert len(step.decode.rows) * 3e-3 + sum(step.prefill.token_counts) * 2e-3 < 0.3
        assert number < 20 or newcomer in requests
        driver.in_flight.pop()[0].mark_done()
    assert len(step.decode.rows) > 48
    assert driver.scheduler.stats.running < 128


def test_a_step_with_time_for_too_few_is_shared_equally_and_choices_take_turns():
    driver = new_driver(CPU)
    first = driver.add_choices([[1]], 100, 1000)
    schedule_steps(driver, 5)
    second, small = driver.add_choices([[2]], 100, 1000), driver.add_choices([[3]], 2, 1000)
    rows = Counter(request.group for request in schedule_steps(driver, 10))
    assert [rows[own[0].group] for own in (first, second, small)] == [31, 31, 2]
    running = {request for request in first if request.admissions}
    assert len(running) > 31
    assert running <= {request for _ in range(4) for request in schedule_steps(driver)}


@pytest.mark.parametrize("costs", [GPU, SLOW_GPU, None])
def test_alone_on_a_gpu_a_request_fills_the_batch(costs):
    driver = new_driver(costs, max_prefill_tokens=8192)
    driver.add_choices(random_prompts([8] * 128), 8, 64)
    assert len(schedule_steps(driver, 2)) == 1024
    assert not any(scheduled.is_long for scheduled, _ in driver.in_flight)


def test_on_a_slow_gpu_it_gives_up_rows_of_the_step_while_another_request_runs():
    driver = new_driver(SLOW_GPU, max_prefill_tokens=8192)
    driver.add_choices(random_prompts([8] * 127), 8, 64)
    schedule_steps(driver, 2)
    newcomer = driver.add([5], 64)
    for _ in range(3):
        requests = schedule_steps(driver)
        assert newcomer in requests
        assert 100 < len(requests) <= 151


def test_ordinary_requests_are_all_in_every_step_however_long_it_takes():
    driver = new_driver(CPU)
    for prompt in random_prompts([1] * 300):
        driver.add(prompt, 10)
    assert len(schedule_steps(driver, 2)) == 300


@pytest.mark.parametrize(("costs", "low", "high"), [(CPU, 48, 64), (GPU, 2048, 2500)])
def test_a_scored_prompts_chunks_are_sized_by_what_scoring_costs(costs, low, high):
    driver = new_driver(costs, max_prefill_tokens=8192)
    driver.add_choices(random_prompts([8000]), 32, 1, score_prompt=True)
    assert low <= sum(driver.schedule().prefill.token_counts) <= high
    assert driver.in_flight[-1][0].is_long == costs.shares_cores


@pytest.mark.parametrize("score_prompt", [False, True])
def test_a_short_prompt_waits_neither_for_a_long_one_nor_for_those_behind_it(score_prompt):
    driver = new_driver(CPU)
    for prompt in random_prompts([4000] * 3):
        driver.add(prompt, 1, score_prompt=score_prompt)
    driver.schedule()
    newcomer = driver.add([5] * 4, 1)
    assert newcomer in schedule_steps(driver)
    assert sum(driver.steps[-1].prefill.token_counts) <= 96
    assert driver.scheduler.stats.waiting == 2


def test_short_prompts_cannot_starve_a_long_one():
    driver = new_driver(max_prefill_tokens=100)
    long = driver.add(*random_prompts([2000]), 1)
    driver.schedule()
    for prompt in random_prompts([50] * 200, seed=1):
        driver.add(prompt, 1)
    schedule_steps(driver, 2 * 19)
    assert long.tokens_in_flight == 1


def test_a_prompt_does_not_overtake_one_that_is_computing_its_prefix():
    driver, (prefix, rest) = new_driver(max_prefill_tokens=64), random_prompts([320, 3000])
    driver.add(prefix + rest, 1)
    short = driver.add([*prefix, 1], 1)
    schedule_steps(driver, 6)
    assert short.sink.cached_tokens == 320


def test_two_chunked_prefills_never_wait_for_each_others_window_pages():
    rig = Rig(64, 2, extra_groups=[window_group(8, 9)], max_prefill_tokens=4)
    requests = [rig.add([0] * 60, 2)]
    run(rig, 1)
    requests.append(rig.add([1] * 20, 2))
    rig.finish_all()
    assert rig.scheduler.stats.preemptions
    for request in requests:
        assert_right(request, 2)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_multi_choice_requests_gives_right_outputs_and_leaks_nothing(seed):
    draw = random.Random(seed)
    costs = pb.StepCosts(pass_seconds=0.01, score_token_seconds=0.02, shares_cores=True)
    options = {"max_rows": draw.randint(2, 10), "max_prefill_tokens": draw.randint(2, 12)}
    rig = Rig(40, 2, costs=draw.choice([None, costs]), stage_count=draw.randint(1, 2), **options)
    kept = []
    for _ in range(15):
        prompts = [draw.choices(range(3), k=draw.randint(1, 24)) for _ in range(draw.randint(1, 3))]
        fields = {"priority": draw.choice([0, 0, 1]), "score_prompt": draw.random() < 0.5}
        choices = rig.add_choices(prompts, draw.randint(1, 4), 6, **fields)
        for _ in range(draw.randint(0, 20)):
            if rig.top_up(draw.randint(1, 3)):
                rig.crash() if draw.random() < 0.01 else rig.update()
        if draw.random() < 0.2:
            for request in choices:
                rig.scheduler.finish_request(request)
        else:
            kept += choices
    rig.finish_all()
    for request in kept:
        assert_right(request, 6)
    assert rig.scheduler.request_count == 0
    rig.assert_no_page_leaked()
