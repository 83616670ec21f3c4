"""Random MTP heads and Gemma 4 assistants as they are published, and references for their drafts.

An MTP head is a one-layer model of transformers, fed with a projection of the next token's
embedding and the last hidden state, each normed (DeepSeek-V3 Technical Report, section 2.2).
"""

import json
import shutil
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from checkpoints import VOCAB_SIZE, change_tensors, randomize
from drafting import DraftRecorder, without_ngram_takeover
from driving import random_prompts
from matching import NEAR_TIE
from outrider_kernels.sampling.reference import gumbel_noise, noise_key
from outrider_proto import generate_pb2 as pb
from tiny_configs import CONFIGS

_HOT = 3.0  # at this temperature the shared noise makes many of a random head's drafts right


class Layout(NamedTuple):
    """`names` go from the start of a name in the one-layer model to that in the checkpoint."""

    settings: dict
    names: dict
    promise: dict


def _qwen(settings, layer_type="full_attention", promise=True):
    names = {"model.": "mtp.", "enorm": "mtp.pre_fc_norm_embedding", "eh_proj": "mtp.fc"}
    names |= {"hnorm": "mtp.pre_fc_norm_hidden", "e_proj": "mtp.fc_embedding"}
    names |= {"h_proj": "mtp.fc_hidden"}
    one = {"num_hidden_layers": 1, "layer_types": [layer_type]}
    return Layout(settings | one, names, {"mtp_num_hidden_layers": 1} if promise else {})


def _layout(settings):
    kind = settings["model_type"]
    if kind.startswith("qwen4"):
        return _qwen(settings | {"ple_layer_ids": []} if "ple_layer_ids" in settings else settings)
    if kind.startswith("qwen3_5"):
        return _qwen(settings)
    if kind == "qwen3_next":  # whose published config does not mention its head
        return _qwen(settings | {"mlp_only_layers": []}, promise=False)
    promise = {"num_nextn_predict_layers": 1}
    if kind == "nemotron_h":
        names = {"backbone.norm_f": "mtp.layers.1.final_layernorm", "backbone.": "mtp."}
        names |= {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
        promise["mtp_hybrid_override_pattern"] = "*E"
        return Layout(settings | {"hybrid_override_pattern": "*E"}, names, promise)
    layer = f"model.layers.{settings['num_hidden_layers']}"
    names = {"model.layers.0": layer, "model.norm": f"{layer}.shared_head.norm"}
    names |= {name: f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
    one = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    one |= {"mlp_layer_types": ["sparse"]} if kind == "glm4_moe_lite" else {}
    one |= {"indexer_types": ["full"]} if kind == "glm_moe_dsa" else {}
    return Layout(settings | one, names, promise)


class RandomMTP:
    """The same head for every checkpoint of this `name`."""

    def __init__(self, name):
        settings = deepcopy(CONFIGS[name].get("text_config", CONFIGS[name]))
        self._layout = _layout(settings)
        ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = AutoConfig.for_model(**self._layout.settings | ids)
        self._model = AutoModelForCausalLM.from_config(config).eval()
        size, self._streams = config.hidden_size, getattr(config, "hc_count", 0)
        self._eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        self._offset = float(config.model_type.startswith("qwen"))
        shapes = {"enorm": [size], "hnorm": [size * max(self._streams, 1)]}
        if self._streams:
            shapes |= {"e_proj": [size, size], "h_proj": [size, size]}
        else:
            shapes["eh_proj"] = [size, 2 * size]
        self._own = torch.nn.ModuleDict({name: torch.nn.Module() for name in shapes})
        for key, shape in shapes.items():
            self._own[key].weight = torch.nn.Parameter(torch.empty(shape))
        generator = torch.Generator().manual_seed(1)
        randomize(self._model, config, generator)
        randomize(self._own, config, generator)

    def tensors(self):
        """By their names in a checkpoint."""
        with tempfile.TemporaryDirectory() as folder:
            self._model.save_pretrained(folder)  # which lays them out as they are published
            stored = load_file(Path(folder) / "model.safetensors") | self._own.state_dict()
        names, found = self._layout.names, {}
        for key, tensor in stored.items():
            if not any(shared in key for shared in ("embed_tokens", ".embedding", "lm_head")):
                start = next(start for start in names if key.startswith(start))
                found[names[start] + key.removeprefix(start)] = tensor.clone()
        return found

    def add_to(self, source, folder):
        """A copy of the checkpoint at `source`, with this head."""
        shutil.copytree(source, folder)
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config).update(self._layout.promise)
        (folder / "config.json").write_text(json.dumps(config))
        return change_tensors(folder, lambda tensors: tensors.update(self.tensors()))

    @torch.no_grad()
    def logits(self, target, token_ids, drafts):
        """For each draft that follows `token_ids`, given those before it. Nothing is cached."""
        hidden = self._run(target.base_model, input_ids=torch.tensor([token_ids[:-1]]))[1]
        following, found = [*token_ids[1:]], []
        for draft in drafts:
            embedded = target.get_input_embeddings()(torch.tensor([following]))
            final, fed_back = self._step(self._normed("enorm", embedded), hidden)
            found.append(target.lm_head(final[0, -1]))
            hidden = torch.cat([hidden, fed_back[:, -1:]], 1)
            following.append(draft)
        return torch.stack(found)

    def _step(self, embedded, hidden):
        own, model = self._own, self._model.base_model
        if not self._streams:
            joined = torch.cat([embedded, self._normed("hnorm", hidden)], -1)
            return self._run(model, inputs_embeds=joined @ own["eh_proj"].weight.T)
        streams = self._normed("hnorm", hidden.unflatten(-1, (self._streams, -1)))
        streams = streams @ own["h_proj"].weight.T + (embedded @ own["e_proj"].weight.T)[:, :, None]
        with model.layers[0].register_forward_pre_hook(lambda *_: (streams.flatten(-2),)):
            return self._run(model, inputs_embeds=embedded)

    def _run(self, model, **inputs):
        """Its last hidden state, and what a head takes of it: that, or else the streams."""
        if not self._streams:
            final = model(**inputs, use_cache=False).last_hidden_state
            return final, final
        seen = []
        with model.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: seen.extend(x)):
            return model(**inputs, use_cache=False).last_hidden_state, seen[0]

    def _normed(self, name, x):
        gains = self._own[name].weight.view(x.shape[2:]) + self._offset
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self._eps) * gains


