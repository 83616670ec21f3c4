"""Starting and stopping."""

import os
import signal
import socket
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest
from safetensors.torch import load_file, save_file

from checkpoints import HUB_IDS, copy_with
from crashing import is_gone
from driving import Output
from matching import Reference, assert_greedy_match
from outrider_router.inputs.tokenizer import ModelTokenizer
from servers import Process, launched, wait_until

LONG_STREAM = {
    "prompt": "A",
    "max_tokens": 1000,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
SLOWLY = ("--disable-fast-paths", "all")  # or that stream could end before a test interrupts it


def refusal(model, *flags, env=None):
    """The line that start-up ends with, having checked that it ends cleanly."""
    mark = {"OUTRIDER_TEST_RUN": uuid.uuid4().hex}
    with Process("launcher", "--model-id", model, "--port", 0, *flags, env=mark | (env or {})) as p:
        assert p.popen.wait(120) == 1
        log = p.log
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            assert not mark.items() <= process.environ().items()
    assert "Traceback" not in log
    assert log.count("Error: ") == 1
    line = log.splitlines()[-1]
    assert line.startswith("Error: ")
    return line


@pytest.mark.parametrize("model", ["./no/such/folder", "HuggingFaceTB/SmolLM2-135M-Instrct"])
def test_a_wrong_model_id_is_named(model):
    assert model in refusal(model, env={"HF_HUB_OFFLINE": "1"})


def test_a_gated_model_is_refused_with_the_fix(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        line = refusal("some/model", env=env)
        hub.shutdown()
    assert line == "Error: some/model is gated: accept its terms on the Hub and set HF_TOKEN"


def test_an_unsupported_architecture_is_named(checkpoint, tmp_path):
    changes = {"model_type": "vit", "architectures": ["ViTModel"]}
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model", **changes)
    assert "unsupported architecture ViTModel" in refusal(folder)


@pytest.mark.slow
def test_a_missing_weight_is_named_once_though_two_shards_miss_it(checkpoint, tmp_path):
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model")
    weights = load_file(checkpoint("tiny-llama") / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "model.layers.1.mlp.up_proj.weight is missing" in refusal(folder, "--num-shard", 2)


def test_a_missing_tokenizer_is_named(checkpoint, tmp_path):
    folder = copy_with(checkpoint("tiny-qwen2"), tmp_path / "model")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(folder)


def test_a_draft_model_that_is_missing_or_has_another_vocabulary_is_named(checkpoint):
    folder, offline = checkpoint("tiny-llama"), {"HF_HUB_OFFLINE": "1"}
    assert "--draft-model: 'a/b'" in refusal(folder, "--draft-model", "a/b@v2", env=offline)
    line = refusal(folder, "--draft-model", HUB_IDS["smollm2"])
    assert "--draft-model: it has another vocabulary" in line


def test_a_port_in_use_is_named(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(checkpoint("tiny-llama"), "--port", port)
    assert f"port {port}: Address already in use" in line


def test_limits_that_contradict_each_other_are_named(checkpoint):
    flags = ("--max-total-tokens", 512, "--max-batch-total-tokens", 256)
    assert "--max-total-tokens 512 exceeds the 256" in refusal(checkpoint("tiny-llama"), *flags)


@pytest.mark.slow
def test_two_shards_serve_and_sigterm_drains_an_open_stream(checkpoint):
    folder = checkpoint("tiny-llama")
    with launched(
        folder, "--dtype", "float32", env={"NUM_SHARD": "2", "PREFIX_CACHING": "0"}
    ) as client:
        children = client.process.children()
        assert len(children) == 3
        text, parameters = "Salt and pepper " * 9, {"max_new_tokens": 20, "details": True}
        tokens = client.ok("/generate", inputs=text, parameters=parameters)["details"]["tokens"]
        prompt = ModelTokenizer(folder).encode(text, add_special_tokens=True)
        output = Output(prompt, [t["id"] for t in tokens], [t["logprob"] for t in tokens])
        assert_greedy_match(Reference(folder), [output])
        usage = client.ok("/v1/completions", prompt=text)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0

        events = client.events("/v1/completions", **LONG_STREAM | {"max_tokens": 300})
        next(events)
        for pid in (client.process.popen.pid, *(child.pid for child in children)):
            os.kill(pid, signal.SIGTERM)  # to all of them, as systemd does
        *_, last, done = events
        assert (last["usage"]["completion_tokens"], done) == (300, "[DONE]")
        assert client.process.popen.wait(30) == 0
        assert all(map(is_gone, children))


@pytest.mark.slow
def test_sigterm_drains_only_within_its_limit(checkpoint):
    with launched(checkpoint("tiny-llama"), "--graceful-termination-timeout", 1, *SLOWLY) as client:
        _, shard = children = client.process.children()
        events = client.events("/v1/completions", **LONG_STREAM)
        next(events)
        shard.suspend()
        client.process.popen.terminate()
        assert list(events)[-1]["error"]["message"] == "the server is shutting down"
        assert client.process.popen.wait(30) == 0
        assert all(map(is_gone, children))


@pytest.mark.slow
def test_no_child_outlives_a_killed_launcher_and_a_restart_works(checkpoint):
    with launched(checkpoint("tiny-llama")) as client:
        children, port = client.process.children(), client.base_url.port
        client.ok("/v1/completions", prompt="A")
        client.process.popen.kill()
        wait_until(lambda: all(map(is_gone, children)))

    with launched(checkpoint("tiny-llama"), "--port", port, "--max-restarts", 0, *SLOWLY) as client:
        _, shard = children = client.process.children()
        events = client.events("/v1/completions", **LONG_STREAM)
        next(events)
        shard.kill()  # and with no restart left, no request is left hanging
        assert "error" in list(events)[-1]
        assert client.process.popen.wait(30) == 1
        assert "shard 0" in client.process.log.splitlines()[-1]
        assert all(map(is_gone, children))


@pytest.fixture
def default_sighup():
    """Under nohup the launcher would inherit an ignored SIGHUP, and keep it so."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.mark.slow
@pytest.mark.usefixtures("default_sighup")
def test_a_shard_that_dies_during_the_drain_is_reported(checkpoint, tmp_path):
    (odd := tmp_path / "a b").mkdir()  # and two ranks meet although TMPDIR is no good in a URL
    with launched(checkpoint("tiny-llama"), "--num-shard", 2, env={"TMPDIR": str(odd)}) as client:
        shard = client.process.components("shard")[0]
        events = client.events("/v1/completions", **LONG_STREAM)
        next(events)
        shard.suspend()
        client.process.popen.send_signal(signal.SIGHUP)
        wait_until(lambda: "stopping" in client.process.log)
        shard.kill()
        assert "error" in list(events)[-1]
        assert client.process.popen.wait(30) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_download_that_hangs(number):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        hub.settimeout(60)
        with (
            Process("launcher", "--model-id", "a/b", "--port", 0, env=env) as process,
            hub.accept()[0],
        ):
            process.popen.send_signal(number)
            assert process.popen.wait(30) == 0
