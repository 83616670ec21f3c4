"""Processes that die or hang under a real launcher. `long/check_kills.py` does it many times."""

import json
import signal
import socket
import stat

import httpx
import pytest
from safetensors.torch import load_file, save_file

from checkpoints import save_random
from collector import PROMPT_EXPORT, Collector
from crashing import Streams
from servers import Client, Process, launched, wait_until

ONE_TOKEN = {"prompt": "A", "max_tokens": 1}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(checkpoint, collector, tmp_path_factory):
    """On a Unix socket, in the environment of a pod."""
    folder = tmp_path_factory.mktemp("s")
    flags = (
        *("--dtype", "float32", "--json-output", "--hang-timeout", 3, "--max-restarts", 1),
        *("--unix-socket", folder / "http", "--shard-uds-path", folder / "shard"),
        *("--otlp-endpoint", collector.grpc_url, "--otlp-service-name", "llm"),
    )
    links = dict.fromkeys(("PORT", "PROMETHEUS_PORT", "MASTER_PORT"), "tcp://127.0.0.1:8080")
    env = PROMPT_EXPORT | links | {"HOSTNAME": "llm-6c9f-x2", "OTEL_PROPAGATORS": "tracecontext,b3"}
    env |= {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}
    with launched(checkpoint("tiny-llama"), *flags, env=env) as client:
        client.folder = folder
        yield client
        assert all("message" in json.loads(line) for line in client.process.log.splitlines())
    assert not (folder / "http").exists()


def test_it_starts_without_a_warning_and_keeps_its_sockets_private(server):
    assert "WARNING" not in server.process.log
    modes = [stat.S_IMODE((server.folder / name).stat().st_mode) for name in ("shard-0", "http")]
    assert modes == [0o600, 0o660]


@pytest.mark.parametrize("new_tokens", [3, 200])
def test_the_shard_adds_its_own_spans_to_the_callers_trace(server, collector, new_tokens):
    trace_id = f"{new_tokens:032x}"
    body = {"prompt": [new_tokens % 500] * 20, "max_tokens": new_tokens, "ignore_eos": True}
    server.post(
        "/v1/completions", json=body, headers={"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    )
    spans = collector.trace(trace_id, "completions", "generate_token", "generate_token")
    assert len(spans) == 9
    assert {span.parent_id for span in spans} - {span.id for span in spans} == {"1" * 16}
    (schedule,) = (span for span in spans if span.name == "schedule")
    own = [span for span in spans if span.resource["outrider.component"] == "shard"]
    work = [(s.attributes["outrider.phase"], s.attributes["outrider.computed_tokens"]) for s in own]
    assert work == [("prefill", 20), ("decode", new_tokens - 1)]
    for span in own:
        assert span.resource["process.pid"] == server.process.components("shard")[0].pid
        assert (span.resource["service.name"], span.parent_id) == ("llm", schedule.id)
        assert schedule.start < span.start < span.end < schedule.end


@pytest.mark.slow
def test_streams_go_on_after_a_shard_is_killed_and_after_one_is_frozen(server):
    with Streams(server, 40) as streams:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            streams.wait_until_all_advance()
            server.process.components("shard")[0].send_signal(number)
            wait_until(lambda: server.get("/health").status_code == 503)
            assert server.get("/live").status_code == 200
            wait_until(lambda: server.get("/health").status_code == 200)
    assert server.metrics()['outrider_restarts_total{component="shards"}'] == 2
    assert "shard 0 gave no sign of life for 3 s" in server.process.log


def test_a_killed_router_is_replaced_and_the_shard_stays(server):
    text = server.ok("/v1/completions", prompt="Salt", seed=1)["choices"][0]["text"]
    shards, (router,) = server.process.components("shard"), server.process.components("router")
    router.kill()
    wait_until(lambda: not router.is_running())
    wait_until(lambda: server.get("/health").status_code == 200)  # no connection is refused
    assert server.ok("/v1/completions", prompt="Salt", seed=1)["choices"][0]["text"] == text
    assert server.process.components("shard") == shards
    assert server.metrics()['outrider_restarts_total{component="router"}'] == 1


def test_it_is_live_but_not_ready_during_the_download():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "600"}
        with Process("launcher", "--model-id", "a/b", "--port", 0, env=env) as process:
            url = process.wait_for_url("listening on")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                assert [client.get(p).status_code for p in ("/live", "/health")] == [200, 503]
                assert "outrider_ready 0" in client.get("/metrics").text
                refused = client.post("/v1/completions", json=ONE_TOKEN)
            assert refused.json()["error"]["message"] == "the model is still loading"
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
            process.popen.terminate()
            assert process.popen.wait(30) == 0


@pytest.mark.slow
def test_the_server_ends_if_the_shards_come_back_with_other_weights(checkpoint, tmp_path):
    folder = save_random("tiny-llama", tmp_path / "model")
    with launched(folder, "--shard-uds-path", tmp_path / "s") as client:
        with Process("outrider_shard", folder, "--socket", tmp_path / "s-0") as second:
            assert second.popen.wait(60) == 1
            assert "another shard is listening" in second.log
        weights = {key: -t for key, t in load_file(folder / "model.safetensors").items()}
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / "model.safetensors")
        client.process.components("shard")[0].kill()
        assert client.process.popen.wait(120) == 1
        assert client.process.log.endswith("have come back with another checkpoint\n")


