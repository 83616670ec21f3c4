"""The embedding and the LM head of an EAGLE-3 or DFlash head: its own, or else the target's."""

from typing import Any

import torch
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.layers.embedding import DraftLMHead, LMHead, VocabParallelEmbedding
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.weights.readers import RandomWeights, Weights


class DraftVocabulary(Module):
    """`embed` takes the target's token ids. `logits` may be over a reduced vocabulary."""

    token_ids: Tensor | None = None  # once loaded, if it is reduced: the target's id of each column

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        target: CausalLM,
        stored: Weights,
        *,
        scales_as_target: bool,
    ) -> None:
        """If it shares the target's embedding, it may leave out what that does after the lookup."""
        assert target.embed_tokens and target.lm_head
        shared, width = target.embed_tokens, config.hidden_size
        self._size, self._target_size = config.draft_vocab_size, config.vocab_size
        check_positive(draft_vocab_size=self._size)
        fits = width == shared.weight.shape[1]
        is_reduced = self._size != self._target_size

        embedding = VocabParallelEmbedding(build.at("embed_tokens"), config.vocab_size, width)
        has_embedding = embedding.weight.name in stored or not fits
        self.own_embedding = embedding if has_embedding else None
        if not has_embedding:
            embedding.weight = shared.weight
        self.embed = (shared if scales_as_target and not has_embedding else embedding).__call__

        matrix = Parameter("lm_head.weight", self._size, width)
        lm_head = LMHead(build.at("lm_head"), matrix, tied=False)
        has_lm_head = matrix.name in stored or is_reduced or not fits
        self.own_lm_head = lm_head if has_lm_head else None
        self.whole_lm_head = None
        if not is_reduced:  # a reduced one is too small to gain from fewer bits
            self.whole_lm_head = DraftLMHead(build, self.own_lm_head or target.lm_head)
        self.logits = (self.whole_lm_head or lm_head).__call__
        self._token_ids = Parameter("d2t", self._size)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        for name in filter(weights.__contains__, ("t2d", "d2t")):
            weights.read_as_stored(name)  # no warning should call these unused
        if self._size != self._target_size:
            self._token_ids.fill(self._read_token_ids(weights))
            self.token_ids = self._token_ids.data

    def _read_token_ids(self, weights: Weights) -> Tensor:
        """`d2t` has the distance from each draft id to the target's."""
        draft_ids = torch.arange(self._size, device=weights.device)
        if isinstance(weights, RandomWeights):
            return draft_ids.remainder(self._target_size)
        offsets = weights.read_as_stored("d2t")
        if offsets.shape != draft_ids.shape or offsets.is_floating_point():
            raise StartupError(
                f"the weight d2t is {offsets.dtype} of shape {list(offsets.shape)}, but "
                f"config.json implies {self._size} integers"
            )
        token_ids: Tensor = draft_ids + offsets
        if token_ids.min() < 0 or token_ids.max() >= self._target_size:
            raise StartupError(
                f"the weight d2t maps to ids outside the model's {self._target_size:,} tokens"
            )
        return token_ids
