"""HTTP workers act as one server. A worker is paused to send connections to the other."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from outrider_runtime import config
from servers import wait_until

PAYLOAD_LIMIT = 200_000


@pytest.mark.parametrize(
    ("cores", "replicas", "on_cpu", "expected"),
    [
        (2, 1, False, 0),
        (4, 1, False, 0),
        (4, 8, False, 0),
        (6, 1, False, 3),
        (16, 1, False, 4),
        (96, 8, False, 8),
        (12, 8, False, 6),
        (16, 1, True, 0),
        (16, 2, True, 2),
    ],
)
def test_the_default_follows_the_cores(monkeypatch, cores, replicas, on_cpu, expected):
    monkeypatch.setattr(config, "usable_cores", lambda: cores)
    assert config.default_worker_count(replicas, shards_need_cores=on_cpu) == expected


@pytest.fixture(scope="module")
def router(start_router):
    flags = ("--http-workers", 2, "--payload-limit", PAYLOAD_LIMIT)
    with start_router("byte_level", *flags, adapter_slots=2) as router:
        router.workers = router.process.components("router")
        yield router
        assert "Traceback" not in router.process.log


@contextmanager
def paused(worker):
    worker.suspend()
    try:
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        worker.resume()


def on_a_new_connection(router, path, **body):
    url = router.base_url.join(path)
    return httpx.post(url, json={"prompt": "A", "max_tokens": 1} | body, trust_env=False)


@pytest.mark.slow
def test_a_change_of_adapters_is_confirmed_only_when_every_worker_knows_it(router):
    first, second = router.workers
    for path, status in (("/v1/load_lora_adapter", 200), ("/v1/unload_lora_adapter", 404)):
        with ThreadPoolExecutor(1) as pool, paused(second):
            change = pool.submit(on_a_new_connection, router, path, lora_name="a", lora_path="b")
            wait_until(lambda status=status: _status_of_adapter(router) == status)
            assert not wait([change], 0.5).done
        assert change.result().status_code == 200
        with paused(first):
            assert _status_of_adapter(router) == status


def _status_of_adapter(router):
    return on_a_new_connection(router, "/v1/completions", model="a").status_code


@pytest.mark.slow
def test_large_bodies_share_one_budget(router):
    def status():
        padded = on_a_new_connection(router, "/v1/completions", padding=" " * 190_000)
        return padded.status_code

    first, second = router.workers
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    unfinished = f"{head}Content-Length: {PAYLOAD_LIMIT}\r\n\r\n{' ' * 100_000}".encode()
    with ExitStack() as stack:
        with paused(second):
            assert status() == 200
            for _ in range(15):
                address = (router.base_url.host, router.base_url.port)
                stack.enter_context(socket.create_connection(address)).sendall(unfinished)
            wait_until(lambda: status() == 429)
        with paused(first):
            wait_until(lambda: status() == 429, 5)
    wait_until(lambda: status() == 200)


@pytest.mark.slow
def test_the_engine_core_compiles_the_grammars_of_all_workers(router):
    def ask(regex):
        return on_a_new_connection(router, "/v1/completions", structured_outputs={"regex": regex})

    for worker in router.workers:
        with paused(worker):
            assert ask("[a-z]+").status_code == 200
            assert "the grammar cannot be used" in ask("(a").json()["error"]["message"]
    assert [worker.children() for worker in router.workers] == [[], []]
    assert len(router.process.children()) == len(router.workers) + 1
