"""EAGLE-3, DFlash and Medusa heads draft what their references do, and wrong ones are refused."""

import json
from functools import cache, partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import change_tensors, copy_with, save_random
from drafting import DraftRecorder, without_ngram_takeover
from driving import draft_costs, random_prompts
from outrider_kernels.fast_paths import FastPath
from outrider_kernels.sampling.reference import gumbel_noise, noise_key
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from tiny_configs import CONFIGS
from trained_heads import DFlash, Eagle3, Medusa

slow = partial(pytest.param, marks=pytest.mark.slow)
speculators_eagle3 = partial(Eagle3, layout="speculators", layers=(0, 5))
speculators_dflash = partial(DFlash, layout="speculators", block_size=5)
HEADS = {
    "eagle3": partial(Eagle3, layers=(6, 0, 2)),
    "eagle3-authors": partial(Eagle3, layout="eagle", layers=(1, 3, 4), width=64),
    "eagle3.1": partial(Eagle3, fc_norm=True, norm_output=True, reduced=False),
    "eagle3-speculators": partial(speculators_eagle3, norm_before_residual=True, qk_norm=True),
    "eagle3-window": partial(speculators_eagle3, norm_before_fc=True, window=21),
    "dflash": partial(DFlash, layers=(6, 0, 2)),
    "dflash-window": partial(DFlash, windows=(21, None, 21)),
    "dflash-speculators": partial(speculators_dflash, reduced=True, sample_from_anchor=True),
    "dflash-both-ways": partial(
        speculators_dflash, windows=(21, None), sliding_window_non_causal=True
    ),
    "medusa": partial(Medusa, blocks=2),
    "medusa-shared-lm-head": partial(Medusa, own_lm_heads=False),
}
QUICK = ("eagle3", "eagle3-speculators", "dflash-window", "medusa")
FILES = {"eagle3-authors": "pytorch_model.bin"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Deep enough that the layers which a head reads by default all differ."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CONFIGS, "deep", CONFIGS["tiny-llama"] | {"num_hidden_layers": 8})
        return save_random("deep", tmp_path_factory.mktemp("deep"))


@pytest.fixture
def load(target, device):
    def load(head_folder, **settings):
        config = OutriderConfig.of(dtype="float32", draft_model=str(head_folder), **settings)
        return load_model(target, config, ParallelState(), device)

    return load


@cache
def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def assert_drafts_match(serve, monkeypatch):
    """Over chunked prompts, across pages and windows, greedy and seeded."""

    def check(head, folder, count=4, disabled=(FastPath.DRAFT_LM_HEAD,), **settings):
        without_ngram_takeover(monkeypatch)
        settings |= {"draft_model": str(folder), "speculate": count, "disable_fast_paths": disabled}
        costs = draft_costs({0: 1.0, count: 1e-3})
        driver = serve(head.target, draft_costs=costs, grammars=False, **settings)
        recorder, temperatures = DraftRecorder(driver), (0, 0.1, 0.7)
        outputs = [
            driver.add(prompt, 99, pb.Sampling(temperature=temperature, seed=3), 10).sink
            for prompt, temperature in zip(random_prompts([1, 12, 45]), temperatures, strict=True)
        ]
        driver.finish_all()
        for output, temperature in zip(outputs, temperatures, strict=True):
            ids = torch.tensor([output.text])
            states = in_transformers(head.target)(ids, output_hidden_states=True).hidden_states
            proposals = recorder.of(output)
            assert len(proposals) > 2
            for text, drafts, _ in proposals:
                choose = partial(_follow, iter(drafts), temperature)
                known = [one[0, : len(text) - 1] for one in states]
                assert head.drafts(known, text, count, choose) == drafts

    return check


def _follow(drafts, temperature, logits, position):
    """The reference's token, or ours if the two are in a near tie."""
    if temperature:
        keys, positions = torch.tensor([noise_key(3, 0)]), torch.tensor([position])
        logits = logits + temperature * gumbel_noise(keys, positions, len(logits))[0]
    ours = next(drafts)
    return ours if logits.max() - logits[ours] < 1e-4 else int(logits.argmax())


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in HEADS])
def test_the_drafts_are_the_references(assert_drafts_match, target, tmp_path, name):
    head = HEADS[name](target)
    folder = head.save(tmp_path / "head", *filter(None, [FILES.get(name)]))
    assert_drafts_match(head, folder, trust_remote_code=name in FILES)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 15])
