"""/health says what the server waits for."""

from threading import Event

import httpx
import pytest

import tiny_tokenizers
from fake_shard import ScriptedShard
from servers import Process, wait_until


class SlowToWarm(ScriptedShard):
    def __init__(self, socket):
        self.may_warm = Event()
        super().__init__(socket)

    def Warmup(self, request, context):
        self.may_warm.wait()
        return super().Warmup(request, context)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_from_loading_to_a_restart(tmp_path, workers):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path)
    flags = ("--socket", tmp_path / "s", "--port", 0, "--http-workers", workers)
    with (
        Process("outrider_router", tmp_path, *flags) as process,
        httpx.Client(base_url=process.wait_for_url("listening on"), timeout=60) as client,
    ):

        def says(status):
            response = client.get("/health")
            return response.status_code == 503 and response.json()["status"] == status

        assert says("loading")
        shard = SlowToWarm(tmp_path / "s")
        try:
            wait_until(lambda: says("warming_up"))
            shard.may_warm.set()
            wait_until(lambda: client.get("/health").status_code == 200)
        finally:
            shard.may_warm.set()
            shard.stop()
        wait_until(lambda: says("restarting"))
