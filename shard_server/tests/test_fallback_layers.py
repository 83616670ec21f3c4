"""transformers' models on our linear and MoE layers: quantized, on shards, with adapters or FP8."""

import re
import shutil

import pytest
import torch
from test_adapters import adapt, check, listed, run_mixed
from test_cache_types import assert_rounds_alike
from transformers import AutoModelForCausalLM
from transformers.models.starcoder2.modeling_starcoder2 import Starcoder2MLP

from checkpoints import change_tensors, copy_with, rounded_copy
from driving import random_prompts
from every_way import LIMITS, run_every_way
from lora import KINDS
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.kv_cache.sizing import page_bytes
from outrider_shard.models.transformers import loading
from outrider_shard.models.transformers.layers import ParallelExperts, ParallelLinear
from packers import PACKERS, quantize, quantize_fp8_blocks
from shard_group import shard_group

PROMPTS = random_prompts([1, 45])
slow = pytest.mark.slow


@pytest.fixture
def packed(checkpoint, tmp_path):
    def packed(form, name, skipped=r"\.gate$"):
        if form.startswith(("gptq", "awq")):  # their libraries cannot pack an odd vocabulary
            skipped += "|lm_head"
        folders = tmp_path / "packed", tmp_path / "plain"
        quantize(form, checkpoint(name), *folders, skipped)
        return folders

    return packed


def ours(driver, kind):
    return [one for one in driver.model.decoder.model.modules() if isinstance(one, kind)]


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("gptq", "even-olmoe"),
        *(pytest.param(form, "even-starcoder2", marks=slow) for form in PACKERS),
        *(pytest.param(form, "even-olmoe", marks=slow) for form in ("bnb-nf4", "nvfp4", "awq")),
    ],
)
def test_a_quantized_checkpoint_matches(serve, packed, form, name):
    folder, plain = packed(form, name)
    driver = serve(folder)
    assert driver.model.tier == "transformers-paged" and driver.model.quantization
    assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


@slow
def test_stacked_experts_in_fp8_blocks_match(serve, checkpoint, tmp_path):
    stacked, folder, plain = (tmp_path / name for name in ("stacked", "packed", "plain"))
    model = AutoModelForCausalLM.from_pretrained(checkpoint("even-olmoe"))
    shutil.copytree(checkpoint("even-olmoe"), stacked)
    model.save_pretrained(stacked, save_original_format=False)
    quantize_fp8_blocks(stacked, folder, plain, r"embed|lm_head|\.gate$")
    assert_greedy_match(Reference(plain), serve(folder).generate(PROMPTS, 8))


def test_quantize_rounds_all_but_the_router_and_the_head(serve, checkpoint, tmp_path):
    plain = rounded_copy(checkpoint("even-olmoe"), tmp_path / "plain", "eetq")
    driver = serve(checkpoint("even-olmoe"), quantize="eetq")
    assert_greedy_match(Reference(plain), driver.generate(PROMPTS, 8))


def test_transformers_holds_none_of_our_matrices(serve, checkpoint, monkeypatch):
    held, load = {}, loading.from_tensors

    def watched(*arguments):
        model = load(*arguments)
        held.update({k: v.untyped_storage().nbytes() for k, v in model.named_parameters()})
        return model

    monkeypatch.setattr(loading, "from_tensors", watched)
    driver = serve(checkpoint("even-olmoe"))
    matrices = [size for name, size in held.items() if re.search("_proj|lm_head", name)]
    assert matrices == [4] * 13
    assert (len(ours(driver, ParallelLinear)), len(ours(driver, ParallelExperts))) == (9, 2)


@slow
def test_random_weights_take_a_checkpoints_layout(serve, packed):
    driver = serve(packed("gptq", "even-olmoe")[0], load_format="dummy")
    (output,) = driver.generate(PROMPTS[1:], 4)
    assert torch.tensor(output.logprobs).isfinite().all() and ours(driver, ParallelExperts)