SABOTAGE = """
import os, sys, time
if "outrider_shard" in sys.orig_argv:
    import importlib.abc
    class Hook(importlib.abc.MetaPathFinder):
        def find_spec(self, name, *_):
            if name == "outrider_shard.server.service":
                sys.meta_path.remove(self)
                from outrider_shard.runner.model_runner import ModelRunner
                ModelRunner.launch = sabotaged(ModelRunner.launch)
    def is_first(mark):
        return not os.path.exists(__file__ + mark) and not open(__file__ + mark, "w").close()
    def sabotaged(launch):
        def launch_or_not(self, step, *received):
            lengths = {len(row.token_ids) for row in step.new_rows if set(row.token_ids) == {77}}
            if 14 in lengths and is_first('.spoilt'):
                self.is_spoilt = True
            if 11 in lengths or hasattr(self, "is_spoilt"):
                raise MemoryError("out of memory")
            if 12 in lengths and is_first(".hung"):
                time.sleep(3600)
            if 13 in lengths:
                os.abort()
            return launch(self, step, *received)
        return launch_or_not
    sys.meta_path.insert(0, Hook())
"""


@pytest.mark.slow
def test_steps_that_run_out_of_memory_hang_or_crash_harm_no_other_request(checkpoint, tmp_path):
    """The router and the shard have a launcher each, as in two containers."""
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    flags = ("--model-id", checkpoint("tiny-llama"), "--shard-uds-path", tmp_path / "s")
    own = ("--dtype", "float32", "--step-timeout", 3)
    env = {"PYTHONPATH": str(tmp_path)}
    with (
        Process("launcher", *flags, "--only-run", "shards", *own, env=env) as shards,
        Process("launcher", *flags, "--only-run", "router", "--port", 0) as router,
        Client(router) as client,
        Streams(client, 20),
    ):
        assert (router.components("shard"), shards.components("router")) == ([], [])
        out_of_memory, hung_once, crashing = (
            client.post("/v1/completions", json={"prompt": [77] * length, "max_tokens": 1})
            for length in (11, 12, 13)
        )
        assert out_of_memory.json()["error"]["message"] == "MemoryError: out of memory"
        assert hung_once.status_code == 200
        assert "a step has hung for 3 s" in shards.log
        assert "makes the model's process crash" in crashing.json()["error"]["message"]
        assert "beyond repair" not in shards.log
        client.ok("/v1/completions", prompt=[77] * 14, max_tokens=1)  # after it, every step fails
        assert "beyond repair" in shards.log
