"""Real shards whose cache groups share one memory."""

from contextlib import ExitStack, closing

import torch

from driving import FAST_DEVICE, Driver, needs_of, random_prompts
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_shard.kv_cache.overlay import overlays_for
from outrider_shard.kv_cache.sizing import CacheSizer
from outrider_shard.runner.warmup import warm_up
from shard_group import Stream, shard_group


def page_sizes(traits, caches):
    sizes = [0] * len(traits.cache_groups)
    for cache in caches:
        sizes[traits.cache_group_ids[cache.spec]] += cache.page_bytes
    return sizes


def agreed_sizes(traits, ranks, **limits):
    """Each rank is its budget and its caches. They are run again until they agree."""
    request = pb.WarmupRequest(**{"max_rows": 256, "max_total_tokens": 1 << 18} | limits)
    agreed = []
    while True:
        offers, results = [], []
        for budget, caches in ranks:
            offers.append(own := [])

            def min_of_ranks(value, own=own):
                own.append(value)
                return agreed[len(own) - 1] if len(own) <= len(agreed) else value

            sizer = CacheSizer(traits, page_sizes(traits, caches), request)
            overlays = overlays_for(caches, traits.cache_group_ids)
            results.append(sizer.pool_sizes(budget, overlays, min_of_ranks))
        if all(len(own) == len(agreed) for own in offers):
            assert all(result == results[0] for result in results)
            return results[0]
        agreed.append(min(own[len(agreed)] for own in offers))


def warmed_up_driver(model, config):
    runner, response = warm_up(model, config, pb.WarmupRequest(max_rows=16, max_total_tokens=2048))
    for cache in runner.caches:
        cache.fill_(torch.nan)
    return Driver(
        lambda step: runner.launch(step).wait,
        response.page_counts[0],
        max_row_tokens=2048,
        costs=FAST_DEVICE,
        draft_costs=response.draft_costs,
        host_page_counts=response.host_page_counts,
        shared_pool=response.shared_pool,
        **needs_of(model.traits, response.page_counts),
    )


def assert_match_as_the_memory_changes_sides(folder, driver):
    """Eleven short requests, or one long one, must take most of the driver's memory."""
    long_tokens = driver.kv_cache.page_count * 16 * 3 // 4 - 20
    short, long = random_prompts([20] * 11), random_prompts([long_tokens], 1)
    outputs, sizes = [], set()
    for prompts in (short, long, short, long):
        # This one runs on through the change.
        bridge = driver.add(random_prompts([20], len(outputs) + 2)[0], 30)
        requests = [driver.add(prompt, 10) for prompt in prompts]
        while not all(request.finished for request in requests):
            driver.top_up(3)
            driver.update()
            sizes.add(driver.kv_cache.bounded_pools[0].page_count)
        outputs += [request.sink for request in (bridge, *requests)]
    driver.finish_all()
    resizes = [resize for step in driver.steps for resize in step.resizes]
    assert {moves.group for resize in resizes for moves in resize.moves} == {0, 1}
    assert 2 * min(sizes) <= max(sizes)
    assert_greedy_match(Reference(folder), outputs)


def assert_match_on_two_shards(folder, stages, runs=10, run_pages=100, min_runs=2):
    with shard_group(folder, 2, "--pipeline-parallel-size", stages) as group, ExitStack() as stack:
        request = pb.WarmupRequest(max_rows=16, max_total_tokens=2048)
        calls = [s.Warmup.future(request, wait_for_ready=True, timeout=300) for s in group.stubs]
        shared, other = (call.result().shared_pool for call in calls)
        assert shared == other
        streams = [stack.enter_context(closing(Stream(stub))) for stub in group.stubs]

        def launch(step):
            for stream in streams:
                stream.send(step)
            return lambda: [next(stream.results) for stream in streams][stages - 1]

        # The router gets only the first runs, and the first pages of each, so memory is short.
        few = pb.SharedPool(run_count=runs, groups=shared.groups)
        del few.groups[0].first_pages[run_pages:], few.groups[1].first_pages[2:]
        few.groups[1].min_runs = min_runs
        options = needs_of(group.stubs[0].Info(pb.InfoRequest()), 2 * (runs - 1))
        pages = (runs - min_runs) * len(few.groups[0].first_pages)
        driver = Driver(launch, pages, max_row_tokens=2048, shared_pool=few, **options)
        assert_match_as_the_memory_changes_sides(folder, driver)
