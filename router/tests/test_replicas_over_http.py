"""Two replicas behind a real router, with HTTP workers and without."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from servers import open_request, wait_until

LONG = {"prompt": "Salt", "max_tokens": 3000}


@pytest.fixture(scope="module", params=[0, 2], ids=["alone", "workers"])
def router(request, start_router):
    flags = ("--http-workers", request.param, "--max-concurrent-requests", 8)
    with start_router("byte_level", *flags, replicas=2) as router:
        router.force(" north and south")
        yield router
        assert "Traceback" not in router.process.log


def requests_at(router):
    found = router.metrics()
    return [found[f'outrider_replica_requests{{replica="{number}"}}'] for number in range(2)]


def on_a_new_connection(router, **body):
    url = router.base_url.join("/v1/completions")
    return httpx.post(url, json={"prompt": "A", "max_tokens": 2} | body, trust_env=False)


def test_both_dialects_answer_and_a_stop_string_ends_the_work(router):
    assert router.four_ways() == ((" north and south", "length"), (" north and south", "length"))
    assert router.four_ways(stop=["and"], max_tokens=1000)[1] == (" north ", "stop")
    assert router.get("/info").json()["num_replicas"] == 2
    wait_until(lambda: requests_at(router) == [0, 0])


def test_a_prompt_returns_to_the_replica_that_has_it(router):
    prompts = [[number] * 200 for number in range(10, 16)]
    for cached in (0, 192):
        for prompt in prompts + prompts[:1] * bool(cached):
            usage = on_a_new_connection(router, prompt=prompt).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached
    rows = ([r for step in shard.steps for r in step.new_rows] for shard in router.shards)
    assert all(any(len(row.token_ids) == 200 for row in own) for own in rows)


def test_the_cap_and_the_metrics_are_those_of_the_whole_server(router):
    before = router.metrics()
    with ExitStack() as stack:
        for shard in router.shards:
            shard.gate.clear()
            stack.callback(shard.gate.set)
        for _ in range(8):
            stack.enter_context(open_request(router, "/v1/completions", **LONG))
        wait_until(lambda: sum(requests_at(router)) == 8)
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda _: on_a_new_connection(router), range(12))
        assert {answer.status_code for answer in answers} == {429}
    wait_until(lambda: router.metrics()["tgi_request_count"] == before["tgi_request_count"] + 20)
    for name, count in (("overloaded", 12), ("dropped", 8)):
        key = f'tgi_request_failure{{err="{name}"}}'
        assert router.metrics()[key] == before[key] + count
    assert requests_at(router) == [0, 0]


def test_streams_leave_a_lost_replica_which_later_serves_again(router):
    def read(number):
        body = {"prompt": [20 + number] * 3, "max_tokens": 300, "stream": True}
        *chunks, _ = router.events("/v1/completions", **body)
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    expected, lost = read(9), router.shards[0]
    for shard in router.shards:
        shard.hold_at(len(shard.steps) + 50)
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(read, range(6))
        wait_until(lambda: sum(requests_at(router)) == 6 and not lost.gate.is_set())
        stranded = requests_at(router)[0]
        lost.stop()
        wait_until(lambda: requests_at(router) == [0, 6])
        router.shards[1].before_step = lambda step: None
        router.shards[1].gate.set()
        assert list(texts) == [expected] * 6
    assert router.metrics()["outrider_moved_requests_total"] == stranded > 0
    assert router.get("/health").status_code == 200

    lost.start()
    wait_until(lambda: router.metrics()['outrider_replica_ready{replica="0"}'])
    router.shards[1].stop()
    assert read(7) == expected
    lost.stop()
    wait_until(lambda: router.get("/health").status_code == 503)


@pytest.mark.slow
def test_a_router_ends_with_its_worker_and_its_workers_with_it(start_router):
    with start_router("byte_level", "--http-workers", 2) as router:
        workers = router.process.components("router")
        workers[1].kill()
        assert router.process.popen.wait(30) == 1
        assert "Error: HTTP worker 1 was ended by SIGKILL" in router.process.log
        assert not psutil.wait_procs(workers, 30)[1]


@pytest.mark.slow
def test_workers_drain(start_router):
    with start_router("byte_level", "--http-workers", 2) as router:
        router.force(" north")
        router.shard.hold_at(5)
        events = router.events("/v1/completions", prompt="A", max_tokens=40, stream=True)
        first = next(events)
        wait_until(lambda: not router.shard.gate.is_set())
        router.process.popen.terminate()
        wait_until(lambda: router.process.log.count("stopping") == 2)
        router.shard.gate.set()
        assert [first, *events][-2]["choices"][0]["finish_reason"] == "length"
        assert router.process.popen.wait(30) == 0
