"""Pipeline stages in real processes, against transformers."""

import grpc
import pytest
import torch

from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_proto import generate_pb2 as pb
from outrider_shard.distributed.parallel_state import ParallelState
from pictures import picture
from seeing import Asker
from servers import wait_until
from shard_group import Stream, shard_group

PROMPTS = random_prompts([1, 16, 30, 45, 7])


def stages(folder, count, *flags, shards=1):
    return shard_group(folder, count * shards, "--pipeline-parallel-size", count, *flags)


@pytest.mark.parametrize(("layers", "sizes"), [(30, [15, 15]), (7, [3, 2, 2]), (3, [1, 1, 1])])
def test_every_layer_is_in_one_stage(layers, sizes):
    parts = [
        ParallelState(pp_rank=i, pp_size=len(sizes)).pp_layers(layers) for i in range(len(sizes))
    ]
    assert [layer for part in parts for layer in part] == list(range(layers))
    assert list(map(len, parts)) == sizes


@pytest.mark.slow
def test_two_stages_match_and_survive_a_step_that_reaches_only_one(checkpoint):
    folder, lone = checkpoint("tiny-qwen3"), pb.Step(prefill={"rows": [0], "token_counts": [2]})
    lone.new_rows.add(token_ids=[5, 6], prompt_tokens=2)
    with stages(folder, 2, "--speculate", 4) as group:
        with group.driver(costs=FAST_DEVICE, **LIMITS, **ALWAYS_DRAFTS) as driver:
            outputs = driver.generate(PROMPTS, 60)
        assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)
        for stub, page_count in zip(group.stubs * 2, (40, 40, 64, 40), strict=True):
            stream, lone.epoch = Stream(stub), group.next_epoch()
            stream.send(lone)
            wait_until(lambda: group.next_epoch() > lone.epoch)
            with group.driver(page_count, max_prefill_tokens=20) as driver:
                outputs += driver.generate(PROMPTS, 6)
            stream.close()
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "shards"),
    [
        ("tiny-gemma2", 2, 2),
        ("tiny-gemma4-small", 2, 2),
        ("tiny-gpt2", 2, 1),
        ("tiny-qwen3-moe", 2, 1),
        ("tiny-phi3", 2, 1),
        ("tiny-qwen3.5", 3, 1),
        ("tiny-qwen3.5-moe", 2, 1),
        ("tiny-qwen3-next", 2, 1),
        ("tiny-qwen2-moe", 2, 1),
        ("tiny-qwen4-moe", 3, 1),
    ],
)
def test_windows_learned_positions_experts_and_states(checkpoint, name, count, shards):
    flags = ("--host-cache-gib", 0.01)
    with (
        stages(checkpoint(name), count, *flags, shards=shards) as group,
        group.driver(**LIMITS) as driver,
    ):
        outputs = driver.generate(random_prompts([90] * 5 + [1, 16, 45]), 60)
        outputs += driver.generate([output.prompt for output in outputs], 4)
    assert driver.resumptions and driver.loaded_pages
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
def test_a_draft_model_runs_in_the_first_stage_and_in_bfloat16(checkpoint):
    folder = checkpoint("tiny-llama")
    flags = ("--draft-model", folder, "--dtype", "bfloat16")
    with stages(folder, 2, *flags) as group, group.driver(**ALWAYS_DRAFTS) as driver:
        outputs = driver.generate(PROMPTS, 40)
    assert sum(o.accepted for o in outputs) > 0.9 * sum(o.drafted for o in outputs) > 0
    assert_half_precision_match(folder, outputs, torch.bfloat16, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_images(checkpoint, name):
    wide, tall = picture(90, 57), picture(41, 100, 1)
    with stages(checkpoint(name), 2) as group, group.driver(48, max_prefill_tokens=24) as driver:
        asker = Asker(driver, checkpoint(name), group.stubs[1].Info(pb.InfoRequest()).vision)
        outputs = asker.ask(["A", wide, "Which boat goes north?"], ["A boat"], [tall, wide, "?"])
        outputs += asker.ask(["A", wide, "No!"])
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
def test_a_stage_whose_warm_up_fails_exits_so_that_no_other_waits_for_it(checkpoint):
    with stages(checkpoint("tiny-llama"), 2) as group:
        sound, broken = (pb.WarmupRequest(max_rows=1, max_total_tokens=n) for n in (64, 0))
        other = group.stubs[1].Warmup.future(sound, wait_for_ready=True, timeout=120)
        with pytest.raises(grpc.RpcError, match="FAILED_PRECONDITION"):
            group.stubs[0].Warmup(broken, wait_for_ready=True, timeout=120)
        assert group.processes[0].popen.wait(30) == 1
        other.cancel()
