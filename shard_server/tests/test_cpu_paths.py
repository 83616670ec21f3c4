"""The whole model on a CPU: in each instruction set, and in PyTorch where there are no kernels."""

import logging

import pytest
import torch

from driving import random_prompts
from instruction_sets import above, require
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.cpu import choice, recording
from outrider_kernels.fast_paths import FastPath
from outrider_shard.forward.graph_capture import CpuGraphRecorder, Graph
from outrider_shard.loader import model_loader as loading

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the shard would take the GPU")

FAMILIES = ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-gpt2", "tiny-granite"]


def run_mix(driver):
    """Chunks, a cache hit, and batches below, at and above a graph's size."""
    (start,) = random_prompts([150])
    prompts = [start + own for own in random_prompts(range(1, 7), seed=1)]
    requests = [driver.add(prompt, 25 + 4 * i) for i, prompt in enumerate(prompts)]
    driver.finish_all()
    assert {1, 2, 3, 5} <= {len(s.decode.rows) for s in driver.steps if not s.prefill.rows}
    return [request.sink for request in requests]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.slow
def test_each_instruction_set_matches(
    serve, checkpoint, monkeypatch, instructions, three_threads, dtype
):
    monkeypatch.setattr(loading, "choose_instructions", choice.latest_instructions)
    folder = checkpoint("gpu-qwen3")
    outputs = run_mix(serve(folder, dtype=dtype, disable_fast_paths=above(instructions)))
    if dtype == "float32":
        assert_greedy_match(Reference(folder), outputs)
    else:
        assert_half_precision_match(folder, outputs, getattr(torch, dtype), "cpu")


@pytest.mark.parametrize(
    ("name", "fastest"), [("Intel Xeon", "avx512"), ("AMD EPYC", "avx512-bf16")]
)
def test_without_amx_intel_widens_bfloat16(monkeypatch, name, fastest):
    require(FastPath.AVX512_BF16)
    features = {**torch.cpu.get_capabilities(), "cpu_name": name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choice.choose_instructions([FastPath.AMX])[0] == fastest


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_in_pytorch(serve, checkpoint, name):
    outputs = run_mix(serve(checkpoint(name), disable_fast_paths=(FastPath.AVX2,)))
    assert_greedy_match(Reference(checkpoint(name)), outputs)


def test_a_trained_model_matches_in_the_default_type(serve, checkpoint, caplog):
    require(FastPath.AVX2)
    with caplog.at_level(logging.INFO):
        driver = serve(checkpoint("smollm2"), dtype=None)
    assert "in torch.bfloat16" in caplog.text
    outputs = driver.generate(random_prompts([3, 20, 50], vocab_size=30_000), 32)
    assert_half_precision_match(checkpoint("smollm2"), outputs, torch.bfloat16, "cpu")


@pytest.mark.parametrize("name", FAMILIES)
def test_recording_changes_no_bit(serve, checkpoint, monkeypatch, three_threads, name):
    def capture(self, function):
        output = function()
        return Graph(lambda: output.copy_(function()), output)

    require(FastPath.AVX2)
    recorded = run_mix(serve(checkpoint(name), dtype="bfloat16"))
    monkeypatch.setattr(CpuGraphRecorder, "capture", capture)
    assert run_mix(serve(checkpoint(name), dtype="bfloat16")) == recorded


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["tiny-gpt-oss", "tiny-llama4", "tiny-gemma4-moe", "tiny-gemma4-small", "seeing-muse"]
)
def test_decode_leaves_pytorch_only_lookups_and_scaling(serve, checkpoint, monkeypatch, name):
    def capture(self, function):
        graph = record(self, function)
        for action in graph.replay.__self__._actions:
            op = action.args[1].func if action.func is recording._fill else action.func
            steps.add(op.__name__.partition(".")[0])
        return graph

    require(FastPath.AVX2)
    steps, record = set(), CpuGraphRecorder.capture
    monkeypatch.setattr(CpuGraphRecorder, "capture", capture)
    assert_greedy_match(Reference(checkpoint(name)), run_mix(serve(checkpoint(name))))
    positions = {"index", "index_put_", "index_add_", "add", "add_", "floor_divide", "remainder"}
    processors = {"penalize", "apply_masks", "truncate"}  # in the graph for rows that use them
    assert steps - positions - processors - {"_to_copy", "stack", "mul_"} == {"run"}


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "reason"),
    [
        (choice, "_load", lambda _: None, "avx2 was not built: installing needs g++"),
        (choice, "_load", lambda _: OSError("no libgomp"), "cannot be loaded: no libgomp"),
        (torch.cpu, "get_capabilities", lambda: {"neon": True}, "this CPU has no avx2"),
    ],
)
def test_without_kernels_pytorch_serves_and_one_line_says_why(
    serve, checkpoint, monkeypatch, caplog, owner, name, stand_in, reason
):
    require(FastPath.AVX2)
    monkeypatch.setattr(owner, name, stand_in)
    outputs = serve(checkpoint("tiny-llama"), dtype=None).generate(random_prompts([20]), 8)
    (line,) = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert reason in line
    assert "PyTorch path serves" in line
    assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)
