"""Which replica a request goes to, and which requests leave one that is lost."""

import random
from itertools import cycle, pairwise

from fake_shard import POISON
from histories import Rig, assert_right
from multi_group_shard import MultiGroupShard
from outrider_proto import generate_pb2 as pb
from outrider_router.engine.load_balancer import LoadBalancer
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.crash_isolation import MAX_FAILED_STEPS
from outrider_router.scheduler.request import Request


class Forgetful(MultiGroupShard):
    """Quick, since it reads no pages."""

    def _write(self, work):
        pass

    def sample(self, row):
        return 0, 0.0


def balanced(rigs):
    balancer, by_scheduler = LoadBalancer(), {rig.scheduler: rig for rig in rigs}

    def choose(prompt):
        request = Request(pack(prompt), len(prompt) + 1, pb.Sampling(), None)
        return by_scheduler[balancer.choose(request, list(by_scheduler))]

    return choose


def pair(page_count=256):
    return [Rig(page_count, 16, Forgetful) for _ in range(2)]


def hit_rate(choose):
    """Of 24 chats with one system prompt, in a random order. They end with 17,280 tokens."""
    draw, outputs = random.Random(0), []
    chats = [[1] * 80 for _ in range(24)]
    for chat in draw.sample(chats * 8, 8 * len(chats)):
        chat += draw.choices(range(2, 500), k=80)
        outputs += choose(chat).generate([chat], 1)
    return sum(o.cached_tokens for o in outputs) / sum(len(o.prompt) for o in outputs)


def test_two_replicas_hit_nearly_as_often_as_one_pool_of_their_joint_size():
    joint, half, turns = Rig(800, 16, Forgetful), Rig(400, 16, Forgetful), cycle(pair(400))
    best, ours = hit_rate(lambda _: joint), hit_rate(balanced(pair(400)))
    assert ours > 0.9 * best
    assert max(hit_rate(lambda _: half), hit_rate(lambda _: next(turns))) < 0.8 * best


def test_a_request_follows_its_prefix_until_that_replica_is_much_busier():
    choose, prefix = balanced(rigs := pair()), [7] * 2000
    rigs[1].generate([prefix], 1)
    for number in range(40):
        choose([*prefix, number]).add([*prefix, number], 1)
        assert bool(rigs[0].scheduler.request_count) == (number >= 16)
    assert rigs[1].scheduler.request_count > rigs[0].scheduler.request_count


def test_requests_with_little_in_common_are_spread_evenly():
    choose, lead = balanced(rigs := pair()), [7] * 16
    rigs[0].generate([[*lead, 0]], 1)
    for number in range(10):
        choose([*lead, number]).add([*lead, number], 1)
    assert [rig.scheduler.request_count for rig in rigs] == [5, 5]


def move(source, target, **options):
    source.in_flight.clear()
    source.scheduler.on_shards_lost("crash")
    for request in source.scheduler.take_for_failover(**options):
        target.scheduler.add_request(request)


def test_a_lost_replicas_streams_go_on_together_and_before_the_queue():
    lost, sound = Rig(max_rows=3), Rig(64, max_rows=4)
    requests = [lost.add([number % 3] * 3, 9) for number in range(5)] + [sound.add([1, 2], 9)]
    for rig in (lost, sound):
        rig.top_up(3), rig.update(), rig.update()
    move(lost, sound)
    step = sound.schedule()
    assert [list(row.token_ids) for row in step.new_rows] == [r.sink.text for r in requests[:3]]
    assert step.decode.rows
    sound.finish_all()
    for request in requests:
        assert_right(request, 9)
    assert lost.scheduler.request_count == 0


def test_a_deadly_request_takes_down_two_replicas_at_most_and_fails_alone():
    first, second, third = Rig(), Rig(), Rig()
    deadly, innocent = first.add([POISON, 1], 5), first.add([0, 1], 5)
    first.schedule()
    move(first, second)
    second.schedule()
    move(second, third)
    assert third.scheduler.request_count == 0
    second.crash()
    second.finish_all()
    assert (deadly.sink.error, deadly.crash_record.solo_failures) == ("boom", MAX_FAILED_STEPS)
    assert_right(innocent, 5)


def test_a_stream_that_has_gone_on_since_may_move_again():
    rigs = [Rig() for _ in range(4)]
    request = rigs[0].add([0, 1], 20)
    for source, target in pairwise(rigs):
        source.top_up(3), source.update(), source.update()
        move(source, target)
    rigs[-1].finish_all()
    assert_right(request, 20)
