"""The benchmarks and the profiler, against a shape with dummy weights."""

import json
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tiny_tokenizers
from servers import ROOT, launched

pytestmark = pytest.mark.slow


def script(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def dummy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    assert script("make_shape.py", "qwen3-0.6b", folder).returncode == 0
    config = json.loads((folder / "config.json").read_text())
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(config | small))
    flags = ("--load-format", "dummy", "--profile-dir", folder / "new" / "traces")
    with launched(folder, *flags, "--disable-fast-paths", "fa3, few-rows") as client:
        yield client


def test_a_workload_is_measured_and_plotted(dummy, tmp_path):
    flags = ("cpu", "prefix", "--url", dummy.base_url, "--runs", 1)
    measured = script("run.py", *flags, "--json", tmp_path / "report.json")
    assert "| prefix |" in measured.stdout, measured.stderr
    assert "acceptance length" not in measured.stdout
    (result,) = json.loads((tmp_path / "report.json").read_text())["prefix"]
    assert set(result) > {"tokens_per_second", "first_token_ms", "token_ms", "busy_share"}
    assert script("plot.py", tmp_path / "plot.png", tmp_path / "report.json").returncode == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_server_that_stops_early_gets_no_figure(dummy):
    flags = ("cpu", "prefix", "--url", dummy.base_url, "--extra-body", '{"stop": " "}')
    assert "tokens, and the usage says" in script("run.py", *flags).stderr


def test_a_pause_is_measured_only_on_streams_that_outlast_the_prompt(dummy):
    flags = ("--url", dummy.base_url, "--prompt-tokens", 4000, "--streams", 1, "--runs", 1)
    assert "not every stream ran" in script("pause.py", *flags, "--stream-tokens", 2).stderr
    assert "gaps meanwhile: p99" in script("pause.py", *flags, "--stream-tokens", 1000).stdout


def test_images_are_measured_on_a_vision_shape_in_w8a8(tmp_path):
    assert script("make_shape.py", "qwen2.5-vl-7b", tmp_path, "--w8a8").returncode == 0
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config["vision_config"] |= {"depth": 1, "hidden_size": 64, "out_hidden_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with launched(tmp_path, "--load-format", "dummy", "--max-total-tokens", 4096) as client:
        assert "quantization: compressed-tensors" in client.process.log
        flags = ("--side", 112, "--images", 2, "--streams", 1, "--stream-tokens", 1000, "--runs", 1)
        measured = script("images.py", "--url", client.base_url, *flags)
        assert "gaps beside 1: p99" in measured.stdout, measured.stderr
        assert client.metrics()["outrider_sent_images_total"] == 5


def narrow_shape(shape, folder):
    assert script("make_shape.py", shape, folder).returncode == 0
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    if "vision_config" in config:
        text |= {"head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        config["vision_config"] |= {"depth": 1, "hidden_size": 64, "out_hidden_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("shape", "drafter"),
    [("llama-3.1-8b", "eagle3"), ("qwen3.5-9b", "mtp"), ("qwen3.5-9b", "dflash")],
)
def test_a_drafters_shape_is_served_and_its_figures_name_the_fixed_length(tmp_path, shape, drafter):
    flags = ["--load-format", "dummy", "--fixed-acceptance-length", 3, "--speculate", 3]
    flags += ["--max-total-tokens", 512, "--max-batch-size", 1]
    if drafter != "mtp":
        flags += ["--draft-model", narrow_shape(f"{shape}-{drafter}", tmp_path / "drafter")]
    with launched(narrow_shape(shape, tmp_path / "target"), *flags) as client:
        assert client.get("/info").json()["drafter"] == drafter
        flags = ["gpu", "single-sampled", "--url", client.base_url, "--runs", 1]
        measured = script("run.py", *flags, "--json", tmp_path / "report.json")
    assert "acceptance length is fixed at 3 tokens" in measured.stdout, measured.stderr
    (result,) = json.loads((tmp_path / "report.json").read_text())["single-sampled"]
    assert result["fixed_acceptance_length"] == 3


def test_a_steps_masks_are_timed(tmp_path):
    tokenizer = tmp_path / "tokenizer.json"
    tiny_tokenizers.byte_level().save(str(tokenizer))
    command = [sys.executable, "-m", "grammars.mask_time", tokenizer, "--steps", "20"]
    timed = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    names = [line.partition(":")[0] for line in timed.stdout.splitlines()]
    assert names == ["all threads", "holding the GIL", "elapsed"], timed.stderr


def test_the_trained_head_is_measured_on_other_templates_and_topics():
    splits = tomllib.loads((ROOT / "benchmarks/speculation/eagle3/prompts.toml").read_text())
    seen = " ".join(" ".join(t.values()) for t in splits["training"].values()).lower()
    for table in splits["held_out"].values():
        parts = [*table["templates"].strip().splitlines(), *table["topics"].split(",")]
        assert not [part for part in parts if part.strip().lower() in seen]


def test_a_trace_holds_the_steps_that_ran_meanwhile_and_one_is_taken_at_a_time(dummy):
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(dummy.post, "/profile", json={"seconds": 1}) for _ in range(2)]
        while not all(call.done() for call in calls):
            dummy.ok("/v1/completions", prompt="Hi", max_tokens=2)
    taken, refused = sorted((call.result() for call in calls), key=lambda r: r.status_code)
    assert "another profile is being recorded" in refused.json()["error"]
    (path,) = taken.json()["traces"]
    names = {event.get("name") for event in json.loads(Path(path).read_text())["traceEvents"]}
    assert names & {"CPU kernels", "aten::linear"}


def test_profiling_is_off_by_default(server):
    response = server.post("/profile", json={})
    assert response.status_code == 422
    assert "--profile-dir" in response.json()["error"]


def test_the_log_says_where_the_start_went(dummy):
    assert "importing took" in dummy.process.log


def test_an_unknown_fast_path_is_refused_with_the_known_ones():
    command = [sys.executable, "-m", "launcher", "--model-id=x", "--disable-fast-paths=fa4"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "'fa4' is not one of all, few-rows" in refused.stderr