def test_a_block_of_any_length_matches(assert_drafts_match, target, tmp_path, count):
    head = HEADS["dflash-window"](target)
    assert_drafts_match(head, head.save(tmp_path / "head"), count)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3-window", "dflash-window", "medusa"])
def test_they_match_without_fast_paths(assert_drafts_match, target, tmp_path, name):
    head = HEADS[name](target)
    assert_drafts_match(head, head.save(tmp_path / "head"), disabled=tuple(FastPath))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Eagle3, DFlash, Medusa])
@pytest.mark.parametrize("name", ["tiny-qwen3.5", "tiny-gemma4-small"])
def test_they_match_on_other_targets(assert_drafts_match, checkpoint, tmp_path, name, kind):
    head = kind(checkpoint(name))
    assert_drafts_match(head, head.save(tmp_path / "head"))


def test_dflash_spreads_the_layers_that_it_reads_if_it_names_none(load, target, tmp_path):
    head = DFlash(target, layers=(1, 3, 5), windows=(None,) * 3)
    del head.config["dflash_config"]["target_layer_ids"]
    assert load(head.save(tmp_path / "head")).draft_head.head.aux_layers == [2, 4, 6]


@pytest.mark.parametrize(
    ("name", "drafts"), [("eagle3-authors", 4), ("dflash", 15), ("dflash-speculators", 4)]
)
def test_random_weights_need_only_a_config(load, target, tmp_path, name, drafts):
    (tmp_path / "config.json").write_text(json.dumps(HEADS[name](target).config))
    assert load(tmp_path, load_format="dummy").draft_tokens == drafts


def test_medusa_drafts_with_all_its_heads_and_never_more(load, target, tmp_path):
    folder = Medusa(target, heads=3).save(tmp_path / "head")
    assert [load(folder, speculate=count).draft_tokens for count in (None, 2)] == [3, 2]
    with pytest.raises(StartupError, match="3 Medusa heads, so --speculate cannot be 4"):
        load(folder, speculate=4)
    assert load(copy_with(folder, tmp_path / "fewer", medusa_num_heads=2)).draft_tokens == 2


@pytest.mark.parametrize(
    ("name", "setting"),
    [("eagle3", "parallel_drafting"), ("dflash", "mask_token_id"), ("medusa", "medusa_num_layers")],
)
def test_a_null_stands_for_the_default(load, target, tmp_path, name, setting):
    config = HEADS[name](target).config
    config.get("dflash_config", config)[setting] = None
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load(tmp_path, load_format="dummy").drafter_name == name


def eagle_config(**settings):
    return {"eagle_config": settings}


def verifier(architecture):
    return {"speculators_config": {"verifier": {"architectures": [architecture]}}}


