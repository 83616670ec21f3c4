"""Constructing a model reads no checkpoint, and `load_weights` fills its parameters in place."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import change_tensors
from driving import random_prompts
from matching import Reference, assert_greedy_match
from outrider_kernels.ops import reference
from outrider_kernels.ops.in_place import tensors_of
from outrider_runtime.errors import StartupError
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures.qwen.qwen3 import Qwen3ForCausalLM
from outrider_shard.models.configs import read_config
from outrider_shard.weights.readers import Checkpoint
from packers import quantize

CPU = torch.device("cpu")
E4M3 = {"kv_cache_dtype": "fp8_e4m3fn"}
# They share no prefix: what was cached under the old weights is stale.
BEFORE, AFTER = [[7, 8, 9]], random_prompts([5, 20, 33])


def changed(source, folder, *changes):
    shutil.copytree(source, folder)
    for change in changes:
        change_tensors(folder, change)
    return folder


def shuffle(tensors):
    """Every tensor gets other values of the same sizes."""
    for key, tensor in tensors.items():
        tensors[key] = tensor.flatten().roll(1).view_as(tensor)


def scale_values(factor, tensors):
    for key, tensor in tensors.items():
        if ".v_proj." in key:
            tensor *= factor
        elif key.endswith("o_proj.weight"):
            tensor /= factor


def untie(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)


def addresses(model):
    parameters = model.named_parameters()
    return {name: [one.data_ptr() for one in tensors_of(each.data)] for name, each in parameters}


def reload(driver, folder):
    model = driver.model
    model.decoder.load_weights(Checkpoint(folder, model.device, model.dtype))


def assert_reloads(serve, first, second, **settings):
    """Through graphs that were captured before, it answers as a new start on `second` does."""
    driver = serve(first, **settings)
    assert driver.model.backend.supports_graphs
    driver.generate(BEFORE, 4)
    before = addresses(driver.model.decoder)
    reload(driver, second)
    assert addresses(driver.model.decoder) == before
    outputs, fresh = driver.generate(AFTER, 6), serve(second, **settings).generate(AFTER, 6)
    assert [one.logprobs for one in outputs] == [one.logprobs for one in fresh]
    return outputs


def test_parameters_have_names_before_any_weight_is_read(checkpoint):
    folder = checkpoint("tiny-qwen3")
    build = BuildContext(reference, torch.float32, CPU, max_positions=64)
    model = Qwen3ForCausalLM(read_config(folder), build)
    parameters = dict(model.named_parameters())
    assert all(parameter.data is None for parameter in parameters.values())
    assert "lm_head.weight" not in parameters  # it is tied

    model.load_weights(Checkpoint(folder, CPU, torch.float32))
    assert all(parameter.data.shape == parameter.shape for parameter in parameters.values())
    stored, attention = load_file(folder / "model.safetensors"), "model.layers.1.self_attn"
    fused = torch.cat([stored[f"{attention}.{letter}_proj.weight"] for letter in "qkv"])
    assert parameters[f"{attention}.qkv_proj.weight"].data.equal(fused)
    sizes = [parameter.data.numel() for parameter in parameters.values()]
    assert sum(sizes) == sum(tensor.numel() for tensor in stored.values())


@pytest.mark.parametrize(
    "name",
    [f"tiny-{name}" for name in ("qwen3", "gpt2", "mixtral", "qwen3.5-moe", "gpt-oss", "llama4")],
)
def test_new_weights_reach_captured_graphs(serve, checkpoint, tmp_path, name):
    second = changed(checkpoint(name), tmp_path / "second", shuffle)
    assert_greedy_match(Reference(second), assert_reloads(serve, checkpoint(name), second))


@pytest.mark.parametrize(
    ("name", "flag"), [("tiny-llama", "fp8"), ("tiny-mixtral", "eetq"), ("even-mixtral", "nvfp4")]
)
def test_so_do_weights_that_are_quantized_as_they_load(serve, checkpoint, tmp_path, name, flag):
    second = changed(checkpoint(name), tmp_path / "second", shuffle)
    assert_reloads(serve, checkpoint(name), second, quantize=flag)


def test_so_do_quantized_checkpoints_of_the_same_layout(serve, checkpoint, tmp_path):
    plain, skipped = checkpoint("even-llama"), "lm_head"
    other = changed(plain, tmp_path / "other", shuffle)
    quantize("gptq-act-order", plain, tmp_path / "first", None, skipped)
    quantize("gptq-act-order", other, tmp_path / "second", None, skipped)
    assert_reloads(serve, tmp_path / "first", tmp_path / "second")

    quantize("gptq-8bit", other, tmp_path / "wider", None, skipped)
    with pytest.raises(StartupError, match=r"qkv_proj\.weight is quantized in another layout"):
        reload(serve(tmp_path / "first"), tmp_path / "wider")


@pytest.mark.parametrize("factor", [1, 2**-20])
def test_the_fp8_cache_gets_the_new_weights_scales(serve, checkpoint, tmp_path, factor):
    plain = checkpoint("tiny-qwen3")
    first = changed(plain, tmp_path / "first", partial(scale_values, 2**18))
    second = changed(plain, tmp_path / "second", shuffle, partial(scale_values, factor))
    assert_reloads(serve, first, second, **E4M3)


def test_a_tied_embedding_may_be_stored_only_as_the_head(serve, checkpoint, tmp_path):
    """safetensors' `save_model` keeps the first of a tensor's names in the alphabet."""

    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    tied = checkpoint("tiny-qwen3")
    driver = serve(changed(tied, tmp_path / "head", rename))
    assert driver.model.decoder.lm_head.weight is driver.model.decoder.embed_tokens.weight
    assert_greedy_match(Reference(tied), driver.generate(random_prompts([20]), 4))


def test_a_head_that_was_stored_apart_can_be_tied_again(serve, checkpoint, tmp_path):
    tied = checkpoint("tiny-qwen3")
    assert_reloads(serve, changed(tied, tmp_path / "untied", untie), tied)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(untie, "lm_head is no longer tied"), (partial(scale_values, 2**18), "needs other scaling")],
)
def test_weights_that_need_other_graphs_are_refused(serve, checkpoint, tmp_path, change, cause):
    driver = serve(checkpoint("tiny-qwen3"), **E4M3)
    with pytest.raises(StartupError, match=cause):
        reload(driver, changed(checkpoint("tiny-qwen3"), tmp_path / "second", change))


def test_the_registry_answers_without_torch_or_any_architecture():
    code = """
import sys
from outrider_shard.loader import preflight
from outrider_shard.models.registry import resolve_architecture
assert resolve_architecture({"model_type": "llama"}).class_name == "LlamaForCausalLM"
assert not {"torch", "transformers", "outrider_shard.models.architectures"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
