"""Random EAGLE-3, DFlash and Medusa heads in each published layout, with plain PyTorch references.

A reference is told what its layout means, and reads no config. It keeps no cache: `drafts` takes
all known tokens, and transformers' `hidden_states` of all but the last. `choose` turns the logits
of a position into its token.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

HEADS, KV_HEADS, HEAD_DIM, MLP_WIDTH, THETA, EPS = 4, 2, 32, 80, 300.0, 1e-2
DRAFT_VOCAB_SIZE, MASK = 211, 77


def greedy(logits, position):
    return int(logits.argmax())


@dataclass
class _Head:
    target: Path

    def __post_init__(self):
        config = json.loads((self.target / "config.json").read_text())
        self.target_config = config.get("text_config", config)
        self.target_width = self.target_config["hidden_size"]
        self.vocab_size = self.target_config["vocab_size"]
        stored = load_file(self.target / "model.safetensors")
        self.embedding = next(w for name, w in stored.items() if "embed_tokens." in name)
        self.lm_head = stored.get("lm_head.weight", self.embedding)
        self.weights, self._generator = {}, torch.Generator().manual_seed(1)

    def add(self, name, *shape):
        is_norm = len(shape) == 1 and name.endswith("weight")
        spread = 0.3 if len(shape) == 1 else 1.3 * shape[1] ** -0.5
        drawn = torch.normal(float(is_norm), spread, shape, generator=self._generator)
        self.weights[name] = drawn.half().float()

    def add_layer(self, prefix, width, inputs, qk_norm):
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            self.add(f"{prefix}.self_attn.{name}_proj.weight", heads * HEAD_DIM, inputs)
        self.add(f"{prefix}.self_attn.o_proj.weight", width, HEADS * HEAD_DIM)
        for name in "qk" * qk_norm:
            self.add(f"{prefix}.self_attn.{name}_norm.weight", HEAD_DIM)
        # Sharp attention, so that a slightly wrong angle changes a draft.
        self.weights[f"{prefix}.self_attn.q_{'norm' if qk_norm else 'proj'}.weight"] *= 2
        self.add(f"{prefix}.mlp.gate_proj.weight", MLP_WIDTH, width)
        self.add(f"{prefix}.mlp.up_proj.weight", MLP_WIDTH, width)
        self.add(f"{prefix}.mlp.down_proj.weight", width, MLP_WIDTH)
        self.add(f"{prefix}.input_layernorm.weight", width)
        self.add(f"{prefix}.post_attention_layernorm.weight", width)

    def add_reduced_vocabulary(self, width):
        kept = torch.randperm(self.vocab_size, generator=self._generator)[:DRAFT_VOCAB_SIZE]
        self.weights["d2t"] = kept.sort().values - torch.arange(DRAFT_VOCAB_SIZE)
        self.weights["t2d"] = torch.isin(torch.arange(self.vocab_size), kept)
        self.add("lm_head.weight", DRAFT_VOCAB_SIZE, width)

    def layer_config(self, model_type, width, layers):
        sizes = {"hidden_size": width, "intermediate_size": MLP_WIDTH, "head_dim": HEAD_DIM}
        sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        sizes |= {"num_hidden_layers": layers, "vocab_size": self.vocab_size}
        others = {"rms_norm_eps": EPS, "hidden_act": "silu", "max_position_embeddings": 32}
        return {"model_type": model_type, **sizes, **others, "rope_theta": THETA}

    def speculators_config(self, kind, layer_config):
        rope = {"rope_type": "default", "rope_theta": layer_config.pop("rope_theta")}
        architectures = json.loads((self.target / "config.json").read_text())["architectures"]
        return {
            "speculators_model_type": kind,
            "speculators_config": {
                "algorithm": kind,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"name_or_path": None, "architectures": architectures},
            },
            "transformer_layer_config": layer_config | {"rope_parameters": rope},
            "draft_vocab_size": len(self.weights.get("lm_head.weight", self.lm_head)),
        }

    def save(self, folder, file="model.safetensors"):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        if file.endswith(".safetensors"):
            save_file(self.weights, folder / file)
        else:
            halves = {n: w.half() if w.is_floating_point() else w for n, w in self.weights.items()}
            torch.save(halves, folder / file)
        return folder

    def norm(self, name, x):
        return (
            x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weights[f"{name}.weight"]
        )

    def linear(self, name, x):
        return functional.linear(
            x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def embed(self, ids):
        return self.weights.get("embed_tokens.weight", self.embedding)[ids]

    def attend(self, prefix, x, visible):
        """`visible` is [queries, all of `x`]. The queries are the last of `x`."""
        angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        heads = {}
        for name in "qkv":
            y = self.linear(f"{prefix}.self_attn.{name}_proj", x).unflatten(1, (-1, HEAD_DIM))
            if f"{prefix}.self_attn.{name}_norm.weight" in self.weights:
                y = self.norm(f"{prefix}.self_attn.{name}_norm", y)
            if name != "v":
                low, high = y.chunk(2, -1)
                y = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
            heads[name] = y.repeat_interleave(HEADS // y.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", heads["q"][-len(visible) :], heads["k"])
        shares = (scores / HEAD_DIM**0.5).masked_fill(~visible, -torch.inf).softmax(-1)
        attended = torch.einsum("hqk,khd->qhd", shares, heads["v"]).flatten(1)
        return self.linear(f"{prefix}.self_attn.o_proj", attended)

    def mlp(self, prefix, x):
        x = self.norm(f"{prefix}.post_attention_layernorm", x)
        gates = functional.silu(self.linear(f"{prefix}.mlp.gate_proj", x))
        return self.linear(
            f"{prefix}.mlp.down_proj", gates * self.linear(f"{prefix}.mlp.up_proj", x)
        )

    def logits(self, x):
        """Over the target's vocabulary."""
        logits = self.weights.get("lm_head.weight", self.lm_head) @ x
        cap = self.target_config.get("final_logit_softcapping")
        if cap and "lm_head.weight" not in self.weights:
            logits = cap * (logits / cap).tanh()
        if "d2t" not in self.weights:
            return logits
        return torch.full([self.vocab_size], -torch.inf).masked_scatter(self.weights["t2d"], logits)


