"""Fifteen minutes of ten times the admitted load, with every kind of client: `make test-soak`."""

import asyncio
import json
import os
import random
import re
import statistics
import time
from collections import Counter

import aiohttp

from collector import Collector
from servers import launched, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 900))
ADMITTED = 16
CACHE_TOKENS = 1024
STEMS = [random.Random(seed).choices(range(4, 300), k=200) for seed in range(5)]
BAD_BODIES = [b"{", b"[]", b'{"prompt": ""}', b'{"prompt": [-1]}', b"\xff" * 200_000]


class Crowd:
    def __init__(self, session):
        self.session = session
        self.statuses = Counter()
        self.served = Counter()
        self.slowest_health = 0
        self.ends_at = time.monotonic() + SECONDS

    async def client(self, draw):
        kinds = [self.overlapping, self.grammar, self.disconnect, self.slow_reader, self.bad]
        while time.monotonic() < self.ends_at:
            (kind,) = draw.choices(kinds, [6, 2, 2, 0.5, 2])
            if await kind(draw):
                self.served[kind.__name__] += 1
            else:
                await asyncio.sleep(draw.uniform(0, 1))

    async def probe(self):
        while (asked_at := time.monotonic()) < self.ends_at:
            async with self.session.get("/health", timeout=aiohttp.ClientTimeout(5)) as response:
                assert response.status == 200
            self.slowest_health = max(self.slowest_health, time.monotonic() - asked_at)
            await asyncio.sleep(0.2)

    def complete(self, draw, **fields):
        prompt = draw.choice(STEMS)[: draw.randint(0, 200)] + draw.choices(range(4, 300), k=9)
        body = {"prompt": prompt, "max_tokens": draw.randint(1, 60), "ignore_eos": True}
        return self.session.post("/v1/completions", json=body | fields)

    def is_admitted(self, response):
        self.statuses[response.status] += 1
        assert response.status == 200 or response.headers.get("retry-after") == "1", response
        return response.status == 200

    async def overlapping(self, draw):
        count, choices = draw.randint(1, 60), draw.choice([1, 1, 2])
        async with self.complete(draw, max_tokens=count, n=choices) as response:
            if admitted := self.is_admitted(response):
                assert (await response.json())["usage"]["completion_tokens"] == count * choices
            return admitted

    async def grammar(self, draw):
        pattern = f"{draw.randrange(10**6)}-[a-f]{{1,9}}"  # each is new to the caches
        parameters = {"max_new_tokens": 40, "grammar": {"type": "regex", "value": pattern}}
        body = {"inputs": "A code: ", "parameters": parameters}
        async with self.session.post("/generate", json=body) as response:
            if admitted := self.is_admitted(response):
                assert re.fullmatch(pattern, (await response.json())["generated_text"])
            return admitted

    async def disconnect(self, draw):
        try:
            async with (
                asyncio.timeout(draw.uniform(0.01, 1)),
                self.complete(draw, max_tokens=700, stream=draw.random() < 0.5) as response,
            ):
                await response.read()
                self.is_admitted(response)
        except TimeoutError:
            return True
        return False

    async def slow_reader(self, draw):
        async with self.complete(draw, stream=True, logprobs=5) as response:
            if not self.is_admitted(response):
                return False
            content = b""
            while chunk := await response.content.read(2000):
                content += chunk
                await asyncio.sleep(0.2)
        assert content.endswith(b"data: [DONE]\n\n")
        return True

    async def bad(self, draw):
        content, headers = draw.choice(BAD_BODIES), {"content-type": "application/json"}
        async with self.session.post("/v1/completions", data=content, headers=headers) as response:
            self.statuses[response.status] += 1
            assert response.status in (400, 429)
            assert json.loads(await response.read())["error"]["message"]
        return response.status == 400


async def soak(url, sample):
    async def keep_sampling():
        while time.monotonic() < crowd.ends_at:
            sample()
            await asyncio.sleep(1)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        crowd = Crowd(session)
        clients = (crowd.client(random.Random(seed)) for seed in range(10 * ADMITTED))
        await asyncio.gather(crowd.probe(), keep_sampling(), *clients)
    return crowd


def test_no_5xx_no_leaked_page_and_level_memory(checkpoint):
    limits = ("--max-concurrent-requests", ADMITTED, "--max-batch-total-tokens", CACHE_TOKENS)
    env = {"OMP_NUM_THREADS": "1"}  # the clients and the router need the other cores
    with (
        Collector() as collector,
        launched(
            checkpoint("tiny-llama"), *limits, "--otlp-endpoint", collector.grpc_url, env=env
        ) as client,
    ):
        processes = {name: client.process.components(name)[0] for name in ("router", "shard")}
        mebibytes = {name: [] for name in processes}

        def sample():
            collector.spans.clear(), collector.raw.clear()
            for name, process in processes.items():
                mebibytes[name].append(process.memory_info().rss / 2**20)

        crowd = asyncio.run(soak(str(client.base_url), sample))
        wait_until(lambda: client.metrics()['outrider_kv_pages{state="held"}'] == 0)
        client.ok("/v1/completions", prompt=[3] * (CACHE_TOKENS - 1), max_tokens=1)  # every page
        metrics, log = client.metrics(), client.process.log

    print(f"\nserved {dict(crowd.served)}; statuses {dict(crowd.statuses)}")
    print(f"{metrics['outrider_preemptions_total']:.0f} preemptions")
    print(f"the slowest /health took {crowd.slowest_health:.2f} s")
    assert len(crowd.served) == 5
    assert crowd.statuses[429] and metrics["outrider_preemptions_total"]
    assert not re.search(r"status=5|WARNING|ERROR|Traceback", log)
    for name, samples in mebibytes.items():
        size = len(samples) // 5
        fifths = [statistics.median(samples[i * size : (i + 1) * size]) for i in range(5)]
        print(f"{name}: {', '.join(f'{value:.0f}' for value in fifths)} MiB")
        assert fifths[-1] < 1.03 * fifths[1]
