"""The transformers backend's two tiers, and the choice among all three."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from checkpoints import copy_with
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS, run_every_way
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.ops import ops_for
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.models.transformers.hooks import forward_hidden
from outrider_shard.models.transformers.norms import FusedRMSNorm, fuse_norms
from tiny_configs import PAGED

PROMPTS = random_prompts([1, 16, 45, 90])
COPYING = "Translate to German: Anna and Peter live in Washington and work in Boston."


@pytest.mark.parametrize("name", PAGED)
def test_other_architectures_match_on_paged_attention(serve, checkpoint, name):
    forced = "transformers-paged" if name == "tiny-deepseek" else None  # it is native otherwise
    driver = serve(checkpoint(name), costs=FAST_DEVICE, model_tier=forced, **LIMITS)
    assert driver.model.tier == "transformers-paged", driver.model.tier_reason
    assert_greedy_match(Reference(checkpoint(name)), run_every_way(driver))


@pytest.mark.parametrize("name", ["tiny-gemma2", "seeing-gemma3", "gpu-llama", "tiny-granite-moe"])
def test_the_paged_tier_matches_in_bfloat16(serve, checkpoint, tmp_path, device, name):
    folder = checkpoint(name)
    if name == "tiny-granite-moe":  # with all its experts, no near tie decides the largest error
        folder = copy_with(folder, tmp_path / "model", num_experts_per_tok=4)
    driver = serve(folder, dtype="bfloat16", model_tier="transformers-paged", **LIMITS)
    if device.type == "cuda" and name == "gpu-llama":
        assert driver.model.backend.supports_graphs
    assert_half_precision_match(folder, run_every_way(driver), torch.bfloat16, device)


def test_the_paged_tier_speculates(serve, checkpoint):
    outputs = serve(checkpoint("tiny-olmo3"), speculate=4, **ALWAYS_DRAFTS).generate(PROMPTS, 24)
    assert all(output.drafted for output in outputs)
    assert_greedy_match(Reference(checkpoint("tiny-olmo3")), outputs)


@pytest.mark.parametrize("name", ["tiny-bloom", "tiny-mamba", "tiny-lfm2", "tiny-roberta"])
def test_models_match_on_their_own_cache(serve, checkpoint, caplog, name):
    driver = serve(checkpoint(name), page_count=10, model_tier="transformers")
    assert "cache cannot be used" not in caplog.text
    outputs = driver.generate([*PROMPTS, PROMPTS[2]], 24)
    assert driver.resumptions > 0
    assert_greedy_match(Reference(checkpoint(name)), outputs)


def test_the_paged_tier_refuses_attention_that_it_would_get_wrong(serve, checkpoint):
    with pytest.raises(StartupError, match="neither causal nor a sliding window"):
        serve(checkpoint("tiny-llama4"), model_tier="transformers-paged")


def test_queries_scaled_by_a_count_of_the_models_own_match(serve, checkpoint, tmp_path):
    changes = {"attention_chunk_size": 2048, "hidden_act": "gelu"}  # the latter is not native
    folder = copy_with(checkpoint("tiny-llama4"), tmp_path / "model", **changes)
    assert_greedy_match(Reference(folder), serve(folder).generate(PROMPTS, 8))


@pytest.mark.parametrize("tier", ["transformers-paged", "transformers"])
def test_a_chunked_prompt_is_scored(serve, checkpoint, tier):
    name = "tiny-olmo3"
    driver, prompt = serve(checkpoint(name), model_tier=tier), PROMPTS[3]
    driver.add(PROMPTS[0], 9)
    output = driver.add(prompt, 1, score_prompt=True).sink
    driver.finish_all()
    expected = Reference(checkpoint(name)).prompt_logprobs(prompt)[range(89), prompt[1:]]
    scores = [logprob for extras in output.extras for logprob in extras.prompt_logprobs]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_encoder_decoder_matches(serve, checkpoint, caplog):
    name = "flan-t5"
    texts = ["Translate to German: The boat is small.", "Summarize: " + "It rained all day. " * 9]
    prompts = AutoTokenizer.from_pretrained(checkpoint(name))(texts)["input_ids"]
    driver = serve(checkpoint(name), model_tier="transformers", page_count=6, grammars=False)
    outputs = driver.generate(prompts, 24)
    assert driver.resumptions > 0
    assert "cache cannot be used" not in caplog.text
    assert_greedy_match(Reference(checkpoint(name)), outputs)

    (prompt,) = AutoTokenizer.from_pretrained(checkpoint(name))([COPYING])["input_ids"]
    theirs = AutoModelForSeq2SeqLM.from_pretrained(checkpoint(name)).generate(
        torch.tensor([prompt]), max_new_tokens=8, repetition_penalty=2.0
    )
    (ours,) = driver.generate([prompt], 8, sampling=pb.Sampling(repetition_penalty=2.0))
    assert ours.token_ids == theirs[0, 1:].tolist()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny-llama", {"hidden_act": "relu"}),
        ("tiny-gemma3", {"final_logit_softcapping": 3.0}),
        ("tiny-gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("tiny-mixtral", {"hidden_act": "gelu_new"}),
    ],
)
def test_a_setting_that_a_family_lacks_sends_the_model_on(
    serve, checkpoint, tmp_path, name, changes
):
    folder, (setting,) = copy_with(checkpoint(name), tmp_path / "model", **changes), changes
    driver = serve(folder)
    assert driver.model.tier != "native"
    assert f"config.json sets {setting}" in driver.model.tier_reason
    assert_greedy_match(Reference(folder), driver.generate(PROMPTS, 8))
    with pytest.raises(StartupError, match=f"--model-tier native: .*{setting}"):
        serve(folder, model_tier="native")


def test_the_context_ends_where_transformers_would_change_its_angles(serve, checkpoint):
    driver = serve(checkpoint("tiny-phi3"), model_tier="transformers-paged")
    assert driver.model.traits.max_positions == 56
    assert_greedy_match(Reference(checkpoint("tiny-phi3")), driver.generate(PROMPTS[:3], 11))


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("tiny-cohere", {"num_hidden_layers": 3}, {}, r"the weight model\.layers\.2.* is missing"),
        ("tiny-olmo3", {"intermediate_size": 64}, {}, r"has shape .*131.*implies .*64"),
        ("tiny-olmo3", {"model_type": "novel"}, {}, "does not know the model_type 'novel'"),
        ("tiny-olmo3", {}, {"deterministic": True}, "cannot have batch invariance"),
        ("tiny-olmo3", {}, {"rope_scaling": "dynamic"}, "needs a native family"),
        ("tiny-roberta", {"is_decoder": False}, {}, "see later ones"),
        ("tiny-gemma", {"use_bidirectional_attention": True}, {}, "see later ones"),
        ("tiny-mamba", {}, {"model_tier": "transformers-paged"}, "no softmax attention"),
    ],
)
def test_refusals(serve, checkpoint, tmp_path, name, changes, settings, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(checkpoint(name), tmp_path / "model", **changes), **settings)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gemma2"])
def test_the_paged_tier_fuses_norms_and_computes_no_logits_of_a_prompt(checkpoint, name):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(name))
    ids, head_shapes = torch.arange(10, 18), []
    expected = model.model(ids[None]).last_hidden_state[0]
    fuse_norms(model, ops_for(torch.device("cpu")))
    model.lm_head.register_forward_hook(lambda _, __, output: head_shapes.append(output.shape))
    torch.testing.assert_close(forward_hidden(model, ids, None), expected)
    assert [shape.numel() for shape in head_shapes] == [0]
    assert isinstance(model.model.norm, FusedRMSNorm)
    assert model.model.norm.weight is model.model.norm.original.weight