@slow
@pytest.mark.parametrize(
    ("form", "name", "local_blocks"),
    [
        ("gptq", "even-olmo3", "2 of the plan's 2"),  # its norms span the heads
        ("fp8-block", "even-starcoder2", "4 of the plan's 4"),
        ("gptq", "even-olmoe", "0 of the plan's 0"),
        ("fp8-block", "even-olmoe", "0 of the plan's 0"),
        (None, "tiny-starcoder2", "2 of the plan's 4"),  # the plan would cut a KV head in two
    ],
)
def test_two_shards_match(checkpoint, packed, form, name, local_blocks):
    folder, plain = packed(form, name) if form else [checkpoint(name)] * 2
    with shard_group(folder, 2) as group, group.driver(**LIMITS) as driver:
        assert_greedy_match(Reference(plain), run_every_way(driver))
        assert all(local_blocks in process.log for process in group.processes)


@slow
def test_adapters_match_peft(serve, checkpoint, tmp_path):
    model = adapt(checkpoint("even-olmo3"), tmp_path, KINDS)
    driver = serve(model.base, lora_adapters=model.named)
    check(model, run_mixed(driver, listed(driver)))


@slow
def test_adapters_match_on_two_shards_of_a_quantized_base(packed, tmp_path):
    folder, plain = packed("gptq", "even-starcoder2")
    model = adapt(plain, tmp_path, {kind: KINDS[kind] for kind in ("all", "attention")})
    flags = ("--lora-adapters", ",".join(map(str, model.named)))
    with shard_group(folder, 2, *flags) as group, group.driver(**LIMITS) as driver:
        check(model, run_mixed(driver, group.stubs[0].Info(pb.InfoRequest()).adapters, [45]))


def test_an_fp8_cache_matches_in_a_quarter_of_the_memory(serve, checkpoint):
    folder = checkpoint("tiny-gemma")
    driver = serve(folder, kv_cache_dtype="fp8_e4m3fn")
    assert_rounds_alike(folder, driver.generate(PROMPTS, 24), torch.float8_e4m3fn)
    assert 4 * sum(page_bytes(driver.model)) == sum(page_bytes(serve(folder).model))


@slow
@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12])
def test_values_beyond_the_range_of_fp8_are_scaled(serve, checkpoint, tmp_path, factor):
    def scale(tensors):
        for key, tensor in tensors.items():
            tensor *= factor if "v_proj" in key else 1 / factor if "o_proj.weight" in key else 1

    source = checkpoint("tiny-gemma")
    folder = change_tensors(shutil.copytree(source, tmp_path / "model"), scale)
    outputs = serve(folder, kv_cache_dtype="fp8_e4m3fn").generate(PROMPTS, 24)
    assert_rounds_alike(source, outputs, torch.float8_e4m3fn)


def test_code_that_reads_a_weight_keeps_its_own_layers(serve, checkpoint, monkeypatch):
    def forward(self, x):
        return self.c_proj(self.act(torch.addmm(self.c_fc.bias, x[0], self.c_fc.weight.T)))[None]

    monkeypatch.setattr(Starcoder2MLP, "forward", forward)
    driver = serve(folder := checkpoint("even-starcoder2"))
    assert driver.model.tier == "transformers-paged"
    assert "keeps transformers' own layers" in driver.model.tier_reason
    with pytest.raises(StartupError, match=r"c_fc.*cannot have quantized weights"):
        serve(folder, quantize="fp8")
    monkeypatch.undo()
    assert_greedy_match(Reference(folder), driver.generate(PROMPTS, 8))


@slow
def test_experts_of_another_activation_stay_transformers_own(serve, checkpoint, packed, tmp_path):
    folder = copy_with(checkpoint("even-olmoe"), tmp_path / "relu", hidden_act="relu")
    driver = serve(folder)
    assert ours(driver, ParallelLinear) and not ours(driver, ParallelExperts)
    assert_greedy_match(Reference(folder), driver.generate(PROMPTS, 8))
    coded = copy_with(packed("fp8-block", "even-olmoe")[0], tmp_path / "coded", hidden_act="relu")
    with pytest.raises(StartupError, match=r"experts\.\w+ is quantized, and we have no layer"):
        serve(coded)


@slow
def test_a_quantized_router_is_refused(serve, packed):
    with pytest.raises(StartupError, match=r"gate\.weight is quantized, and we have no layer"):
        serve(packed("fp8-channel", "even-olmoe", skipped="lm_head")[0])
