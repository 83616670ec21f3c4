"""Adapters that peft wrote, against their merged weights in transformers."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from checkpoints import change_tensors
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from every_way import LIMITS
from lora import KINDS, save_adapter
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.lora.sources import fetch_from, parse_adapters
from packers import quantize
from shard_group import shard_group
from tiny_configs import NATIVE, WITH_VISION


def adapt(base, root, kinds):
    """`merged` has the base too, under ""."""
    folders = {
        kind: save_adapter(base, root / kind, seed, root / f"merged-{kind}", **settings)
        for seed, (kind, settings) in enumerate(kinds.items())
    }
    return SimpleNamespace(
        base=base,
        root=root,
        named=tuple(LoRASource(kind, str(folder)) for kind, folder in folders.items()),
        merged={"": base} | {kind: root / f"merged-{kind}" for kind in kinds},
    )


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    return adapt(checkpoint("even-llama"), tmp_path_factory.mktemp("adapters"), KINDS)


def run_mixed(driver, listed, lengths=(45, 90), new_tokens=20):
    """Every adapter and the base get the same prompts at once, and then again from the cache."""
    digests = {"": ""} | {adapter.name: adapter.digest for adapter in listed}
    outputs = {name: [] for name in digests}
    for _ in range(2):
        for prompt in random_prompts(lengths):
            for name, digest in digests.items():
                outputs[name].append(driver.add(prompt, new_tokens, adapter=digest).sink)
        driver.finish_all()
    assert all(own[0].cached_tokens == 0 for own in outputs.values())
    return outputs


def check(model, outputs):
    for name, own in outputs.items():
        assert_greedy_match(Reference(model.merged[name]), own)


def listed(driver):
    return driver.model.decoder.adapters.listed


def test_each_alone(serve, llama):
    for named in llama.named:
        driver = serve(llama.base, lora_adapters=(named,))
        request = driver.add(*random_prompts([30]), 8, adapter=listed(driver)[0].digest)
        driver.finish_all()
        check(llama, {named.name: [request.sink]})
        with pytest.raises(AssertionError):
            check(llama, {"": [request.sink]})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention": "paged", "disable_fast_paths": tuple(FastPath)},
        {"lora_slots": 1},
        {"lora_slots": 2, "page_count": 15},
        {"speculate": 4, **ALWAYS_DRAFTS},
    ],
)
def test_all_in_one_batch(serve, llama, options):
    driver = serve(llama.base, lora_adapters=llama.named, costs=FAST_DEVICE, **options)
    outputs = run_mixed(driver, listed(driver), new_tokens=60 if "page_count" in options else 20)
    check(llama, outputs)
    if "page_count" in options:
        assert driver.resumptions > 0
    elif "lora_slots" not in options:
        assert max(len(step.decode.rows) for step in driver.steps) >= 4
        assert [own[2].cached_tokens for own in outputs.values()] == [32] * 4


def test_in_bfloat16(serve, llama, device):
    driver = serve(llama.base, lora_adapters=llama.named, dtype="bfloat16")
    for name, own in run_mixed(driver, listed(driver)).items():
        assert_half_precision_match(llama.merged[name], own, torch.bfloat16, device)


@pytest.mark.parametrize("name", [*NATIVE, *WITH_VISION])
@pytest.mark.slow
def test_each_family(serve, checkpoint, tmp_path, name):
    projections = r"(attn|mlp|feed_forward|shared_expert)\.\w*(proj\w*|linear|c_attn|c_fc)"
    modules = rf"(?!.*(vis|multi_modal|kv_b_proj)).*({projections}|shared_expert_gate)"
    keys = safetensors.safe_open(checkpoint(name) / "model.safetensors", "pt").keys()
    if any(".experts." in key for key in keys):  # PEFT would widen a pattern to the routed experts
        matched = filter(None, (re.fullmatch(rf"({modules})\.weight", key) for key in keys))
        first = 0 if "llama4" in name else -2  # its vision tower has names with the same ends
        modules = [".".join(match[1].split(".")[first:]) for match in matched]
    if name == "tiny-deepseek-v4":  # its stored names are not its modules'
        modules = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "compressor.gate_proj"]
        modules += ["weights_proj", "shared_experts.up_proj", "shared_experts.down_proj"]
    model = adapt(checkpoint(name), tmp_path, {"all": {"r": 4, "target_modules": modules}})
    driver = serve(model.base, lora_adapters=model.named)
    check(model, run_mixed(driver, listed(driver), [45]))


@pytest.mark.parametrize("form", ["gptq-act-order", "fp8-channel", "nvfp4"])
def test_on_a_quantized_base(serve, checkpoint, tmp_path, form):
    quantize(form, checkpoint("even-llama"), tmp_path / "packed", tmp_path / "plain", "lm_head")
    model = adapt(tmp_path / "plain", tmp_path, KINDS)
    driver = serve(tmp_path / "packed", lora_adapters=model.named)
    check(model, run_mixed(driver, listed(driver)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["even-llama", "tiny-qwen2", "tiny-phi3", "tiny-qwen3.5", "tiny-qwen3-next"]
)
def test_on_two_shards(checkpoint, tmp_path, name):
    kinds = KINDS if name != "tiny-phi3" else {"all": KINDS["all"]}
    if name == "tiny-qwen3-next":
        targets = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"]
        targets += [f"shared_expert.{one}_proj" for one in ("gate", "up", "down")]
        kinds = {"all": {"r": 4, "target_modules": targets}}
    model = adapt(checkpoint(name), tmp_path, kinds)
    flags = ("--lora-adapters", ",".join(map(str, model.named)), "--lora-slots", 2)
    with shard_group(model.base, 2, *flags) as group, group.driver(**LIMITS) as driver:
        check(model, run_mixed(driver, group.stubs[0].Info(pb.InfoRequest()).adapters))


Q = "base_model.model.model.layers.0.self_attn.q_proj"


def renamed(old, new):
    return lambda all: all.update({k.replace(old, new): all.pop(k) for k in list(all) if old in k})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "sets use_dora to True"),
        ({"peft_type": "IA3"}, "sets peft_type to 'IA3'"),
        ({"bias": "all"}, "sets bias to 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"next_years_option": 2}, "next_years_option"),
        ({"r": 4}, "does not have the rank 4"),
        ({"rank_pattern": {r"(.|.|.)*\d{9}": 4}}, "rank_pattern takes too long"),
        ({"rank_pattern": {"(": 4}}, "no valid rank"),
        ({"r": 0}, "no valid rank"),
        ({"lora_alpha": "big"}, "no valid rank and alpha"),
        (renamed("layers.1", "layers.2"), "it adapts layers.2.self_attn.q_proj"),
        (renamed("layers.0.self_attn.q_proj", "lm_head"), "it adapts lm_head"),
        (renamed("v_proj", "o_proj"), r"another model: .* \[96, 192\], and the base's has"),
        (lambda all: all.pop(f"{Q}.lora_B.weight"), "only one of lora_A and lora_B"),
        (lambda all: all[f"{Q}.lora_A.weight"][0].fill_(torch.nan), "not finite"),
        (lambda all: all.update({"base_model.model.lm_head.weight": torch.ones(1)}), "lm_head"),
        (lambda all: all.clear(), "has no tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(serve, llama, tmp_path, change, cause):
    folder = shutil.copytree(llama.root / "attention", tmp_path / "spoilt")
    settings = change if isinstance(change, dict) else {"target_modules": ".*"}
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if callable(change):
        change_tensors(folder, change)
    with pytest.raises(StartupError, match=f"the adapter 'pirate': .*{cause}"):
        serve(llama.base, lora_adapters=(LoRASource("pirate", str(folder)),))


def test_a_later_adapter_is_refused_before_its_weights_are_read(serve, llama, monkeypatch):
    driver = serve(llama.base, runtime_adapters=(str(llama.root),), max_lora_rank=4)
    monkeypatch.delattr(safetensors.torch, "load")
    (answer,) = driver.model.decoder.adapters.set([pb.Adapter(source="all")])
    assert "rank 8, and --max-lora-rank is 4" in answer.error


def test_the_last_tier_refuses_adapters(serve, llama):
    with pytest.raises(StartupError, match="cannot have LoRA adapters"):
        serve(llama.base, model_tier="transformers", lora_adapters=llama.named)


def test_tgis_syntax():
    assert parse_adapters("org/a, org/b@v2,c=/x/y,d=org/d@v3,") == (
        *(("org/a", "org/a"), ("org/b", "org/b@v2"), ("c", "/x/y"), ("d", "org/d@v3")),
    )
    for text in ("=x", "x=", "a,a@v2"):
        with pytest.raises(ValueError, match=r"is not NAME|two adapters"):
            parse_adapters(text)


def test_a_client_reaches_only_the_allowed_folder(tmp_path):
    allowed, outside = tmp_path / "allowed", tmp_path / "allowed-not"
    for folder in (allowed / "inner", outside):
        folder.mkdir(parents=True)
    (allowed / "link").symlink_to(outside)
    for source in ("inner", f"{allowed}/inner", "link/../allowed/inner"):
        assert fetch_from([str(allowed)], source)[0] == allowed / "inner"
    for source in (str(outside), "../allowed-not", "link", "org/name", "a\0b", "x" * 4000):
        with pytest.raises(StartupError, match=r"is not a folder within those of [\w-]*$"):
            fetch_from([str(allowed)], source)
    for source in (str(outside), "http://host/a", "org/name@../x"):
        with pytest.raises(StartupError, match="is not a Hub id"):
            fetch_from(["hub"], source)
