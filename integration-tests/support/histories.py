"""The scheduler on a fake shard, and random histories for it."""

from functools import partial

from driving import Driver
from fake_shard import FAKE_VOCAB_SIZE, expected_output, expected_scores
from multi_group_shard import MultiGroupShard
from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import pack
from outrider_router.scheduler.crash_isolation import MAX_FAILED_STEPS


class Rig(Driver):
    def __init__(self, page_count=32, page_tokens=2, new_shard=MultiGroupShard, **options):
        self._new_shard = partial(new_shard, extra_groups=options.get("extra_groups", ()))
        self.shard = self._new_shard(page_count, page_tokens)
        super().__init__(self.shard.launch, page_count, page_tokens=page_tokens, **options)

    def crash(self, page_count=None):
        """A shard with no memory of the last takes its place."""
        self.in_flight.clear()
        self.scheduler.on_shards_lost("crash")
        shape = (page_count or self.kv_cache.page_count, self.kv_cache.page_tokens)
        self.shard = self._new_shard(*shape)
        self.kv_cache = self.new_kv_cache(shape[0])
        self.launch = self.shard.launch
        self.scheduler.resume(self.kv_cache, 1)

    def assert_no_page_leaked(self):
        """One request can take every page, once each: none is lost, pinned or freed twice."""
        unseen = pack([FAKE_VOCAB_SIZE] * self.kv_cache.page_count * self.kv_cache.page_tokens)
        assert self.kv_cache.available_pages == self.kv_cache.page_count
        assert all(pool.available == pool.page_count for pool in self.kv_cache.bounded_pools)
        if (allocation := self.kv_cache.allocate(unseen)) is None:  # the others have to make room
            self.kv_cache.balancer.rebalance([])
            allocation = self.kv_cache.allocate(unseen)
        assert sorted(allocation.pages) == sorted(set(self.kv_cache.full.ids))
        assert len(allocation.pages) == self.kv_cache.page_count
        assert not any(pool.cached for pool in self.kv_cache.bounded_pools)


def assert_right(request, count):
    output = request.sink
    assert output.token_ids == expected_output(output.prompt, count, request.sampling.seed)
    assert not any(output.logprobs), "the shard read a slot that held something else"
    if request.score_prompt and count:
        assert output.scores == expected_scores(output.prompt, request.sampling.top_logprobs)


def run_history(rig, draw, request_count, depth, failure_rate):
    """Arrivals, cancellations, failures, crashes and late results, in a random order."""
    requests, cancelled = [], set()
    while len(requests) < request_count or draw.random() < 0.99:
        action = draw.random()
        for _ in range(draw.choice([1, 1, 4]) if action < 0.04 else 0):
            earlier = draw.choice(requests).sink.text if requests else []
            own = draw.choices(range(FAKE_VOCAB_SIZE), k=draw.randint(0, 10))
            prompt = (earlier[: draw.randint(0, 30)] + own)[:30] or [0]
            sampling = pb.Sampling(seed=draw.randrange(2), top_logprobs=draw.randrange(3))
            stop_after = draw.choice([None, draw.randint(1, 12)])
            requests.append(
                rig.add(
                    prompt,
                    draw.randint(1, 18),
                    sampling,
                    stop_after,
                    cache_scope=draw.choice([b"", b"", b"salt"]),
                    score_prompt=draw.random() < 0.3,
                    group=draw.choice([object(), object(), 1, 1, 2]),
                )
            )
        if action > 0.98:
            if unfinished := [request for request in requests if not request.finished]:
                victim = draw.choice(unfinished)
                rig.scheduler.finish_request(victim)
                cancelled.add((victim, len(victim.sink.token_ids)))
        elif draw.random() < failure_rate / 4:
            rig.crash()
        elif action < 0.55 and len(rig.in_flight) < depth:
            rig.shard.fail_next = draw.random() < failure_rate
            rig.schedule()
        elif rig.in_flight:
            rig.update()
    rig.shard.fail_next = False
    rig.finish_all(depth)

    for request in requests:
        wanted = request.max_total_tokens - request.prompt_tokens
        count = dict(cancelled).get(request, min(wanted, request.sink.stop_after or wanted))
        if request.sink.error:
            assert request.crash_record.solo_failures == MAX_FAILED_STEPS
            count = len(request.sink.token_ids)
        assert_right(request, count)
    rig.assert_no_page_leaked()
    return requests
