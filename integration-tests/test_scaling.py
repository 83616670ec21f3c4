"""Replicas, stages and hosts, as a user starts them."""

import json
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import ray_cluster
from checkpoints import HUB_IDS
from crashing import Streams
from driving import Output
from lora import KINDS, save_adapter
from matching import Reference, assert_greedy_match
from outrider_router.inputs.tokenizer import ModelTokenizer
from pictures import markdown, picture
from seeing import Processor
from servers import ROOT, Client, Process, free_port, launched, wait_until

pytestmark = pytest.mark.slow

SMOLLM2, EXACT = HUB_IDS["smollm2"], ("--dtype", "float32")
SMALL = (*EXACT, "--max-batch-total-tokens", 2048, "--max-batch-prefill-tokens", 48)
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Salt and black pepper, then north! " * 12,
]


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(checkpoint("smollm2"))


def generate(client, prompt, inputs, **parameters):
    parameters = {"max_new_tokens": 12, "details": True} | parameters
    tokens = client.ok("/generate", inputs=inputs, parameters=parameters)["details"]["tokens"]
    return Output(prompt, [token["id"] for token in tokens], [token["logprob"] for token in tokens])


def outputs_of(client, folder, **parameters):
    """Batched, chunked, and from the cache."""
    tokenizer = ModelTokenizer(folder)

    def ask(text):
        return generate(client, tokenizer.encode(text, add_special_tokens=True), text, **parameters)

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        return [output for _ in range(2) for output in pool.map(ask, TEXTS)]


@pytest.mark.parametrize(("replicas", "stages", "shards"), [(1, 2, 1), (1, 2, 2), (2, 1, 1)])
def test_smollm2_matches(checkpoint, reference, replicas, stages, shards):
    counts = {"num_replicas": replicas, "pipeline_parallel_size": stages, "num_shard": shards}
    flags = [f"--{name.replace('_', '-')}={count}" for name, count in counts.items()]
    with launched(SMOLLM2, *SMALL, *flags) as client:
        assert counts.items() <= client.get("/info").json().items()
        assert_greedy_match(reference, outputs_of(client, checkpoint("smollm2")))
        assert client.metrics()["outrider_cached_tokens_total"] >= 80


def test_it_matches_over_tcp_under_torchrun_and_outlives_a_rank(checkpoint, reference):
    """Two hosts, with a stage each."""
    port, meeting = free_port(), free_port()
    addresses, env = [f"127.0.0.{n}:{port}" for n in (1, 2)], {"SHARD_TOKEN": "0123456789abcdef"}

    def host(number):
        own = ("--nnodes", 2, "--node-rank", number, "--master-addr", "127.0.0.1")
        shard = (SMOLLM2, *EXACT, "--pipeline-parallel-size", 2, "--listen", addresses[number])
        arguments = (*own, "--master-port", meeting, "-m", "outrider_shard", *shard)
        return stack.enter_context(Process("torch.distributed.run", *arguments, env=env))

    with ExitStack() as stack:
        hosts = [host(number) for number in range(2)]
        flags = (*SMALL, "--shard-addresses", ",".join(reversed(addresses)))
        client = stack.enter_context(launched(SMOLLM2, *flags, env=env))
        outputs = outputs_of(client, checkpoint("smollm2"))
        hosts[1].components("shard")[0].kill()
        assert all(one.popen.wait(60) for one in hosts)
        hosts = [host(number) for number in range(2)]  # as Kubernetes would
        outputs += outputs_of(client, checkpoint("smollm2"))
    assert_greedy_match(reference, outputs)


def on_ray(stack, model, *flags):
    if subprocess.run([*ray_cluster.WITHOUT_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("Ray is run only in a network namespace, which this host does not allow")
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    command = (sys.executable, "-m", "ray_cluster", folder, sys.executable, "-P", "-m", "launcher")
    own = ("--ray-address", ray_cluster.ADDRESS, "--unix-socket", f"{folder}/http")
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT / "integration-tests/support")}
    env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    unshare, *options = ray_cluster.WITHOUT_NETWORK
    arguments = (*options, *command, "--model-id", model, *own, *flags)
    stack.callback((process := Process(Path(unshare), *arguments, env=env)).__exit__)
    stack.callback(process.popen.kill)  # with all of Ray
    return process


