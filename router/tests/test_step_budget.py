"""How much goes into a step, and which of its rows share a prefix."""

import pytest

from driving import Driver, random_prompts
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.step_budget import DecodeLoad

# About those of an 8B model on an H100.
COSTS = pb.StepCosts(
    pass_seconds=0.005,
    decode_key_seconds=5e-8,
    shared_key_seconds=6e-9,
    prefill_token_seconds=2e-5,
    prefill_key_seconds=1e-9,
)
SMALL_MODEL = pb.StepCosts(pass_seconds=0.0016, decode_key_seconds=5e-8)


def new_driver(costs, max_rows=64):
    """Its steps are only scheduled, never run."""
    return Driver(lambda _: None, 8192, max_rows=max_rows, max_prefill_tokens=8192, costs=costs)


def chunks_of(driver, prompt_tokens):
    driver.add(*random_prompts([prompt_tokens], seed=9), 1)
    chunks = []
    while sum(chunks) < prompt_tokens:
        chunks += driver.schedule().prefill.token_counts
    return chunks


def with_streams(driver, count):
    for prompt in random_prompts([20] * count):
        driver.add(prompt, 1000)
    driver.schedule()
    return driver


def test_beside_streams_a_long_prompts_chunks_shrink_as_its_context_grows():
    driver = with_streams(new_driver(COSTS), 16)
    chunks = chunks_of(driver, 65_000)
    assert chunks[:-1] == sorted(chunks[:-1], reverse=True)
    assert all(len(step.decode.rows) == 16 for step in driver.steps[1:])
    for index, count in enumerate(chunks[:-1]):
        context = sum(chunks[:index]) + count / 2
        assert 0.035 < 0.005 + count * (2e-5 + context * 1e-9) <= 0.075
        assert (count + 16) % 128 == 0


def test_streams_on_a_long_shared_prefix_do_not_pass_for_a_slow_device():
    driver, (prefix,) = new_driver(COSTS, max_rows=129), random_prompts([16_000])
    for own in range(128):
        driver.add([*prefix, own], 1000)
    while len(driver.schedule().decode.rows) < 128:
        pass
    assert chunks_of(driver, 5000)[0] == 2048 - 128


def test_short_prompts_share_one_steps_time():
    driver = with_streams(new_driver(COSTS), 1)
    for prompt in random_prompts([500] * 20, seed=1):
        driver.add(prompt, 1)
    assert sum(driver.schedule().prefill.token_counts) == 3071


@pytest.mark.parametrize(("costs", "streams"), [(COSTS, 0), (None, 4)])
def test_with_no_stream_or_no_costs_chunks_are_as_large_as_allowed(costs, streams):
    assert chunks_of(with_streams(new_driver(costs), streams), 17_000) == [8192, 8192, 616]


@pytest.mark.parametrize(("token_seconds", "chunk"), [(4e-4, 895), (10.0, 127)])
def test_on_a_slow_device_a_prompt_still_gets_on(token_seconds, chunk):
    costs = pb.StepCosts(pass_seconds=0.2, prefill_token_seconds=token_seconds)
    assert chunks_of(with_streams(new_driver(costs), 1), 2000)[0] == chunk


@pytest.mark.parametrize(
    ("costs", "extra_passes"),
    [
        (SMALL_MODEL, 2),
        (pb.StepCosts(pass_seconds=0.0032), 1),
        (COSTS, 0),
        (None, 0),
        (pb.StepCosts(pass_seconds=0.008, shares_cores=True), 2),
        (pb.StepCosts(pass_seconds=0.08, shares_cores=True), 0),
    ],
)
def test_only_short_passes_are_repeated(costs, extra_passes):
    assert with_streams(new_driver(costs), 1).schedule().decode.extra_passes == extra_passes


def test_on_a_cpu_more_rows_get_fewer_passes():
    costs = pb.StepCosts(pass_seconds=0.008, prefill_token_seconds=4e-4, shares_cores=True)
    drivers = [with_streams(new_driver(costs), streams) for streams in (16, 32, 64)]
    assert [driver.schedule().decode.extra_passes for driver in drivers] == [2, 1, 0]


def test_extra_passes_stop_at_a_length_limit():
    driver = new_driver(SMALL_MODEL)
    driver.add([5], 6)
    while driver.schedule():
        pass
    assert [step.decode.extra_passes for step in driver.steps] == [0, 2, 1]


@pytest.mark.parametrize(("max_rows", "admitted", "extra_passes"), [(2, 1, 0), (1, 0, 2)])
def test_a_newcomer_ends_the_extra_passes_if_there_is_a_row_for_it(
    max_rows, admitted, extra_passes
):
    driver = with_streams(new_driver(SMALL_MODEL, max_rows), 1)
    driver.add([5], 6)
    step = driver.schedule()
    assert (len(step.new_rows), step.decode.extra_passes) == (admitted, extra_passes)


A, B, C = random_prompts([1600, 160, 320], seed=3)


@pytest.mark.parametrize(
    ("starts", "groups"),
    [
        ([A, C, [], A, C, A], {(0, 3, 5): 100, (1, 4): 20}),
        ([B[:100]] * 4, {}),
        ([A + B, A + B, A, A + C], {(0, 1, 2, 3): 100}),
        ([B + A, B + A, B + A, B, B + C, B + C], {(0, 1, 2): 110, (4, 5): 30}),
    ],
    ids=["side-by-side", "too-short", "the-trunk-saves-more", "the-branches-save-more"],
)
def test_rows_are_grouped_by_the_prefixes_that_save_most(starts, groups):
    driver = new_driver(COSTS)
    for own, start in enumerate(starts):
        driver.add(start + [own] * 40, 9)
    driver.schedule()
    decode = driver.schedule().decode
    found = {
        tuple(sorted(decode.rows[place] for place in prefix.row_indices)): prefix.page_count
        for prefix in decode.shared_prefixes
    }
    assert found == groups


def test_a_windows_cost_stops_growing_at_its_size():
    costs = pb.StepCosts(decode_key_seconds=1e-8, window_key_seconds=1e-7, window_tokens=1000)
    assert DecodeLoad(2, 600).seconds(costs) == pytest.approx(600 * 1.1e-7)
    assert DecodeLoad(2, 100_000).seconds(costs) == pytest.approx(1e-3 + 2e-4)
    assert DecodeLoad(2, 0, 100_000).row_seconds(costs) == pytest.approx(2e-4)
