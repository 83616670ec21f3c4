"""Medusa: from the target's last hidden state, head k gives draft k. It keeps no KV."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_runtime.errors import StartupError
from outrider_shard.layers.embedding import DraftLMHead, LMHead
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.drafters.base import DraftHead, Proposal
from outrider_shard.models.drafters.head_config import (
    check_all_read,
    check_sizes,
    target_sizes,
    without_nulls,
)
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.model import ModelOutput
from outrider_shard.models.source import ModelSource
from outrider_shard.weights.readers import Weights


class ResidualBlocks(Module):
    """Each adds silu(linear(x)) to x. Every rank has them whole."""

    def __init__(self, build: BuildContext, width: int, count: int) -> None:
        self.linears = [
            replicated_linear(build.at(str(index)), "linear", width, width, bias=True)
            for index in range(count)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        for linear in self.linears:
            x = x + functional.silu(linear(Normed(x)))
        return x


class MedusaHead(DraftHead):
    """In TGI's layouts: each head has an LM head of its own, or all use the target's."""

    kind = HeadKind.MEDUSA

    def __init__(
        self, target: CausalLM, build: BuildContext, source: ModelSource, target_config: Any
    ) -> None:
        super().__init__(target)
        raw, stored = without_nulls(source.raw_config), source.checkpoint(build.dtype)
        count, depth = raw.get("medusa_num_heads", 0), raw.get("medusa_num_layers", 1)
        check_positive(medusa_num_heads=count, medusa_num_layers=depth)
        if (wanted := source.config.speculative.speculate or 0) > count:
            raise StartupError(f"it has {count} Medusa heads, so --speculate cannot be {wanted}")
        vocab_size, width = target_sizes(target)
        has_lm_heads = (first_lm_head := f"0.{depth}.weight") in (stored or ())
        if stored:  # its config has no sizes
            trained_vocab_size = stored.shape_of(first_lm_head)[0] if has_lm_heads else vocab_size
            check_sizes(target, trained_vocab_size, stored.shape_of("0.0.linear.bias")[0])
        self.max_drafts, self.feature_size = count, width
        self.blocks = [ResidualBlocks(build.at(str(head)), width, depth) for head in range(count)]
        matrix = Parameter("weight", vocab_size, width)
        self.lm_heads = [
            LMHead(build.at(f"{head}.{depth}"), matrix, tied=False)
            for head in range(count if has_lm_heads else 0)
        ]
        self.shared_lm_head = None if has_lm_heads else DraftLMHead(build, self._target_lm_head)
        self._rms_norm = build.ops.rms_norm

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        # As in TGI, the file may have more heads than the config names.
        check_all_read(weights, tuple(f"{head}." for head in range(len(self.blocks))))

    def features(self, output: ModelOutput) -> Tensor:
        return output.hidden

    def propose(self, proposal: Proposal) -> Tensor:
        assert self._target.norm
        x, pending = self._target.norm(proposal.features)
        x = x if pending is None else self._rms_norm(x, pending)
        by_head = [blocks(x) for blocks in self.blocks[: proposal.count]]
        if self.shared_lm_head:
            logits = self.shared_lm_head(Normed(torch.stack(by_head, 1).flatten(0, 1)))
            return proposal.sample(logits.unflatten(0, (len(x), -1)))
        pairs = zip(self.lm_heads, by_head, strict=False)
        return proposal.sample(torch.stack([lm_head(Normed(one)) for lm_head, one in pairs], 1))
