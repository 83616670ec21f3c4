"""Pooling under a real launcher: workers, replicas, shards, kills, traces and metrics."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import VOCAB_SIZE
from collector import PROMPT_EXPORT, Collector
from pooling_engines import assert_close
from servers import launched, wait_until
from tiny_encoders import save_encoder

pytestmark = pytest.mark.slow
INPUTS = [np.random.default_rng(n).integers(3, VOCAB_SIZE, n).tolist() for n in range(1, 150, 7)]
FLAGS = ("--dtype", "float32", "--max-batch-prefill-tokens", 128)


def embed(client, headers=None):
    body = {"input": INPUTS, "add_special_tokens": False}
    response = client.post("/v1/embeddings", json=body, headers=headers)
    assert response.status_code == 200, response.text
    return np.array([one["embedding"] for one in response.json()["data"]])


@torch.no_grad()
def means(model):
    return torch.cat([model(torch.tensor([ids]))[0].mean(1) for ids in INPUTS])


def assert_a_kill_loses_nothing(client, expected):
    stop, answers = threading.Event(), []

    def keep_asking():
        while not stop.is_set():
            answers.append(embed(client))

    with ThreadPoolExecutor(4) as threads:
        asking = [threads.submit(keep_asking) for _ in range(4)]
        try:
            wait_until(lambda: len(answers) > 4)
            client.process.components("shard")[0].kill()
            wait_until(lambda: client.metrics()['outrider_restarts_total{component="shards"}'], 180)
        finally:
            stop.set()
    for one in asking:
        one.result()
    for found in (*answers, embed(client), embed(client)):
        assert_close(found, expected)
    assert client.metrics()['tgi_batch_inference_failure{method="prefill"}'] > 0


def test_an_encoder_with_replicas_and_http_workers(tmp_path):
    expected, trace_id = means(save_encoder("bert", tmp_path)), "7" * 32
    with Collector() as collector:
        flags = ("--num-replicas", 2, "--http-workers", 2, "--otlp-endpoint", collector.grpc_url)
        env = PROMPT_EXPORT | {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}
        with launched(tmp_path, *FLAGS, *flags, env=env) as client:
            assert_close(embed(client, {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}), expected)
            spans = collector.trace(trace_id, "schedule", "tokenize", "prefill", "generate_token")
            by_name = {span.name: span for span in spans}
            assert by_name["generate_token"].parent_id == by_name["schedule"].id
            (root,) = (span for span in spans if span.parent_id == "1" * 16)
            assert root.attributes["gen_ai.usage.input_tokens"] == sum(map(len, INPUTS))
            metrics = client.metrics()
            assert metrics["outrider_prompt_tokens_total"] == sum(map(len, INPUTS))
            assert metrics["tgi_request_input_length_count"] == len(INPUTS)
            assert metrics["tgi_request_success"] == 1
            assert client.get("/health").status_code == 200
            assert client.get("/info").json()["max_input_tokens"] == 200
            assert client.get("/info").json()["prefix_caching"] is False
            assert_a_kill_loses_nothing(client, expected)


def test_a_decoder_in_a_pipeline_of_two_stages(checkpoint):
    folder = checkpoint("tiny-llama")
    expected = means(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model)
    flags = ("--pooling", "mean", "--pipeline-parallel-size", 2)
    with launched(folder, *FLAGS, *flags, "--max-total-tokens", 256) as client:
        assert_close(embed(client), expected)
        assert_close(embed(client), expected)
        assert client.metrics()["outrider_cached_tokens_total"] > 0
        assert_a_kill_loses_nothing(client, expected)
