"""The decoder against transformers, in this process, on whichever device there is."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import copy_with, save_random
from driving import random_prompts
from matching import NEAR_TIE, Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.sampling import noise_key
from outrider_kernels.sampling.reference import gumbel_noise
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import Tier
from outrider_runtime.errors import StartupError
from tiny_configs import CONFIGS, LLAMA3_ROPE

PROMPTS = random_prompts([1, 16, 45, 90])
IN_EVERY_TIER = pytest.mark.parametrize("tier", list(Tier))


@pytest.mark.parametrize(
    "attention",
    ["paged", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("flashinfer", "flashdecoding"))],
)
@pytest.mark.parametrize("name", ["gpu-llama", "gpu-qwen2", "gpu-qwen3", "tiny-gpt2"])
def test_each_back_end_matches_in_bfloat16(serve, checkpoint, device, name, attention):
    """With chunks, cache hits, preemption, and batches below, at and above a graph's size."""
    driver = serve(checkpoint(name), dtype="bfloat16", attention=attention, page_count=24)
    prompts = [PROMPTS[2] + own for own in random_prompts(range(1, 11), seed=1)]
    requests = [driver.add(prompt, 20 + 5 * i) for i, prompt in enumerate(prompts)]
    driver.finish_all()
    outputs = [request.sink for request in requests]
    assert [output.cached_tokens for output in outputs] == [0] + [32] * 9
    assert driver.resumptions > 0
    assert {1, 2, 3, 5} <= {len(s.decode.rows) for s in driver.steps if not s.prefill.rows}
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, device)


def test_a_wrong_rope_base_does_not_match(serve, checkpoint, tmp_path):
    rope = LLAMA3_ROPE | {"rope_theta": 10_000.0}
    wrong = copy_with(checkpoint("tiny-llama"), tmp_path / "wrong", rope_parameters=rope)
    outputs = serve(wrong).generate(PROMPTS, 24)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)


@IN_EVERY_TIER
@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 2.0},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"},
    ],
)
def test_rope_settings_in_the_older_spelling_match(serve, checkpoint, tmp_path, scaling, tier):
    source = checkpoint("tiny-llama")
    old = copy_with(
        source, tmp_path / "old", rope_parameters=None, rope_theta=70_000, rope_scaling=scaling
    )
    rope = {"rope_type": scaling.get("type"), **scaling, "rope_theta": 70_000.0}
    new = copy_with(source, tmp_path / "new", rope_parameters=rope)
    assert_greedy_match(Reference(new), serve(old, model_tier=tier).generate(PROMPTS, 8))


def test_gemmas_rope_settings_in_the_older_spelling_match(serve, checkpoint, tmp_path):
    changes = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2}
    changes |= {"rope_theta": 5000.0, "rope_local_base_freq": 100.0}
    changes |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old = copy_with(checkpoint("tiny-gemma3"), tmp_path / "old", **changes)
    assert_greedy_match(Reference(checkpoint("tiny-gemma3")), serve(old).generate(PROMPTS, 8))


def test_phis_rope_settings_in_the_older_spelling_match(serve, checkpoint, tmp_path):
    rope = CONFIGS["tiny-phi3"]["rope_parameters"]
    scaling = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    changes = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    changes |= {"rope_parameters": None, "rope_scaling": scaling}
    old = copy_with(checkpoint("tiny-phi3"), tmp_path / "old", **changes)
    assert_greedy_match(Reference(checkpoint("tiny-phi3")), serve(old).generate(PROMPTS, 16))


@IN_EVERY_TIER
@pytest.mark.parametrize("factor", [None, 1.0, -2.0])
def test_a_tied_model_matches_with_and_without_a_stored_head(
    serve, checkpoint, tmp_path, factor, tier
):
    folder = copy_with(checkpoint("tiny-qwen3"), tmp_path / "model")
    weights = load_file(checkpoint("tiny-qwen3") / "model.safetensors")
    if factor:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * factor
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_greedy_match(Reference(folder), serve(folder, model_tier=tier).generate(PROMPTS, 8))


@IN_EVERY_TIER
def test_a_head_that_is_really_missing_is_named(serve, checkpoint, tmp_path, tier):
    folder = copy_with(checkpoint("tiny-qwen3"), tmp_path / "model", tie_word_embeddings=False)
    with pytest.raises(StartupError, match=r"lm_head\.weight is missing"):
        serve(folder, model_tier=tier)


@IN_EVERY_TIER
def test_each_tensor_comes_from_the_file_that_the_index_names(serve, checkpoint, tmp_path, tier):
    folder = save_random("tiny-llama", tmp_path, max_shard_size="400KB")
    files = {path: load_file(path) for path in folder.glob("*.safetensors")}
    zeros = {key: torch.zeros_like(t) for tensors in files.values() for key, t in tensors.items()}
    assert len(files) > 1
    for path, tensors in [*files.items(), (folder / "old.safetensors", {})]:
        save_file(zeros | {key: tensor.clone() for key, tensor in tensors.items()}, path)
    assert_greedy_match(
        Reference(checkpoint("tiny-llama")), serve(folder, model_tier=tier).generate(PROMPTS, 8)
    )


