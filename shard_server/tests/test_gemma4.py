"""What is particular to Gemma 4 and Muse Glimmer. `test_families.py` has the rest."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from checkpoints import change_tensors, copy_with
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS, run_every_way
from lora import save_adapter
from matching import Reference, assert_greedy_match
from outrider_kernels.ops import reference
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures.gemma.gemma4 import Gemma4ForCausalLM
from outrider_shard.models.configs import read_config
from packers import quantize, quantize_stacks
from shard_group import shard_group

PROMPTS = random_prompts([1, 16, 45])
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


def constructed(folder, **ranks):
    config, cpu = read_config(folder).get_text_config(), torch.device("cpu")
    build = BuildContext(reference, torch.float32, cpu, ParallelState(**ranks), max_positions=2048)
    return Gemma4ForCausalLM(config, build)


def test_the_published_config_gives_each_type_of_layer_its_heads(tmp_path):
    shutil.copy(SHAPES / "gemma-4-26b-a4b.json", tmp_path / "config.json")
    model = constructed(tmp_path)
    heads = [(spec.kv_heads, spec.head_dim, spec.window) for spec in model.traits.cache_specs]
    assert heads == ([(8, 256, 1024)] * 5 + [(2, 512, None)]) * 5
    assert round(model.weight_count / 1e9, 1) == 25.2


def test_layers_that_share_kv_have_no_cache_and_no_kv_projection(serve, checkpoint):
    driver = serve(checkpoint("tiny-gemma4-small"))
    decoder = driver.model.decoder
    assert [cache.spec.window for cache in decoder.caches] == [21, 21, None]
    outputs = [layer.self_attn.qkv_proj.weight.shape[0] for layer in decoder.layers]
    assert outputs == [12 * 16, 12 * 16, 12 * 32, 6 * 16, 6 * 32]


def test_layers_that_share_kv_run_only_on_each_prompts_last_token(serve, checkpoint):
    driver, rows = serve(checkpoint("tiny-gemma4-small"), cuda_graphs=(0,)), []
    for layer in driver.model.decoder.layers:
        layer.mlp = lambda x, *args, mlp=layer.mlp, **options: (
            rows.append(len(x.x)) or mlp(x, *args, **options)
        )
    driver.generate([PROMPTS[1]], 1)
    assert rows == [16, 16, 1, 1, 1]


def test_a_pipeline_keeps_shared_kv_in_its_last_stage(checkpoint):
    folder = checkpoint("tiny-gemma4-small")
    stages = [constructed(folder, pp_rank=rank, pp_size=2).layer_indices for rank in range(2)]
    assert stages == [range(1), range(1, 5)]
    with pytest.raises(StartupError, match=r"layers 1 to 4 share .*-parallel-size to 2"):
        constructed(folder, pp_size=3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_kv_shared_layers": 3}, "no layer of their type to share"),
        ({"num_kv_shared_layers": -1}, "no layer of their type to share"),
        ({"per_layer_config": {"2": {"intermediate_size": 8}}}, "per_layer_config, for interm"),
        ({"per_layer_config": {"3": {"num_key_value_heads": 1}}}, "one with other heads"),
        ({"vocab_size_per_layer_input": 100}, "for only some tokens"),
    ],
)
def test_a_config_that_it_cannot_serve_is_refused(serve, checkpoint, tmp_path, changes, cause):
    folder = copy_with(checkpoint("tiny-gemma4-small"), tmp_path / "model", **changes)
    with pytest.raises(StartupError, match=cause):
        serve(folder, model_tier="native")


def test_shared_keys_of_any_size_fit_an_fp8_cache(serve, checkpoint, tmp_path):
    def enlarge_keys(tensors):
        for key, tensor in tensors.items():
            tensor *= 2.0 ** (18 * ("k_norm" in key) - 18 * ("q_norm" in key))

    def mean_error(folder):
        driver, exact = serve(folder, kv_cache_dtype="fp8_e4m3fn"), Reference(folder)
        assert [cache.dtype.itemsize for cache in driver.model.decoder.caches] == [1, 1, 1]
        outputs = driver.generate(PROMPTS, 16)
        return (
            torch.cat([exact.logprobs(o) - torch.tensor(o.logprobs) for o in outputs]).abs().mean()
        )

    usual = checkpoint("even-gemma4")
    large = change_tensors(shutil.copytree(usual, tmp_path / "large"), enlarge_keys)
    assert mean_error(large) < 2 * mean_error(usual) < 0.3


@pytest.mark.slow
def test_drafts_change_no_token_with_shared_kv(serve, checkpoint):
    folder = checkpoint("tiny-gemma4-small")
    driver = serve(folder, draft_model=str(folder), costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    outputs = driver.generate(PROMPTS, 50)
    assert sum(output.accepted for output in outputs) > 75
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-channel", "w4a16", "nvfp4-modelopt"])
def test_quantized_layers_and_experts_match(serve, checkpoint, tmp_path, form):
    experts, plain_experts = tmp_path / "experts", tmp_path / "plain-experts"
    quantize_stacks(form, checkpoint("even-gemma4"), experts, plain_experts, separate=True)
    assert_greedy_match(Reference(plain_experts), serve(experts).generate(PROMPTS, 8))
    quantize(form, checkpoint("even-gemma4"), tmp_path / "dense", tmp_path / "plain", "router")
    assert_greedy_match(
        Reference(tmp_path / "plain"), serve(tmp_path / "dense").generate(PROMPTS, 8)
    )


@pytest.mark.slow
def test_an_adapter_of_every_matrix_on_two_stages(checkpoint, tmp_path):
    base, merged = checkpoint("tiny-gemma4-small"), tmp_path / "merged"
    adapter = save_adapter(base, tmp_path / "all", 0, merged, r=4, target_modules="all-linear")
    targets = json.loads((adapter / "adapter_config.json").read_text())["target_modules"]
    assert any("per_layer_model_projection" in target for target in targets)
    flags = ("--pipeline-parallel-size", 2, "--lora-adapters", f"all={adapter}")
    with shard_group(base, 2, *flags) as group, group.driver() as driver:
        (listed,) = group.stubs[0].Info(pb.InfoRequest()).adapters
        requests = [driver.add(prompt, 8, adapter=listed.digest) for prompt in PROMPTS]
        driver.finish_all()
    assert_greedy_match(Reference(merged), [request.sink for request in requests])


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_muse_glimmer_matches_in_float32(serve, checkpoint, shards):
    folder = checkpoint("seeing-muse")
    if shards == 1:
        outputs = run_every_way(serve(folder, model_tier="native", costs=FAST_DEVICE, **LIMITS))
    else:
        with shard_group(folder, shards) as group, group.driver(**LIMITS) as driver:
            outputs = run_every_way(driver)
    assert_greedy_match(Reference(folder), outputs)