@dataclass
class Eagle3(_Head):
    """Li et al., "EAGLE-3", section 3.1. Input i is the target's states at i, and token i + 1."""

    layout: str = "specforge"  # or "eagle", the authors' own, or "speculators"
    layers: tuple = (1, 0, 1)  # the target's, whose outputs it reads
    width: int | None = None
    reduced: bool = True
    qk_norm: bool = False
    window: int | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def __post_init__(self):
        super().__post_init__()
        width, count = self.width or self.target_width, len(self.layers)
        self.prefix = "layers.0" if self.layout == "speculators" else "midlayer"
        self.add_layer(self.prefix, width, 2 * width, self.qk_norm)
        self.add(f"{self.prefix}.hidden_norm.weight", width)
        self.add("fc.weight", width, count * self.target_width)
        self.add("norm.weight", width)
        self.add("lm_head.weight", self.vocab_size, width)
        if self.reduced:
            self.add_reduced_vocabulary(width)
        if self.layout == "speculators" or self.width:
            self.add("embed_tokens.weight", self.vocab_size, width)
        if self.norm_before_fc:
            self.add("input_norm.weight", count * self.target_width)
        for index in range(count * self.fc_norm):
            self.add(f"fc_norm.{index}.weight", self.target_width)

        config = self.layer_config("qwen3" if self.qk_norm else "llama", width, 1)
        if self.layout == "speculators":
            if self.window:
                config |= {"layer_types": ["sliding_attention"], "sliding_window": self.window}
                config |= {"use_sliding_window": True}
            config = self.speculators_config("eagle3", config)
            config["architectures"] = ["Eagle3Speculator"]
            config["eagle_aux_hidden_state_layer_ids"] = [layer + 1 for layer in self.layers]
        elif self.layout == "specforge":
            config |= {"architectures": ["LlamaForCausalLMEagle3"], "sliding_window": 5}
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": self.layers}
        else:  # it names no layers
            config |= {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float16"}
        config["draft_vocab_size"] = len(self.weights["lm_head.weight"])
        if self.width:
            config["target_hidden_size"] = self.target_width
        flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        self.config = config | {name: True for name in flags if getattr(self, name)}

    def drafts(self, hidden_states, tokens, count, choose=greedy):
        parts = [hidden_states[layer + 1] for layer in self.layers]
        if self.fc_norm:
            parts = [self.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
        joined = torch.cat(parts, 1)
        features = self.linear(
            "fc", self.norm("input_norm", joined) if self.norm_before_fc else joined
        )
        tokens, prefix = list(tokens), self.prefix
        for _ in range(count):
            embedded = self.norm(f"{prefix}.input_layernorm", self.embed(tokens[1:]))
            normed = self.norm(f"{prefix}.hidden_norm", features)
            visible = torch.arange(len(features))[None] >= len(features) - (self.window or 1 << 30)
            x = (normed if self.norm_before_residual else features)[-1:]
            x = x + self.attend(prefix, torch.cat([embedded, normed], 1), visible)
            x = x + self.mlp(prefix, x)
            tokens.append(choose(self.logits(self.norm("norm", x)[0]), len(tokens)))
            features = torch.cat([features, self.norm("norm", x) if self.norm_output else x])
        return tokens[-count:]


@dataclass
class DFlash(_Head):
    """Chen et al., "DFlash". A block of the last token and masks attends to the target's states."""

    layout: str = "z-lab"  # which SpecForge writes too, or "speculators"
    layers: tuple = (1, 0)
    block_size: int = 16
    windows: tuple = (None, None)  # of its own layers
    reduced: bool = False
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False

    def __post_init__(self):
        super().__post_init__()
        width = self.target_width
        for index in range(len(self.windows)):
            self.add_layer(f"layers.{index}", width, width, qk_norm=True)
        self.add("fc.weight", width, len(self.layers) * width)
        self.add("hidden_norm.weight", width)
        self.add("norm.weight", width)
        if self.reduced:
            self.add_reduced_vocabulary(width)
            self.add("embed_tokens.weight", self.vocab_size, width)

        config = self.layer_config("qwen3", width, len(self.windows))
        window = max(filter(None, self.windows), default=None)
        config |= {"sliding_window": window, "use_sliding_window": bool(window)}
        config["layer_types"] = [
            f"{'sliding' if one else 'full'}_attention" for one in self.windows
        ]
        if self.layout == "speculators":
            config = self.speculators_config("dflash", config) | {
                "aux_hidden_state_layer_ids": [layer + 1 for layer in self.layers],
                "mask_token_id": MASK,
                "sliding_window_non_causal": self.sliding_window_non_causal,
                "sample_from_anchor": self.sample_from_anchor,
            }
        else:
            config["num_target_layers"] = self.target_config["num_hidden_layers"]
            config["dflash_config"] = {"mask_token_id": MASK, "target_layer_ids": self.layers}
        self.config = config | {
            "architectures": ["DFlashDraftModel"],
            "block_size": self.block_size,
        }

    def drafts(self, hidden_states, tokens, count, choose=greedy):
        joined = torch.cat([hidden_states[layer + 1] for layer in self.layers], 1)
        context = self.norm("hidden_norm", self.linear("fc", joined))
        x = self.embed([tokens[-1]] + [MASK] * count)  # z-lab's own code can shorten it too
        if "gemma" in self.target_config["model_type"]:  # it calls the target's embedding module
            x = x * self.target_width**0.5
        keys = torch.arange(len(context) + len(x))
        queries = keys[len(context) :, None]
        for index, window in enumerate(self.windows):
            visible = torch.ones(len(queries), len(keys), dtype=torch.bool)
            if window and self.sliding_window_non_causal:
                visible &= keys >= len(context) - window
            elif window:
                visible = (keys <= queries) & (keys > queries - window)
            normed = self.norm(f"layers.{index}.input_layernorm", x)
            x = x + self.attend(f"layers.{index}", torch.cat([context, normed]), visible)
            x = x + self.mlp(f"layers.{index}", x)
        x = self.norm("norm", x)[0 if self.sample_from_anchor else 1 :]
        return [choose(self.logits(x[at]), len(tokens) + at) for at in range(count)]


@dataclass
class Medusa(_Head):
    """Cai et al., "Medusa", section 2.1.1. From the state at i, head k gives token i + k + 2."""

    heads: int = 4
    blocks: int = 1
    own_lm_heads: bool = True  # TGI's second version uses the model's

    def __post_init__(self):
        super().__post_init__()
        width = self.target_width
        for head in range(self.heads):
            for block in range(self.blocks):
                self.add(f"{head}.{block}.linear.weight", width, width)
                self.add(f"{head}.{block}.linear.bias", width)
            if self.own_lm_heads:
                self.add(f"{head}.{self.blocks}.weight", self.vocab_size, width)
        self.config = {"base_model_name_or_path": str(self.target), "transformers_version": "4.31"}
        self.config |= {"medusa_num_heads": self.heads, "medusa_num_layers": self.blocks}

    def save(self, folder, file="medusa_lm_head.safetensors"):
        return super().save(folder, file)

    def drafts(self, hidden_states, tokens, count, choose=greedy):
        drafts = []
        for head in range(count):
            x = hidden_states[-1][-1]  # which is after the final norm
            for block in range(self.blocks):
                x = x + functional.silu(self.linear(f"{head}.{block}.linear", x))
            lm_head = self.weights.get(f"{head}.{self.blocks}.weight", self.lm_head)
            drafts.append(choose(lm_head @ x, len(tokens) + head))
        return drafts
