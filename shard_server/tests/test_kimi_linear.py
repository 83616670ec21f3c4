"""Kimi Linear beyond what every family is tested for."""

import shutil

import pytest

from checkpoints import change_tensors, save_random
from driving import random_prompts
from matching import Reference, assert_greedy_match

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([3, 70])


@pytest.fixture
def folder(checkpoint):
    return checkpoint("tiny-kimi-linear")


def test_the_dense_layer_may_have_its_published_name(serve, folder, tmp_path):
    """transformers saves it under the name of the experts."""

    def rename(tensors):
        keys = [key for key in tensors if "layers.0.block_sparse_moe." in key]
        assert len(keys) == 3
        for key in keys:
            tensors[key.replace("block_sparse_moe", "mlp")] = tensors.pop(key)

    published = change_tensors(shutil.copytree(folder, tmp_path / "published"), rename)
    outputs = serve(published, model_tier="native").generate(PROMPTS, 4)
    assert_greedy_match(Reference(folder), outputs)


def test_weights_may_have_the_names_that_transformers_uses_inside(serve, folder, tmp_path):
    inside = save_random("tiny-kimi-linear", tmp_path, save_original_format=False)
    assert_greedy_match(Reference(folder), serve(inside, model_tier="native").generate(PROMPTS, 4))


def test_the_host_cache_keeps_latents_and_states(serve, folder):
    driver = serve(folder, page_count=10, extra_page_count=4, host_page_counts=[64, 64])
    outputs = [driver.generate([prompt], 4)[0] for prompt in random_prompts([100, 101]) * 2][2:]
    assert driver.loaded_pages and all(output.cached_tokens >= 80 for output in outputs)
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_gives_the_same_bits_in_any_batch_and_chunks(serve, folder, dtype):
    settings = {"deterministic": True, "dtype": dtype}
    alone = serve(folder, max_prefill_tokens=128, **settings).generate(PROMPTS[1:], 4)
    driver = serve(folder, max_prefill_tokens=7, **settings)
    crowded, cached = driver.generate(PROMPTS, 4)[1], driver.generate(PROMPTS[1:], 4)[0]
    assert cached.cached_tokens > 0
    assert alone[0].logprobs == crowded.logprobs == cached.logprobs
