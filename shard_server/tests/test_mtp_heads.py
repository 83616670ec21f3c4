"""The drafts of MTP heads and of Gemma 4's assistant, against plain references."""

from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_layers

from checkpoints import change_tensors, copy_with
from drafting import without_ngram_takeover
from driving import ALWAYS_DRAFTS, random_prompts
from mtp_heads import RandomAssistant, RandomMTP, assert_drafts_match, draft_gaps, proposals_of
from outrider_kernels.fast_paths import FastPath
from outrider_runtime.errors import StartupError
from packers import quantize, quantize_fp8_blocks
from rank_workers import rank_workers

EXACT = {"speculate": 4, "disable_fast_paths": (FastPath.DRAFT_LM_HEAD, FastPath.ROUNDED_INPUTS)}
# What published checkpoints leave in bfloat16.
SMALL = r"lm_head|embed_tokens|visual|\.gate$|shared_expert_gate|in_proj_(a|b|ba)$|conv1d"


def slow(*cases):
    return [
        pytest.param(*c if isinstance(c, tuple) else [c], marks=pytest.mark.slow) for c in cases
    ]


@pytest.fixture
def drafts_of(serve, monkeypatch):
    without_ngram_takeover(monkeypatch)
    return lambda folder, **more: proposals_of(serve(folder, **ALWAYS_DRAFTS, **EXACT | more))


@pytest.mark.parametrize(
    "name",
    [
        *("tiny-qwen3.5", "tiny-glm4-moe-lite"),
        *slow("tiny-qwen3.5-moe", "tiny-qwen3-next", "tiny-qwen4", "tiny-qwen4-moe"),
        *slow("tiny-glm4-moe", "tiny-deepseek-v3", "tiny-deepseek-v3.2", "tiny-glm5"),
        *slow("tiny-nemotron-h"),
    ],
)
def test_an_mtp_heads_drafts_are_the_references(drafts_of, checkpoint, tmp_path, caplog, name):
    head = RandomMTP(name)
    proposals = drafts_of(head.add_to(checkpoint(name), tmp_path / "model"))
    assert "not used" not in caplog.text and "more layers" not in caplog.text
    assert_drafts_match(head, checkpoint(name), proposals)
    gains = {len(b.text) - len(a.text) for (a, _), (b, hot) in pairwise(proposals) if hot}
    assert 1 in gains and gains & {2, 3, 4}, (
        "some follow a rejected draft, and some an accepted one"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"), [("tiny-deepseek-v3", r"model\.layers\.2.*"), ("tiny-qwen4-moe", r"^mtp\.")]
)
def test_the_reference_is_transformers_own_where_that_has_one(checkpoint, tmp_path, name, keys):
    if not hasattr(modeling_layers, "MtpLayerHC"):
        pytest.skip("this version of transformers has no such heads")
    head, (text,) = RandomMTP(name), random_prompts([30])
    folder = head.add_to(checkpoint(name), tmp_path / "model")
    target = AutoModelForCausalLM.from_pretrained(folder, num_mtp_layers=1)
    target._keys_to_ignore_on_load_unexpected = [keys]  # by which it finds the head's tensors
    layers = target.model.layers
    target.model.layers = layers[:2]  # it goes by the last layer, which must have attention
    theirs = modeling_layers.MtpModel.from_pretrained(target, device_map={"": "cpu"})
    target.model.layers = layers
    ids, untied = torch.tensor([text]), {"tie_last_hidden_states": "qwen4" not in name}
    with torch.no_grad():
        hidden = target(ids[:, :-1], output_hidden_states=True, **untied).hidden_states[-1]
        _, logits, _ = theirs(ids[:, 1:], hidden, None, torch.arange(1, 30)[None], None)
    torch.testing.assert_close(head.logits(target, text, [0]), logits[0], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "name", "skipped"),
    [
        ("fp8", "even-qwen3.5-moe", rf"{SMALL}|mtp\.fc"),
        ("fp8", "even-deepseek-v3", f"{SMALL}|eh_proj|kv_a_proj"),
        ("gptq", "even-qwen3-next", f"{SMALL}|mtp"),
        ("awq", "even-glm4-moe", SMALL),
        ("nvfp4-modelopt", "even-qwen3.5", rf"{SMALL}|mtp\.fc"),
    ],
    ids=lambda value: "" if "|" in value else value,
)
def test_a_head_may_be_quantized_or_not(drafts_of, checkpoint, tmp_path, form, name, skipped):
    folders = (
        RandomMTP(name).add_to(checkpoint(name), tmp_path / "a"),
        tmp_path / "b",
        tmp_path / "c",
    )
    if form == "fp8":
        quantize_fp8_blocks(*folders, skipped)
    else:
        quantize(form, *folders, skipped)
    _, packed, dequantized = folders
    assert drafts_of(packed, speculative_method="mtp") == drafts_of(dequantized) != []


CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 32, "centroid_intermediate_top_k": 5}


@pytest.mark.parametrize("name", ["tiny-gemma4-small", *slow("tiny-gemma4-moe", "tiny-gemma4")])
def test_an_assistants_drafts_are_those_of_transformers(drafts_of, checkpoint, tmp_path, name):
    head = RandomAssistant(name)
    proposals = drafts_of(checkpoint(name), draft_model=str(head.save(tmp_path)))
    assert_drafts_match(head, checkpoint(name), proposals)


@pytest.fixture
def with_512_tokens(checkpoint, tmp_path):
    """A Gemma 4 whose vocabulary can be divided into clusters."""

    def pad(tensors):
        for key in ("model.embed_tokens.weight", "lm_head.weight"):
            if key in tensors:
                tensors[key] = torch.cat([tensors[key], -tensors[key][:3]])

    source = checkpoint("tiny-gemma4-small")
    return change_tensors(copy_with(source, tmp_path / "model", vocab_size=512), pad)


def test_an_assistant_may_score_only_some_clusters(drafts_of, serve, with_512_tokens, tmp_path):
    head = RandomAssistant("tiny-gemma4-small", {"vocab_size": 512}, **CLUSTERS)
    folder = head.save(tmp_path / "assistant")
    assert_drafts_match(head, with_512_tokens, drafts_of(with_512_tokens, draft_model=str(folder)))
    change_tensors(folder, lambda tensors: tensors["masked_embedding.token_ordering"].add_(1))
    with pytest.raises(StartupError, match=r"--draft-model: .*token_ordering is not a list of 512"):
        serve(with_512_tokens, draft_model=str(folder))


@pytest.mark.parametrize(
    ("target", "text_settings", "settings", "cause"),
    [
        ("tiny-llama", {}, {}, "drafts for Gemma 4, and the model is llama"),
        ("tiny-gemma4-small", {}, {"backbone_hidden_size": 64}, "hidden size of 64, .* is 96"),
        ("tiny-gemma4-small", {"vocab_size": 600}, {}, "vocabulary size of 600, .* is 509"),
        ("tiny-gemma4-small", {"head_dim": 8}, {}, "3 x 8 in sliding_attention, .* has 3 x 16"),
    ],
)
def test_an_assistant_for_another_model_is_refused(
    serve, checkpoint, tmp_path, target, text_settings, settings, cause
):
    folder = RandomAssistant("tiny-gemma4-small", text_settings, **settings).save(tmp_path)
    with pytest.raises(StartupError, match=f"--draft-model: .*{cause}"):
        serve(checkpoint(target), draft_model=str(folder))


@pytest.mark.slow
def test_two_shards_draft_as_the_references_do(checkpoint, tmp_path):
    with rank_workers(2) as ranks:
        for name, experts in [("tiny-qwen3.5-moe", True), ("tiny-deepseek-v3", False)]:
            folder = (head := RandomMTP(name)).add_to(checkpoint(name), tmp_path / name)
            first, second = ranks.run(folder, proposals_of, enable_expert_parallel=experts, **EXACT)
            assert first == second
            assert_drafts_match(head, checkpoint(name), first)
        head, folder = RandomAssistant("tiny-gemma4-small"), checkpoint("tiny-gemma4-small")
        settings = {"draft_model": str(head.save(tmp_path / "assistant")), **EXACT}
        assert_drafts_match(head, folder, ranks.run(folder, proposals_of, **settings)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu-qwen3.5", "gpu-glm4-moe-lite", "gpu-gemma4-small"])
def test_in_bfloat16_with_a_4_bit_lm_head_drafts_are_nearly_the_best(
    drafts_of, checkpoint, tmp_path, name
):
    """Drafts made from a wrong last token are 0.7 or more behind the best on average."""
    folder, settings = checkpoint(name), {"dtype": "bfloat16", "disable_fast_paths": ()}
    if "gemma4" in name:
        head = RandomAssistant(name, {"hidden_size": 256, "intermediate_size": 512})
        proposals = drafts_of(folder, draft_model=str(head.save(tmp_path)), **settings)
    else:
        head = RandomMTP(name)
        proposals = drafts_of(head.add_to(folder, tmp_path / "model"), **settings)
    assert draft_gaps(head, folder, [one for one in proposals if not one[1]]).mean() < 0.2