class RandomAssistant:
    """transformers' own, for the Gemma 4 of this `name`, with fewer query heads than that has."""

    def __init__(self, name, text_settings=(), **settings):
        target = deepcopy(CONFIGS[name])
        kind = target["model_type"].replace("_text", "_assistant")
        if kind not in CONFIG_MAPPING:
            pytest.skip(f"this version of transformers has no {kind}")
        text = target | {"hidden_size": 48, "intermediate_size": 75, "vocab_size": VOCAB_SIZE}
        text |= {"num_attention_heads": target["num_key_value_heads"], "num_hidden_layers": 3}
        text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False, "num_kv_shared_layers": 3}
        settings = {"backbone_hidden_size": target["hidden_size"]} | settings
        config = AutoConfig.for_model(kind, text_config=text | dict(text_settings), **settings)
        self._model = AutoModelForCausalLM.from_config(config).eval()
        generator = torch.Generator().manual_seed(1)
        randomize(self._model, config, generator)
        if clusters := self._model.masked_embedding:
            ordering = clusters.token_ordering
            ordering.copy_(torch.randperm(len(ordering), generator=generator))

    def save(self, folder):
        self._model.save_pretrained(folder)
        return folder

    @torch.no_grad()
    def logits(self, target, token_ids, drafts):
        """As `RandomMTP.logits`, and as transformers' candidate generator calls the assistant."""
        result = target.base_model(torch.tensor([token_ids[:-1]]), return_shared_kv_states=True)
        hidden, shared, found = result.last_hidden_state[:, -1:], dict(result.shared_kv_states), []
        kept = target.config.sliding_window - 1  # as its cache keeps between passes
        shared["sliding_attention"] = [one[:, :, -kept:] for one in shared["sliding_attention"]]
        for token_id in (token_ids[-1], *drafts[:-1]):
            embedded = target.get_input_embeddings()(torch.tensor([[token_id]]))
            step = self._model(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[len(token_ids) - 1]]),
                shared_kv_states=shared,
            )
            hidden, logits = step.last_hidden_state, step.logits[0, 0]
            if self._model.masked_embedding:  # it gives the other clusters' tokens a low score
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            found.append(logits)
        return torch.stack(found)


def proposals_of(driver):
    """Of a greedy request and a sampled one, each proposal with its temperature.

    On a device with graphs, call `without_ngram_takeover` before `serve` too.
    """
    with pytest.MonkeyPatch.context() as patch:
        without_ngram_takeover(patch)
        recorder, (short, long) = DraftRecorder(driver), random_prompts([11, 47])
        greedy = driver.add(short, 8).sink
        sampled = driver.add(long, 20, pb.Sampling(temperature=_HOT, seed=0)).sink
        driver.finish_all()
    return [(one, 0) for one in recorder.of(greedy)] + [(one, _HOT) for one in recorder.of(sampled)]


def assert_drafts_match(head, folder, proposals):
    """Each draft is the reference's best, noise included, or within a near tie of it."""
    gaps = draft_gaps(head, folder, proposals)
    assert len(gaps) >= 20 and gaps.max() < NEAR_TIE


def draft_gaps(head, folder, proposals):
    """How far each draft's score is behind the best, by the reference."""
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    gaps = []
    for (text, drafts, _), temperature in proposals:
        scores = head.logits(target, text, drafts)
        if temperature:
            positions = len(text) + torch.arange(len(drafts))
            keys = torch.full_like(positions, noise_key(0, 0))
            scores = scores / temperature + gumbel_noise(keys, positions, scores.shape[1])
        gaps.append(scores.amax(1) - scores[range(len(drafts)), drafts])
    return torch.cat(gaps)