def test_it_matches_on_a_ray_cluster_and_outlives_a_rank(checkpoint, reference):
    folder = checkpoint("smollm2")
    with ExitStack() as stack:
        process = on_ray(stack, SMOLLM2, *SMALL, "--pipeline-parallel-size", 2)
        client = stack.enter_context(Client(process))
        outputs = outputs_of(client, folder)
        next(child for child in process.children() if "shard 1" in child.cmdline()).kill()
        outputs += outputs_of(client, folder)
        assert "shard 1 was ended by SIGKILL; restarting" in process.log
        process.children()[0].terminate()
        assert process.popen.wait(60) == 0
    assert_greedy_match(reference, outputs)


def test_more_ranks_than_a_ray_cluster_holds_are_named(checkpoint):
    with ExitStack() as stack:
        process = on_ray(stack, checkpoint("tiny-llama"), "--num-replicas", 3, "--num-shard", 2)
        assert process.popen.wait(120) == 1
        assert "Error: replica 2: rank 0 has no CPU: 6 shards need as many" in process.log


@pytest.mark.parametrize("workers", [0, 2])
def test_killing_one_of_two_replicas_loses_no_token(checkpoint, workers):
    flags = (*EXACT, "--num-replicas", 2, "--http-workers", workers, "--max-restarts", 0)
    with launched(checkpoint("tiny-llama"), *flags) as client:
        with Streams(client, 200) as streams:
            streams.wait_until_all_advance()
            client.process.components("shard")[0].kill()
            wait_until(lambda: client.metrics()["outrider_moved_requests_total"])
            streams.wait_until_all_advance()
        assert "the other replicas go on without it" in client.process.log
        assert client.get("/health").status_code == 200


def test_a_router_restarts_while_a_replica_is_down(checkpoint):
    with launched(checkpoint("tiny-llama"), "--num-replicas", 2) as client:
        expected = client.ok("/v1/completions", prompt="A", temperature=0)["choices"]
        first, second = client.process.components("shard")
        first.suspend()
        client.process.components("router")[0].kill()
        wait_until(lambda: client.process.log.count("Serving") == 2)
        client.close()
        with Client(client.process) as again:
            assert again.ok("/v1/completions", prompt="A", temperature=0)["choices"] == expected
            first.resume()
            wait_until(lambda: again.metrics()['outrider_replica_ready{replica="0"}'])
            second.kill()
            assert again.ok("/v1/completions", prompt="A", temperature=0)["choices"] == expected


def test_the_features_together(checkpoint, tmp_path):
    """Replicas of stages behind workers, with drafts, host memory, adapters, images, a grammar."""
    folder, merged = checkpoint("qwen2.5-vl"), tmp_path / "merged"
    modules = {"target_modules": r".*language_model.*\.(q_proj|down_proj)"}
    save_adapter(folder, tmp_path / "a", 0, merged, **KINDS["attention"] | modules)
    flags = (
        *(*EXACT, "--num-replicas", 2, "--pipeline-parallel-size", 2, "--http-workers", 2),
        *("--speculate", 3, "--runtime-adapters", tmp_path, "--deterministic"),
        *("--host-cache-gib", 0.01, "--max-batch-total-tokens", 320),
    )
    processor, outputs = Processor(folder), {None: [], "a": []}

    def ask(number, adapter):
        parts = ["Salt, " * 9, picture(90, 57, number % 4), "Which boat goes north? " * 2]
        prompt, inputs = processor.of_parts(parts)
        output = generate(client, prompt, markdown(*parts), adapter_id=adapter, max_new_tokens=30)
        output.inputs = inputs
        outputs[adapter].append(output)

    with launched(folder, *flags) as client, ThreadPoolExecutor(4) as pool:
        client.ok("/v1/load_lora_adapter", lora_name="a", lora_path="a")
        list(pool.map(ask, range(24), ([None] * 4 + ["a"] * 4) * 3))
        schema = {"type": "array", "items": {"enum": [1]}, "minItems": 20, "maxItems": 20}
        body = {"prompt": "A", "model": "a", "max_tokens": 200, "n": 2, "logprobs": 2, "echo": True}
        found = client.ok(
            "/v1/completions", **body, response_format={"type": "json", "value": schema}
        )
        assert [json.loads(choice["text"][1:]) for choice in found["choices"]] == [[1] * 20] * 2
        client.ok("/v1/unload_lora_adapter", lora_name="a")
        assert client.post("/v1/completions", json=body).status_code == 404
        assert client.metrics()["outrider_loaded_kv_pages_total"]
    assert_greedy_match(Reference(folder), outputs[None])
    assert_greedy_match(Reference(merged), outputs["a"])