WRONG_CONFIGS = [
    ("eagle3", {"hidden_size": 4096}, "a hidden size of 4,096, and this model has 96"),
    ("eagle3", {"target_hidden_size": 128}, "a hidden size of 128, and this model has 96"),
    ("eagle3", {"vocab_size": 512}, "a vocabulary of 512 tokens, and this model has 509"),
    ("eagle3", {"target_model_type": "gemma3"}, "model_type gemma3, and this model has llama"),
    ("eagle3", eagle_config(eagle_aux_hidden_state_layer_ids=[1, 4, 8]), "at least 9 layers"),
    ("eagle3", eagle_config(eagle_aux_hidden_state_layer_ids=[1, 4]), "fc.weight has shape"),
    ("eagle3", eagle_config(use_aux_hidden_state=False), "sets use_aux_hidden_state"),
    ("eagle3", {"num_hidden_layers": 2}, "sets num_hidden_layers to 2"),
    ("eagle3", {"hidden_act": "relu"}, "sets hidden_act"),
    ("eagle3", {"rope_scaling": {"rope_type": "new"}}, "RoPE type 'new'"),
    ("eagle3", {"intermediate_size": None}, "it has no intermediate_size"),
    ("eagle3", {"architectures": ["PEagleDraftModel"]}, "'peagle' are not implemented"),
    ("eagle3.1", {"fc_norm": None}, "weight fc_norm.0.weight, which is no part"),
    ("eagle3-speculators", verifier("Qwen3ForCausalLM"), "architecture Qwen3ForCausalLM, and"),
    ("eagle3-speculators", {"speculators_model_type": "eagle"}, "'eagle' are not implemented"),
    ("dflash", {"num_target_layers": 36}, "36 layers, and this model has 8"),
    ("dflash", {"hidden_size": 4096}, "a hidden size of 4,096"),
    ("dflash", {"block_size": None}, "None for block_size"),
    ("dflash", {"dflash_config": {"target_layer_ids": [6, 0, 2]}}, "None for mask_token_id"),
    ("dflash", {"dflash_config": {"projector_type": "domino"}}, "sets projector_type"),
    ("dflash", {"layer_types": ["linear_attention"] * 2}, "layers of type linear_attention"),
    ("dflash-speculators", {"mask_token_id": 509}, "509 for mask_token_id"),
    ("dflash-speculators", {"aux_hidden_state_layer_ids": [-1, 2]}, "not a list of layer numbers"),
    ("medusa", {"medusa_num_heads": 5}, "weight 4.0.linear.weight is missing"),
    ("medusa", {"medusa_num_layers": 1}, "weight 0.1.linear.weight, which is no part"),
    ("medusa", {"medusa_num_heads": 0}, "0 for medusa_num_heads"),
]


@pytest.mark.parametrize(("name", "changes", "cause"), WRONG_CONFIGS)
def test_a_wrong_config_is_refused(load, target, tmp_path, name, changes, cause):
    folder = copy_with(HEADS[name](target).save(tmp_path / "head"), tmp_path / "wrong", **changes)
    with pytest.raises(StartupError, match=f"--draft-model: .*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("eagle3", lambda tensors: tensors.pop("d2t"), "weight d2t is missing"),
        ("eagle3", lambda tensors: tensors["d2t"].add_(300), "d2t maps to ids outside"),
        ("eagle3", lambda tensors: tensors.update(d2t=torch.zeros(9)), "implies 211 integers"),
        ("medusa", lambda t: t.update({"0.2.weight": torch.zeros(7, 96)}), "vocabulary of 7"),
        ("medusa", lambda t: t.update({"0.0.linear.bias": torch.zeros(64)}), "hidden size of 64"),
    ],
)
def test_wrong_weights_are_refused(load, target, tmp_path, name, change, cause):
    with pytest.raises(StartupError, match=f"--draft-model: .*{cause}"):
        load(change_tensors(HEADS[name](target).save(tmp_path / "head"), change))


def test_a_tokenizer_is_compared_if_the_head_has_one(load, target, tmp_path):
    folder, content = (
        Eagle3(target).save(tmp_path / "head"),
        (target / "tokenizer.json").read_text(),
    )
    (folder / "tokenizer.json").write_text(content)
    assert load(folder).drafter_name == "eagle3"
    ids = (content := json.loads(content))["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(StartupError, match="another vocabulary"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-qwen4", "tiny-deepseek-v4"])
def test_a_model_with_several_residual_streams_is_refused(serve, checkpoint, tmp_path, name):
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 1, "base_model_name_or_path": ""}')
    with pytest.raises(StartupError, match="one residual stream, and the model has several"):
        serve(checkpoint(name), draft_model=str(tmp_path), load_format="dummy")
