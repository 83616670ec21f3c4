"""EAGLE-3 (arXiv 2503.01840) in plain PyTorch, with SpecForge's names for the weights.

Slot i holds the target's features at position i, and token i + 1. Its output predicts token i + 2.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from speculation.eagle3.generate import Answer
from speculation.eagle3.prompts import ANSWER_TOKENS

HEADS, HEAD_DIM, INTERMEDIATE_SIZE = 6, 128, 1536
ROPE_THETA = 1e7  # most dimensions hardly turn, so a head can match tokens at any distance
NORM_EPS = 1e-5
NO_TOKEN = -1
Weights = Mapping[str, Tensor]


class Batch(NamedTuple):
    """Answers, padded so that each starts at slot `-ANSWER_TOKENS`."""

    features: Tensor  # [rows, slots, 3 * hidden]
    tokens: Tensor  # [rows, slots]; NO_TOKEN in the padding
    final: Tensor  # [rows, ANSWER_TOKENS, hidden]: the target's, after each token of the answer

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Batch":
        start = max(answer["prompt_tokens"] for answer in answers) - 1
        features, final = answers[0]["features"], answers[0]["final"]
        batch = cls(
            features.new_zeros(len(answers), start + ANSWER_TOKENS, features.shape[1]),
            torch.full((len(answers), start + ANSWER_TOKENS), NO_TOKEN),
            final.new_zeros(len(answers), ANSWER_TOKENS, final.shape[1]),
        )
        for row, answer in enumerate(answers):
            first = start + 1 - answer["prompt_tokens"]
            slots = slice(first, first + len(answer["features"]))
            batch.features[row, slots] = answer["features"]
            batch.tokens[row, slots] = answer["tokens"][1:]
            final = answer["final"][answer["prompt_tokens"] :]
            batch.final[row, : len(final)] = final
        return batch

    def answer_tokens(self, ahead: int) -> Tensor:
        """The token that comes `ahead` places after each token of the answers."""
        return functional.pad(self.tokens, (0, ahead), value=NO_TOKEN)[:, -ANSWER_TOKENS:]


def _rotate(x: Tensor, positions: Tensor) -> Tensor:  # [rows, heads, slots, dim]
    angles = positions[:, None] * ROPE_THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def unroll(
    weights: Weights, embeddings: Tensor, batch: Batch, rows_by_step: Sequence[int]
) -> Iterator[Tensor]:
    """The paper's training-time test: drafts from every token of the answers at once.

    Yields the LM head's input for each draft step, [rows, ANSWER_TOKENS, hidden], given that
    the drafts before it were right. Step s is taken by the first `rows_by_step[s]` rows.
    """

    def norm(name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], NORM_EPS)

    def linear(name: str, x: Tensor) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"])

    def heads(name: str, x: Tensor) -> Tensor:
        projected = linear(f"midlayer.self_attn.{name}", x)
        return projected.view(len(x), -1, HEADS, HEAD_DIM).transpose(1, 2)

    slots = torch.arange(batch.tokens.shape[1])
    last = slice(-ANSWER_TOKENS, None)
    unseen = (slots > slots[last, None]) | (batch.tokens == NO_TOKEN)[:, None, None]
    hidden = linear("fc", batch.features)
    keys: list[Tensor] = []
    values: list[Tensor] = []
    for step, rows in enumerate(rows_by_step):
        tokens = batch.answer_tokens(step) if step else batch.tokens
        positions = slots[last] + step if step else slots
        embedded = norm("midlayer.input_layernorm", embeddings[tokens[:rows]])
        x = torch.cat([embedded, norm("midlayer.hidden_norm", hidden[:rows])], -1)
        query = _rotate(heads("q_proj", x[:, last]), positions[last]) * HEAD_DIM**-0.5
        keys.append(_rotate(heads("k_proj", x), positions))
        values.append(heads("v_proj", x))
        # A draft sees the slots up to its own, which have the target's features, and its own steps.
        context = (query @ keys[0][:rows].mT).masked_fill(unseen[:rows], -torch.inf)
        own = [(query * key[:rows]).sum(-1, keepdim=True) for key in keys[1:]]
        shares = torch.cat([context, *own], -1).softmax(-1).split([len(slots)] + [1] * step, -1)
        mixed = shares[0] @ values[0][:rows]
        for share, value in zip(shares[1:], values[1:], strict=True):
            mixed = mixed + share * value[:rows]
        attended = linear("midlayer.self_attn.o_proj", mixed.transpose(1, 2).flatten(2))
        hidden = hidden[:rows, last] + attended
        x = norm("midlayer.post_attention_layernorm", hidden)
        gate, up = linear("midlayer.mlp.gate_proj", x), linear("midlayer.mlp.up_proj", x)
        hidden = hidden + linear("midlayer.mlp.down_proj", functional.silu(gate) * up)
        yield norm("norm", hidden)
