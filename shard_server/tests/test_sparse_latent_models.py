"""DeepSeek V3.2 and GLM-5 beyond what every family is tested for: the indexer and its cache."""

import shutil

import pytest

from checkpoints import change_tensors, copy_with
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from matching import Reference, assert_greedy_match
from outrider_runtime.errors import StartupError
from outrider_shard.weights.readers import Checkpoint
from packers import quantize
from shard_group import shard_group

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([3, 70])


@pytest.fixture
def folder(checkpoint):
    return checkpoint("tiny-glm5")


@pytest.mark.parametrize(
    "changes",
    [
        {"index_topk": 22},
        {"index_topk": 20},
        {"indexer_types": ["full", "shared", "shared", "shared"]},
    ],
)
def test_another_selection_does_not_match(serve, folder, tmp_path, changes):
    outputs = serve(copy_with(folder, tmp_path / "wrong", **changes)).generate(PROMPTS, 4)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(folder), outputs)


def test_a_row_grows_from_dense_attention_into_sparse(serve, folder):
    assert_greedy_match(Reference(folder), serve(folder).generate(random_prompts([15]), 14))


def test_a_shared_layer_keeps_no_indexer_keys(serve, folder):
    widths = [cache.shape(1)[-1] for cache in serve(folder).model.decoder.caches]
    assert widths == [84, 24, 84, 84, 84, 24]


def test_the_host_cache_keeps_indexer_keys(serve, folder):
    driver = serve(folder, page_count=10, host_page_counts=[64])
    outputs = [driver.generate([prompt], 4)[0] for prompt in random_prompts([100, 101]) * 2][2:]
    assert driver.loaded_pages and all(output.cached_tokens >= 80 for output in outputs)
    assert_greedy_match(Reference(folder), outputs)


def test_drafts_change_no_token(serve, folder):
    driver = serve(folder, draft_model=str(folder), costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    outputs = driver.generate(PROMPTS, 30)
    assert sum(output.accepted for output in outputs) > 30
    assert_greedy_match(Reference(folder), outputs)


def test_a_pipeline_stage_starts_with_an_indexer(folder):
    """An even split would start the second stage with a shared layer."""
    flags = ("--pipeline-parallel-size", "2", "--model-tier", "native")
    with shard_group(folder, 2, *flags) as group, group.driver() as driver:
        outputs = driver.generate(PROMPTS, 8)
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.parametrize("indexer_types", [["full", "full"], ["full", "shared"]])
def test_block_fp8_matches(serve, checkpoint, tmp_path, indexer_types):
    """As published: `weights_proj` is not quantized, and a shared layer may store an indexer."""
    source = copy_with(checkpoint("even-glm5"), tmp_path / "source", indexer_types=indexer_types)
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize("fp8-block", source, packed, plain, r"gate$|lm_head|weights_proj")
    outputs = serve(packed, model_tier="native").generate(PROMPTS, 8)
    assert_greedy_match(Reference(plain), outputs)


def test_new_indexer_weights_are_loaded_in_place(serve, folder, tmp_path):
    def change(tensors):
        for key in [key for key in tensors if "k_norm" in key]:
            tensors[key] = tensors[key].flip(0)

    other, driver = change_tensors(shutil.copytree(folder, tmp_path / "new"), change), serve(folder)
    driver.model.decoder.load_weights(Checkpoint(other, driver.model.device, driver.model.dtype))
    assert_greedy_match(Reference(other), driver.generate(PROMPTS, 4))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "indexer_types"),
        ({"index_topk": 0}, "index_topk"),
        ({"index_head_dim": 8}, "index_head_dim"),
    ],
)
def test_a_bad_indexer_is_refused_by_name(serve, folder, tmp_path, changes, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(folder, tmp_path / "bad", **changes), model_tier="native")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_gives_the_same_bits_in_any_batch_and_chunks(serve, folder, dtype):
    settings = {"deterministic": True, "dtype": dtype}
    alone = serve(folder, max_prefill_tokens=128, **settings).generate(PROMPTS[1:], 4)
    driver = serve(folder, max_prefill_tokens=7, **settings)
    crowded, cached = driver.generate(PROMPTS, 4)[1], driver.generate(PROMPTS[1:], 4)[0]
    assert cached.cached_tokens > 0
    assert alone[0].logprobs == crowded.logprobs == cached.logprobs
    if dtype == "float32":
        assert_greedy_match(Reference(folder), alone)
