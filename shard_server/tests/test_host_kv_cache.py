"""A prefix from host memory gives what it gives from the device."""

import pytest
import torch

from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.output import ModelRunnerOutput
from outrider_shard.kv_cache import offload
from shard_group import shard_group

PROMPTS = random_prompts([100, 101, 102, 103])


@pytest.fixture(autouse=True)
def a_transfer_exceeds_the_staging_buffer(monkeypatch):
    monkeypatch.setattr(offload, "STAGING_BYTES", 40_000)


def twice(driver):
    """The outputs of the second round."""
    return [driver.generate([prompt], 8)[0] for prompt in PROMPTS * 2][len(PROMPTS) :]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tiny-llama", {}),
        ("tiny-llama", {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3fn"}),
        ("tiny-llama", {"model_tier": "transformers-paged"}),
        ("tiny-gemma2", {}),
        ("tiny-mistral", {}),
        ("tiny-qwen3.5", {}),
        pytest.param("tiny-glm4-moe-lite", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_gives_the_same_bits(serve, checkpoint, name, settings):
    roomy = serve(checkpoint(name), **settings)
    on_host = [64] * len(roomy.model.traits.cache_groups)
    small = {"page_count": 10, "extra_page_count": 8, "host_page_counts": on_host}
    cramped = serve(checkpoint(name), **small, **settings)
    assert twice(cramped) == (expected := twice(roomy))
    assert min([output.cached_tokens for output in expected]) >= 80
    assert cramped.loaded_pages >= 20


def test_a_draft_models_pages_come_back_too(serve, checkpoint):
    folder = checkpoint("tiny-llama")
    options = {"page_count": 10, "host_page_counts": [64], "draft_model": str(folder)}
    outputs = twice(serve(folder, **options, **ALWAYS_DRAFTS))
    assert all(0 < output.drafted == output.accepted for output in outputs)
    assert_greedy_match(Reference(folder), outputs)


def test_loads_and_saves_among_running_requests_in_a_small_host_cache(serve, checkpoint):
    driver = serve(
        checkpoint("tiny-llama"), page_count=20, host_page_counts=[12], costs=FAST_DEVICE
    )
    outputs = driver.generate(PROMPTS * 3, 40)
    assert driver.loaded_pages > 10
    assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)


@pytest.mark.gpu
def test_a_copy_waits_for_those_before_it_and_a_pass_for_its_own_pages(device, monkeypatch):
    """Each direction in turn is made slow."""
    block = torch.zeros(3, 4, 64, dtype=torch.uint8, device=device)
    pool = offload.HostKVCache([[block]], [2], device)

    def move(page, host_page, to_host):
        return pb.Transfer(to_host=to_host, pages=[page], host_pages=[host_page])

    for name in ("_save", "_load"):
        with monkeypatch.context() as patch:
            copy = getattr(offload, name)
            patch.setattr(offload, name, lambda *a, c=copy: (torch.cuda._sleep(10**8), c(*a)))
            block[:] = torch.arange(4, device=device)[:, None]
            swaps = [move(0, 0, True), move(1, 0, False), move(2, 0, True), move(3, 0, False)]
            pool.apply(pb.Step(transfers=swaps, new_pages=[pb.NewPages(pages=[1, 3])]))
            pool.report(output := ModelRunnerOutput(device))
            assert output.result.loaded_pages == 0
            assert block[2, :, 63].tolist() == [0, 0, 2, 2]
            pool.clear()


@pytest.mark.slow
def test_on_two_shards(checkpoint):
    folder = checkpoint("tiny-gemma2")
    with shard_group(folder, 2, "--host-cache-gib", 0.01) as group, group.driver(10) as driver:
        outputs = twice(driver)
    assert driver.loaded_pages >= 20
    assert_greedy_match(Reference(folder), outputs)
