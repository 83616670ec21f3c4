"""Random MTP heads under their published tensor names, and plain references for their drafts.

A head is a one-layer model of transformers, fed with a projection of the next token's embedding and
the last hidden state, each normed (DeepSeek-V3 Technical Report, section 2.2).
"""

import json
import shutil
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import VOCAB_SIZE, change_tensors, randomize
from tiny_configs import CONFIGS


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
        self._layout = _layout(deepcopy(CONFIGS[name]))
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
