"""What a start shows while it waits, and how many GPUs it takes."""

import json

import httpx
import pytest

from checkpoints import copy_with
from mock_hub import mock_hub
from servers import Process, launched, wait_until

MIB = 1 << 20


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_health_and_the_json_log_follow_a_download(checkpoint, tmp_path, monkeypatch, workers):
    files = {path.name: path.read_bytes() for path in checkpoint("tiny-llama").iterdir()}
    with mock_hub(files | {"model.safetensors": bytes(25 * MIB)}, monkeypatch) as hub:
        hub.cuts["model.safetensors"] = 10 * MIB
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        flags = ("--port", 0, "--json-output", "--api-key", "secret", "--http-workers", workers)
        with (
            Process("launcher", "--model-id", "org/model", *flags, env=env) as process,
            httpx.Client(base_url=process.wait_for_url("listening on"), timeout=60) as client,
        ):
            wait_until(lambda: client.get("/health").json().get("downloaded_bytes"))
            response = client.get("/health")
            assert response.status_code == 503
            assert response.json() == {
                "error": "unhealthy",
                "error_type": "healthcheck",
                "status": "downloading",
                "message": "downloading the model: 10 of 25 MiB (40%)",
                "downloaded_bytes": 10 * MIB,
                "total_bytes": 25 * MIB,
            }
            hub.go_on.set()
            wait_until(lambda: client.get("/health").json()["status"] == "loading")
            lines = map(json.loads, process.log.splitlines())
            counts = [line["downloaded_bytes"] for line in lines if "total_bytes" in line]
            assert (counts[0], counts[-1]) == (0, 25 * MIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "gpus", "used"),
    [
        ("tiny-bloom", {}, 2, 1),
        ("tiny-gpt2", {"scale_attn_by_inverse_layer_idx": True}, 2, 1),
        ("tiny-gpt2", {"n_head": 2}, 3, 2),
    ],
    ids=["another family", "a setting that only the shards see", "too few heads"],
)
def test_the_model_id_is_enough_with_several_gpus(checkpoint, tmp_path, name, changes, gpus, used):
    """The launcher believes the variable, and torch finds no such GPUs."""
    folder = copy_with(checkpoint(name), tmp_path / "model", **changes)
    env = {"CUDA_VISIBLE_DEVICES": ",".join(str(100 + number) for number in range(gpus))}
    with launched(folder, env=env) as client:
        assert client.ok("/v1/completions", prompt="A", max_tokens=2)["choices"]
        assert len(client.process.components("shard")) == used
        assert f"using {used} of the {gpus} GPUs: " in client.process.log


@pytest.mark.slow
def test_a_number_of_shards_that_was_asked_for_is_refused(checkpoint):
    flags = ("--model-id", checkpoint("tiny-bloom"), "--port", 0, "--num-shard", 2)
    with Process("launcher", *flags) as process:
        assert process.popen.wait(300) == 1
        assert process.log.splitlines()[-1].endswith("plan for it; give --num-shard 1")
