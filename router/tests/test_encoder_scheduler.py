"""The scheduler of pooling encoders, with a shard whose vector for a sequence is its sum."""

import random

import numpy as np
import pytest

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.batch_limits import ShardTraits
from outrider_router.scheduler.encoder_scheduler import EncoderScheduler
from outrider_router.scheduler.request import PackedSequences, Request

STEP_TOKENS, POISON = 64, 999


class Sink:
    def __init__(self):
        self.sums, self.errors, self.admissions = [], [], 0

    def put(self, output):
        self.sums += [x for one in output.extras for x in np.frombuffer(one.pooled, "<f4")]
        self.errors += filter(None, [output.error])
        self.admissions += output.cached_tokens is not None


def part(sequences, **options):
    lengths = np.array(list(map(len, sequences)), "<i4").tobytes()
    tokens = pack([token for ids in sequences for token in ids])
    layout = PackedSequences(lengths, bytes(len(lengths)), b"")
    request = Request(tokens, len(tokens), pb.Sampling(), Sink(), sequences=layout, **options)
    request.sink.expected = list(map(sum, sequences))
    return request


def new_scheduler(*requests):
    scheduler = EncoderScheduler(ShardTraits(256, STEP_TOKENS, 128))
    for request in requests:
        scheduler.add_request(request)
    return scheduler


def ids_of(output):
    return np.frombuffer(output.step.sequences.token_ids, "<i4")


def finish_oldest(scheduler):
    output = scheduler.in_flight[0]
    ids, lengths = ids_of(output), np.frombuffer(output.step.sequences.lengths, "<i4")
    sums = np.add.reduceat(ids, lengths.cumsum() - lengths).astype("<f4")
    fails = POISON in ids or output.step.epoch < scheduler.epoch
    result = pb.StepResult(error="bad") if fails else pb.StepResult(pooled=sums.tobytes())
    scheduler.update_from_output(output, result)


def run(scheduler):
    while scheduler.schedule() or scheduler.in_flight:
        scheduler.schedule()
        finish_oldest(scheduler)


def test_steps_are_filled_by_token_count_and_a_longer_sequence_runs_alone():
    scheduler = new_scheduler(*(part([[1] * n], group=0) for n in (30, 20, 14, 1, 100, 5)))
    assert [len(ids_of(output)) for output in iter(scheduler.schedule, None)] == [64, 1, 100, 5]


def test_one_text_does_not_wait_for_another_requests_two_thousand():
    scheduler = new_scheduler(*(part([[1] * 8], group="many") for _ in range(2000)))
    for _ in range(5):
        scheduler.schedule()
        finish_oldest(scheduler)
    scheduler.add_request(one := part([[2] * 20]))
    assert one in scheduler.schedule().requests


def test_two_thousand_texts_get_their_share_beside_a_stream_of_single_ones():
    scheduler = new_scheduler(*(many := [part([[1] * 8], group="many") for _ in range(2000)]))
    for _ in range(100):
        for _ in range(7):
            scheduler.add_request(part([[2] * 4]))
        scheduler.schedule()
        finish_oldest(scheduler)
    assert sum(request.finished for request in many) >= 400


def test_short_requests_that_fill_every_step_do_not_starve_a_long_text():
    scheduler = new_scheduler(long := part([[1] * 60]))
    for _ in range(40):
        for _ in range(32):
            scheduler.add_request(part([[2] * 2]))
        scheduler.schedule()
        finish_oldest(scheduler)
    assert long.finished


def test_a_lower_priority_goes_first():
    later, sooner = part([[1] * 40], priority=1), part([[2] * 60])
    assert new_scheduler(later, sooner).schedule().requests == [sooner]


def test_after_one_crash_requests_move_to_another_replica_and_after_two_they_stay():
    first, second = (
        new_scheduler(*(requests := [part([[n] * 40]) for n in (1, 2)])),
        new_scheduler(),
    )
    first.schedule()
    first.on_shards_lost("crash")
    for request in first.take_for_failover():
        second.add_request(request)
    assert (first.request_count, second.request_count) == (0, 2)
    second.schedule()
    second.on_shards_lost("crash")
    assert second.take_for_failover() == requests[1:]
    assert second.take_for_failover(include_isolated=True) == requests[:1]


@pytest.mark.parametrize("seed", range(30))
def test_each_request_ends_once_whatever_fails_or_is_cancelled(seed):
    rng, scheduler = random.Random(seed), new_scheduler()
    requests, cancelled, crashes = [], set(), 0
    for _ in range(300):
        if (action := rng.random()) < 0.35:
            sizes = [rng.randint(1, 20) for _ in range(rng.randint(1, 3))]
            tokens = [POISON] if rng.random() < 0.03 else range(100)
            requests.append(part([rng.choices(tokens, k=n) for n in sizes], group=rng.randrange(4)))
            scheduler.add_request(requests[-1])
        elif action < 0.65 and len(scheduler.in_flight) < 3:
            scheduler.schedule()
        elif action < 0.93 and scheduler.in_flight:
            finish_oldest(scheduler)
        elif action < 0.98 and requests and not (request := rng.choice(requests)).finished:
            scheduler.finish_request(request)
            cancelled.add(request)
        elif action > 0.98 and (crashes := crashes + 1) <= 2:
            scheduler.on_shards_lost("crash")
            scheduler.resume(scheduler.epoch + 1)
    run(scheduler)
    assert scheduler.stats == new_scheduler().stats
    for request in requests:
        sink = request.sink
        if request in cancelled:
            assert not (sink.sums or sink.errors)
        elif POISON in request.tokens:
            assert (sink.sums, len(sink.errors)) == ([], 1)
        else:
            assert (sink.sums, sink.errors, sink.admissions) == (sink.expected, [], 1)
