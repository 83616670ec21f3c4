"""Models whose layers form several cache groups, of different head sizes, match transformers."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE, Driver, needs_of, random_prompts
from every_way import LIMITS, run_every_way
from matching import assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.qwen.qwen3_5 import Qwen3_5DecoderLayer
from outrider_shard.models.registry import ARCHITECTURES
from outrider_shard.runner.warmup import warm_up
from tiny_configs import CONFIGS

FULL, WINDOW, STATE = pb.CacheGroup.KIND_FULL, pb.CacheGroup.KIND_WINDOW, pb.CacheGroup.KIND_STATE
LINEAR = CONFIGS["tiny-qwen3.5"] | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}


def attention(head_dim, kv_heads, window=None):
    sizes = {"head_dim": head_dim, "num_key_value_heads": kv_heads, "sliding_window": window}
    return CONFIGS["tiny-mistral"] | sizes | {"num_hidden_layers": 1}


# Each model's layers, as the configs of one-layer models, and the groups that they must form.
MODELS = {
    "two windows": (
        [attention(16, 3, 21), attention(32, 2), attention(64, 1, 37), attention(16, 3, 21)],
        [(FULL, 0), (WINDOW, 21), (WINDOW, 37)],
    ),
    "two full and a state": (
        [attention(32, 2), LINEAR, attention(64, 1)],
        [(FULL, 0), (STATE, 0), (FULL, 0)],
    ),
    "a state and a window": (
        [LINEAR, attention(32, 2, 21)],
        [(FULL, 0), (STATE, 0), (WINDOW, 21)],
    ),
}


class MixedForCausalLM(llama.LlamaForCausalLM):
    """Ours: each layer has a config of its own."""

    def make_layer(self, config, index, build):
        config = AutoConfig.for_model(**config.layer_settings[index])
        if config.model_type != "mistral":
            return Qwen3_5DecoderLayer(config, 0, build, llama.make_mlp(config, build))
        self_attn = llama.make_attention(config, build, sliding_window=config.sliding_window)
        return llama.LlamaDecoderLayer(config, build, self_attn, llama.make_mlp(config, build))


class MixedReference:
    """transformers' one-layer models in a chain, each with its own mask and RoPE.

    They are saved in `folder` as one checkpoint, with the embedding, norm and head of a Llama.
    """

    def __init__(self, layers, root):
        self.folder, self._layers = save_random("tiny-llama", root / "mixed"), []
        self._outer = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        del self._outer.model.layers
        tensors = self._outer.state_dict()
        for index, settings in enumerate(layers):
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(CONFIGS, "layer", settings)
                saved = save_random("layer", root / "layer")
            model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32).model
            model.norm = torch.nn.Identity()
            tensors |= model.layers[0].state_dict(prefix=f"model.layers.{index}.")
            self._layers.append(model)
            shutil.rmtree(saved)
        (self.folder / "model.safetensors").unlink()
        save_file({k: v.clone() for k, v in tensors.items()}, self.folder / "model.safetensors")
        path = self.folder / "config.json"
        changes = {"num_hidden_layers": len(layers), "layer_settings": layers}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    @torch.no_grad()
    def logits(self, output):
        outer = self._outer
        hidden = outer.model.embed_tokens(torch.tensor([output.prompt + output.token_ids[:-1]]))
        for layer in self._layers:
            hidden = layer(inputs_embeds=hidden, use_cache=False).last_hidden_state
        return outer.lm_head(outer.model.norm(hidden))[0, -len(output.token_ids) :]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    architecture = SimpleNamespace(
        **ARCHITECTURES["llama"]._asdict(), load=lambda: MixedForCausalLM
    )
    monkeypatch.setitem(ARCHITECTURES, "llama", architecture)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return {
        name: MixedReference(layers, tmp_path_factory.mktemp("mixed"))
        for name, (layers, _) in MODELS.items()
    }


@pytest.fixture
def serve(serve):
    return partial(serve, model_tier="native", grammars=False)


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_cold_from_the_prefix_cache_and_after_preemption(serve, references, name):
    driver = serve(references[name].folder, costs=FAST_DEVICE, **LIMITS)
    groups = driver.model.traits.cache_groups
    assert [(group.kind, group.window_tokens) for group in groups] == MODELS[name][1]
    assert_greedy_match(references[name], run_every_way(driver))


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_from_the_host_cache(serve, references, name):
    counts = {"page_count": 10, "extra_page_count": 9, "host_page_counts": [64] * 3}
    driver, prompts = serve(references[name].folder, **counts), random_prompts([100, 101, 102])
    again = [driver.generate([prompt], 6)[0] for prompt in prompts * 2][len(prompts) :]
    assert min(output.cached_tokens for output in again) >= 80
    assert driver.loaded_pages >= 15
    assert_greedy_match(references[name], again)


def test_a_draft_model_with_several_groups_uses_the_pages_of_the_first(serve, references):
    reference = references["two windows"]
    driver = serve(reference.folder, draft_model=str(reference.folder), **ALWAYS_DRAFTS)
    outputs = [driver.generate(random_prompts([70]), 12)[0] for _ in range(2)]
    assert outputs[1].cached_tokens == 64
    assert all(0 < output.drafted == output.accepted for output in outputs)
    assert_greedy_match(reference, outputs)


def test_the_warm_up_sizes_every_group(references, device):
    reference = references["two full and a state"]
    config = OutriderConfig.of(dtype="float32", host_cache_gib=0.01, cuda_graphs=(2,))
    model = load_model(reference.folder, config, ParallelState(), device)
    limits = pb.WarmupRequest(max_rows=16, max_total_tokens=128, max_cache_tokens=640)
    runner, response = warm_up(model, config, limits)
    assert response.page_counts[0] == response.page_counts[2] == 40
    assert response.host_page_counts[0] == response.host_page_counts[2] > 0
    options = needs_of(model.traits, response.page_counts)
    driver = Driver(lambda step: runner.launch(step).wait, 40, max_row_tokens=128, **options)
    assert_greedy_match(reference, driver.generate(random_prompts([45, 90]), 6))
