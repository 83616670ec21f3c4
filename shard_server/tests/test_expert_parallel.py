"""--enable-expert-parallel, for every native model with experts and for the quantized formats."""

import logging
from functools import cache

import pytest
import torch

from checkpoints import save_random
from driving import random_prompts
from every_way import LIMITS
from matching import Reference, assert_greedy_match
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.registry import ARCHITECTURES
from packers import quantize, quantize_fp8_blocks, quantize_stacks
from rank_workers import briefly, every_way, rank_workers
from shard_group import shard_group
from tiny_configs import CONFIGS

WITH_EXPERTS = [
    name
    for name, config in CONFIGS.items()
    if name.startswith(("tiny-", "latent-")) and config["model_type"] in ARCHITECTURES
    if any("expert" in key and value for key, value in config.items())
]
IN_EVERY_WAY = ("tiny-glm4-moe", "tiny-minimax-m2", "tiny-nemotron-h")  # the caches are as ever
PLAIN = r"\.gate$|lm_head|embed|mixer\.(in|out)_proj"
FORMATS = [
    *((form, "even-glm4-moe") for form in ("fp8", "gptq-act-order", "awq", "w4a16-asymmetric")),
    *((form, "even-minimax-m2") for form in ("fp8", "gptq-8bit", "bnb-nf4", "bnb-int8", "nvfp4")),
    ("nvfp4-modelopt", "even-nemotron"),
    ("mxfp4-openai", "even-gpt-oss"),
    ("nvfp4-modelopt", "even-llama4"),
]


@pytest.fixture(scope="module")
def with_four_heads(checkpoint, tmp_path_factory):
    """A tiny model's folder and reference. It gets more heads if four shards need them."""

    @cache
    def load(name):
        config, folder = CONFIGS[name], checkpoint(name)
        if config["num_attention_heads"] < 4:
            heads = {key: 2 * config[key] for key in ("num_attention_heads", "num_key_value_heads")}
            if linear := config.get("linear_attn_config"):
                heads["linear_attn_config"] = linear | {"num_heads": 2 * linear["num_heads"]}
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(CONFIGS, name, config | heads)
                folder = save_random(name, tmp_path_factory.mktemp("heads"))
        return folder, Reference(folder)

    return load


@pytest.fixture(scope="module", params=[(2, 1), (4, 1), (2, 2)], ids="{0[0]}x{0[1]}".format)
def workers(request):
    shards, stages = request.param
    with rank_workers(shards * stages, stages) as workers:
        yield workers, shards, stages


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_each_family_matches(workers, with_four_heads, name):
    (ranks, shards, stages), (folder, reference) = workers, with_four_heads(name)
    work = every_way if shards * stages == 2 and name in IN_EVERY_WAY else briefly
    results = ranks.run(folder, work, enable_expert_parallel=True, model_tier="native")
    assert_greedy_match(reference, results[0][0])
    by_layer = [
        layer
        for start in range(0, len(results), shards)
        for layer in zip(*(layers for _, layers in results[start : start + shards]), strict=True)
    ]
    assert by_layer
    for layer in by_layer:  # each expert is on one rank
        assert [expert for held, _ in layer for expert in held] == list(range(layer[0][1]))


@pytest.fixture(scope="module")
def two_ranks():
    with rank_workers(2) as workers:
        yield workers


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), FORMATS)
def test_each_format_matches(two_ranks, checkpoint, tmp_path, form, name):
    folder, plain = folders = tmp_path / "packed", tmp_path / "plain"
    if name in ("even-gpt-oss", "even-llama4"):
        quantize_stacks(form, checkpoint(name), *folders)
    elif form == "fp8":
        quantize_fp8_blocks(checkpoint(name), *folders, PLAIN)
    else:
        quantize(form, checkpoint(name), *folders, PLAIN)
    (outputs, _), _ = two_ranks.run(folder, briefly, enable_expert_parallel=True)
    assert_greedy_match(Reference(plain), outputs)


@pytest.mark.slow
def test_real_shards_take_the_flag(checkpoint):
    folder, flags = checkpoint("tiny-gpt-oss"), ("--enable-expert-parallel", "--deterministic")
    with shard_group(folder, 2, *flags) as group, group.driver(**LIMITS) as driver:
        together = driver.generate(prompts := random_prompts([1, 45, 9]), 8)
        (alone,) = driver.generate(prompts[2:], 8)
        assert "this shard has experts 3 to 5 of 6" in group.processes[1].log
    assert alone.logprobs == together[2].logprobs
    assert_greedy_match(Reference(folder), together)


@pytest.mark.parametrize(
    ("name", "shards", "message"),
    [
        ("tiny-mixtral", 1, "not used, since there is one shard"),
        ("tiny-llama", 2, "not used, since these layers have no experts"),
        ("tiny-mixtral", 5, "not used, since there are only 4 experts"),
        ("tiny-qwen3-moe", 3, "this shard has experts 0 to 1 of 7"),
    ],
)
def test_the_log_says_what_the_flag_does(checkpoint, caplog, name, shards, message):
    config = OutriderConfig.of(enable_expert_parallel=True)
    with caplog.at_level(logging.INFO):
        load_model(checkpoint(name), config, ParallelState(tp_size=shards), torch.device("cpu"))
    assert f"expert parallelism: {message}" in caplog.text