def test_sampled_tokens_follow_the_references_logits_and_the_seeds_noise(serve, checkpoint):
    """Also across a preemption, and beside rows with other settings."""
    reference = Reference(checkpoint("tiny-llama"))
    driver = serve(checkpoint("tiny-llama"), page_count=12)
    settings = [(0.8, None), (1.5, 5), (0.3, None), (1.0, 2**32 - 1)]
    requests = [
        driver.add(prompt, 60, pb.Sampling(temperature=temperature, top_k=top_k, seed=seed))
        for seed, (prompt, (temperature, top_k)) in enumerate(zip(PROMPTS, settings, strict=True))
    ]
    driver.finish_all()
    assert driver.resumptions > 0

    for seed, (request, (temperature, top_k)) in enumerate(zip(requests, settings, strict=True)):
        output = request.sink
        scores = reference.logits(output) / temperature
        if top_k == 5:
            scores[scores < scores.topk(5).values[:, -1:]] = -torch.inf
        keys = torch.full((60,), noise_key(seed, 0))
        noisy = scores + gumbel_noise(keys, torch.arange(60) + len(output.prompt), scores.shape[1])
        chosen = (range(60), output.token_ids)
        assert (noisy.max(-1).values - noisy[chosen]).max() < NEAR_TIE
        assert output.logprobs == pytest.approx(scores.log_softmax(-1)[chosen].tolist(), abs=1e-3)


def test_dummy_weights_need_no_file_and_give_finite_logprobs(serve, checkpoint, tmp_path):
    folder = copy_with(checkpoint("tiny-qwen3"), tmp_path / "shape")
    (folder / "model.safetensors").unlink()
    (output,) = serve(folder, load_format="dummy").generate(PROMPTS[2:3], 4)
    assert all(-7 < logprob < 0 for logprob in output.logprobs)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("tiny-llama", {"model_type": "bert", "architectures": ["BertModel"]}, "bert.*missing"),
        ("tiny-llama", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("tiny-llama", {"is_causal": False}, "is_causal"),
        ("tiny-gemma2", {"final_logit_softcapping": 0.0}, "0.0 for logit_softcap"),
        ("tiny-llama", {"hidden_size": 6 << 24}, r"need at least .* GiB.*smaller model"),
        ("tiny-olmo3", {"hidden_size": 6 << 24}, r"need at least .* GiB.*smaller model"),
        ("tiny-llama", {"hidden_size": "wide"}, "hidden_size"),
        ("tiny-llama", {"intermediate_size": 64}, r"gate_proj.weight has shape \[131, 96\]"),
        (
            "tiny-llama",
            {"num_hidden_layers": 3},
            "model.layers.2.input_layernorm.weight is missing",
        ),
        ("tiny-llama", {"quantization_config": {"quant_method": "hqq"}}, "format 'hqq' is not"),
        ("tiny-llama", {"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ("tiny-qwen2", {"layer_types": ["sliding_attention"] * 2}, "sliding"),
        ("tiny-llama", {"num_key_value_heads": 0}, "0 for kv_heads"),
        ("tiny-llama", {"architectures": 5}, "5 for architectures"),
        ("tiny-granite", {"num_local_experts": 4}, "block_sparse_moe.* is missing"),
        ("tiny-mixtral", {"num_experts_per_tok": 5}, "more experts"),
    ],
)
def test_what_cannot_be_served_rightly_is_refused(
    serve, checkpoint, tmp_path, name, changes, cause
):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(checkpoint(name), tmp_path / "model", **changes))


@IN_EVERY_TIER
def test_a_truncated_weight_file_is_named(serve, checkpoint, tmp_path, tier):
    path = copy_with(checkpoint("tiny-llama"), tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors.*download it again"):
        serve(path.parent, model_tier=tier)


@IN_EVERY_TIER
def test_weights_that_the_config_does_not_explain_are_named(
    serve, checkpoint, tmp_path, caplog, tier
):
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model", mlp_bias=False)
    serve(folder, model_tier=tier)
    assert "6 stored weights are not used, such as model.layers.0.mlp.down_proj.bias" in caplog.text

    weights = load_file(checkpoint("tiny-llama") / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.int8)}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} is stored as torch.int8"):
        serve(folder, model_tier=tier)


def test_pickled_weights_load_only_when_asked_and_never_run_code(serve, checkpoint, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    weights = load_file(checkpoint("tiny-llama") / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="pickled weights need --trust-remote-code"):
        serve(folder)
    outputs = serve(folder, trust_remote_code=True).generate(PROMPTS, 4)
    assert_greedy_match(Reference(checkpoint("tiny-llama")), outputs)

    torch.save(weights | {"trap": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="something other than tensors"):
        serve(folder, trust_remote_code=True)
    assert not (tmp_path / "sprung").exists()
