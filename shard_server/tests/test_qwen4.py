"""What Qwen4 has beyond the other families: an n-gram table, and sparse attention."""

import shutil

import pytest
import torch

from checkpoints import change_tensors, copy_with
from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_runtime.errors import StartupError
from outrider_shard.weights.readers import Checkpoint
from packers import quantize
from tiny_tokenizers import EOS

PROMPTS = random_prompts([3, 60])
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


@pytest.fixture
def folder(checkpoint):
    return checkpoint("tiny-qwen4-moe")


def changed(folder, tmp_path, change):
    return change_tensors(shutil.copytree(folder, tmp_path / "changed"), change)


def table_parts(tensors):
    return sorted(key for key in tensors if key.startswith(f"{TABLE}.shard_"))


def test_an_ngram_ends_at_an_eos_also_across_chunks(serve, folder):
    prompt = [EOS, 5, 6, EOS, 7, EOS, EOS, 8, 9, 10, 11, EOS]
    outputs = [serve(folder, max_prefill_tokens=3).generate([prompt], 3)[0]]
    assert_greedy_match(Reference(folder), outputs)


def test_one_more_block_in_the_budget_does_not_match(serve, folder, tmp_path):
    outputs = serve(copy_with(folder, tmp_path / "wrong", indexer_budget=24)).generate(PROMPTS, 4)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(folder), outputs)


def test_the_table_may_be_whole_and_its_hash_functions_left_out(serve, folder, tmp_path):
    def change(tensors):
        tensors[f"{TABLE}.weight"] = torch.cat([tensors.pop(key) for key in table_parts(tensors)])
        for key in [key for key, tensor in tensors.items() if tensor.dtype == torch.int64]:
            del tensors[key]

    outputs = serve(changed(folder, tmp_path, change)).generate(PROMPTS, 4)
    assert_greedy_match(Reference(folder), outputs)


def test_block_fp8_with_an_fp8_table_matches(serve, folder, tmp_path):
    packed, plain, scale = tmp_path / "packed", tmp_path / "plain", torch.tensor([0.003])
    quantize("fp8-block", folder, packed, plain, r"gate$|lm_head|in_proj_[ab]")

    def pack(tensors):
        for key in table_parts(tensors):
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
        tensors[f"{TABLE}.weight_scale"] = scale

    def round_table(tensors):
        for key in table_parts(tensors):
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn).float() * scale

    outputs = serve(change_tensors(packed, pack)).generate(PROMPTS, 8)
    assert_greedy_match(Reference(change_tensors(plain, round_table)), outputs)


def test_the_host_cache_keeps_indexer_keys_and_ngram_states(serve, folder):
    driver = serve(folder, page_count=10, extra_page_count=8, host_page_counts=[64, 64])
    outputs = [driver.generate([prompt], 4)[0] for prompt in random_prompts([100, 101]) * 2][2:]
    assert driver.loaded_pages and all(output.cached_tokens >= 80 for output in outputs)
    assert_greedy_match(Reference(folder), outputs)


def test_a_new_table_is_loaded_in_place(serve, folder, tmp_path):
    def negate(tensors):
        for key in table_parts(tensors):
            tensors[key] = -tensors[key]

    driver, other = serve(folder), changed(folder, tmp_path, negate)
    model, table = driver.model, driver.model.decoder.layers[0].ple.table
    address = table.kernel_args.rows.data_ptr()
    model.decoder.load_weights(Checkpoint(other, model.device, model.dtype))
    assert table.kernel_args.rows.data_ptr() == address
    assert_greedy_match(Reference(other), driver.generate(PROMPTS, 4))


def test_a_table_that_lacks_a_part_is_refused(serve, folder, tmp_path):
    broken = changed(folder, tmp_path, lambda tensors: tensors.pop(table_parts(tensors)[-1]))
    with pytest.raises(StartupError, match=r"ngram_embedding has shape .* config\.json implies"):
        serve(broken)


def test_random_weights_need_no_memory_for_a_whole_table(serve, folder, tmp_path):
    huge = copy_with(folder, tmp_path / "huge", ngram_vocab_size_base=10**9, ple_layer_ids=[1])
    (output,) = serve(huge, load_format="dummy").generate(PROMPTS[:1], 2)
    assert torch.tensor(output.logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer_compress_ratio": 5}, "indexer_compress_ratio to 5"),
        ({"layer_types": ["linear_attention"] * 3}, "both linear and sparse attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(serve, folder, tmp_path, changes, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(folder, tmp_path / "other", **changes), model_tier="native")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_gives_the_same_bits_in_any_batch_and_chunks(serve, folder, dtype):
    settings = {"deterministic": True, "dtype": dtype}
    alone = serve(folder, max_prefill_tokens=64, **settings).generate(PROMPTS[1:], 4)
    driver = serve(folder, max_prefill_tokens=7, **settings)
    crowded, cached = driver.generate(PROMPTS, 4)[1], driver.generate(PROMPTS[1:], 4)[0]
    assert cached.cached_tokens > 0
    assert alone[0].logprobs == crowded.logprobs == cached.logprobs
    if dtype == "float32":
        assert_greedy_match(Reference(folder), alone)
