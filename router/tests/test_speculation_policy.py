"""How many tokens are drafted, and what a client and an operator see of it."""

import itertools
import math

import pytest

from collector import PROMPT_EXPORT, Collector
from driving import ALWAYS_DRAFTS, FAST_DEVICE, Driver
from fake_shard import FakeShard
from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.speculation_costs import DraftCosts
from outrider_router.scheduler.speculation_policy import DraftPolicy, DraftRecord

# About those of a small model on a CPU: a few tokens are free, and then each has its price.
COSTS = [
    pb.DraftCost(draft_tokens=count, rows=[1, 4, 16], seconds=seconds)
    for count, seconds in {
        0: [0.007, 0.008, 0.011],
        1: [0.0074, 0.009, 0.017],
        2: [0.0078, 0.010, 0.024],
        4: [0.0085, 0.013, 0.037],
    }.items()
]


def policy_of(costs, step_costs=None):
    return DraftPolicy(DraftCosts(costs, step_costs))


def run(policy, records, right_drafts, passes, keys=(0, 0), seconds=lambda count: 0):
    """The counts that it chooses, while every row has that many drafts right in each pass."""
    counts = []
    for _ in range(passes):
        forecast = policy.choose(records, *keys, most=4)
        counts.append(count := forecast.draft_tokens if forecast else 0)
        policy.costs.note(forecast, seconds(count))
        for record in records if count else ():
            record.add(count, [min(right_drafts, count)])
        if count:
            policy.common.add(count, [min(right_drafts, count)] * len(records))
    return counts


def usual(counts):
    return max(set(counts[-100:]), key=counts[-100:].count)


def rows(count):
    return [DraftRecord() for _ in range(count)]


@pytest.mark.parametrize(
    ("row_count", "right_drafts", "count"),
    [(1, 4, 4), (16, 4, 4), (1, 1, 1), (4, 2, 2), (16, 1, 1), (1, 0, 0), (17, 4, 0)],
)
def test_the_count_follows_the_acceptance_and_the_batch(row_count, right_drafts, count):
    counts = run(policy_of(COSTS), rows(row_count), right_drafts, 300)
    assert usual(counts) == count


@pytest.mark.parametrize("row_count", [1, 4, 16])
def test_drafts_that_fail_cost_little_and_drafts_that_begin_to_pay_are_found(row_count):
    policy, records = policy_of(COSTS), rows(row_count)
    seconds = {c.draft_tokens: c.seconds[list(c.rows).index(row_count)] for c in COSTS}
    spent = sum(seconds[count] for count in run(policy, records, 0, 500))
    assert spent < 1.02 * 500 * seconds[0]
    assert usual(run(policy, records, 4, 500)) == 4


def test_drafts_that_clearly_pay_are_never_left_out():
    assert 0 not in run(policy_of(COSTS), rows(1), 2, 2000)[20:]


@pytest.mark.parametrize(("true_factor", "drafts"), [(1, True), (1.6, False)])
def test_costs_that_prove_wrong_are_corrected_while_the_host_drifts(true_factor, drafts):
    clock = itertools.count()

    def seconds(count):
        measured = next(cost.seconds[-1] for cost in COSTS if cost.draft_tokens == count)
        return measured * (true_factor if count else 1) * (2 + math.sin(next(clock) / 40))

    assert bool(usual(run(policy_of(COSTS), rows(16), 1, 1000, seconds=seconds))) == drafts


def test_a_length_that_seemed_slow_at_warm_up_is_tried_and_corrected():
    misjudged = [*COSTS[:2], pb.DraftCost(draft_tokens=4, rows=[1], seconds=[0.025])]
    true = {0: 0.007, 1: 0.0074, 4: 0.0085}
    counts = run(policy_of(misjudged), rows(1), 4, 2000, seconds=true.get)
    assert (usual(counts[:100]), usual(counts)) == (1, 4)


def test_nothing_is_drafted_beyond_the_length_limit():
    driver = Driver(FakeShard(64, 16).launch, 64, **ALWAYS_DRAFTS)
    assert [driver.generate([[0, 1]], count)[0].drafted for count in (2, 3)] == [0, 1]


def test_what_makes_verifying_dearer_turns_drafting_off():
    step_costs = pb.StepCosts(decode_key_seconds=1e-6, shared_key_seconds=1e-8)
    assert run(policy_of(COSTS, step_costs), rows(4), 4, 1, keys=(100_000, 0)) != [0]
    assert run(policy_of(COSTS, step_costs), rows(4), 4, 1, keys=(0, 100_000)) == [0]

    costs = [COSTS[0], pb.DraftCost(draft_tokens=4, rows=[4], seconds=[0.009], host_wait_seconds=1)]
    usual_fields = pb.Sampling(temperature=1, top_p=0.8, top_k=20, presence_penalty=1.5)
    for sampling, count in [(usual_fields, 4), (pb.Sampling(grammar="{}"), 0)]:
        assert run(policy_of(costs), [DraftRecord.of(sampling)], 4, 1) == [count]


def test_steps_with_drafts_are_scheduled_without_results_and_make_way_for_a_prompt():
    driver = Driver(FakeShard(64, 16).launch, 64, costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    driver.add([0, 1], 200)
    decodes = [driver.schedule().decode for _ in range(4)][1:]
    assert [(decode.extra_passes, decode.draft_tokens) for decode in decodes] == [(4, 4)] * 3
    driver.add([2], 5)
    step = driver.schedule()
    assert (len(step.prefill.rows), len(step.decode.rows), step.decode.draft_tokens) == (1, 1, 4)
    assert not step.decode.extra_passes


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def router(start_router, collector):
    flags = ("--otlp-endpoint", collector.grpc_url)
    with start_router("byte_level", *flags, env=PROMPT_EXPORT, **ALWAYS_DRAFTS) as router:
        yield router


def test_an_output_may_end_inside_a_run_of_accepted_drafts(router):
    router.force("123Z567890")
    assert router.four_ways(stop=["2"]) == (("12", "stop_sequence"), ("1", "stop"))
    assert router.four_ways(max_tokens=3) == (("123", "length"), ("123", "length"))
    (_, native_reason), (_, reason) = router.four_ways()
    assert (native_reason, reason) == ("eos_token", "stop")
    assert {step.decode.draft_tokens for step in router.shard.steps if step.decode.rows} >= {4}


def test_metrics_and_the_span_report_acceptance(router, collector, monkeypatch):
    router.force("1234567890")
    right = router.shard.drafts
    monkeypatch.setattr(router.shard, "drafts", lambda row, count: [*right(row, count - 1), 0])
    before, trace_id = router.metrics(), "7" * 32
    headers = {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    router.post("/v1/completions", json={"prompt": "A", "max_tokens": 6}, headers=headers)
    (span,) = (s for s in collector.trace(trace_id, "completions") if s.name == "completions")
    reported = [span.attributes[f"outrider.{name}_tokens"] for name in ("draft", "accepted_draft")]
    assert reported == [4, 3]
    grown = {name: value - before.get(name, 0) for name, value in router.metrics().items()}
    names = ("outrider_draft_tokens_total", "outrider_accepted_draft_tokens_total")
    names += ("tgi_request_skipped_tokens_count", "tgi_request_skipped_tokens_sum")
    assert [grown[name] for name in names] == [4, 3, 1, 3]
