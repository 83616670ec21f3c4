"""The interface of a draft head, and the base of those that draft a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.attention_backends import AttentionBackends
from outrider_shard.layers.cache_spec import CacheSpec, LayerCache
from outrider_shard.layers.forward_context import ForwardContext, PositionFunction
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import Module
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.drafters.kinds import HeadKind
from outrider_shard.models.model import ModelOutput
from outrider_shard.weights.readers import Weights


class Attends(Enum):
    """Which attention the runner plans for `DraftHead.propose`."""

    NEVER = auto()
    STEP_BY_STEP = auto()  # `Proposal.step(ids, index)` is at position n - 1 + index
    IN_PLACE = auto()  # every `Proposal.step` is at position n - 1
    BLOCK = auto()  # `Proposal.block`


class Proposal(Protocol):
    """What a head drafts from, for a batch whose last rows may be padding.

    A row's last token is at position n. The target has computed the positions before it.
    """

    count: int  # of the drafts wanted for each row

    @property
    def last_tokens(self) -> Tensor:
        """[rows]."""

    @property
    def features(self) -> Tensor:
        """[rows, feature_size]: `DraftHead.features` at position n - 1. It may be changed."""

    def step(self, ids: Tensor, index: int) -> ForwardContext:
        """For a pass over one token a row. Call it with 0, 1 and so on, each just before its pass.

        A layer writes its KV at the step's position, and attends up to that position.
        """

    def block(self, ids: Tensor) -> ForwardContext:
        """For a pass over `ids`, [rows, 1 + count], at the positions from n on."""

    def sample(self, logits: Tensor, index: int = 0, token_ids: Tensor | None = None) -> Tensor:
        """Target token ids: [rows] from [rows, columns], or [rows, k] from [rows, k, columns].

        They are the drafts from number `index` on. Unless the columns are the target's vocabulary,
        `token_ids` gives each one's id: [columns], or in the shape of `logits`. It may change
        the logits.
        """


class DraftHead(Module, ABC):
    """A drafter that reads the target model's hidden states.

    All its methods are captured in graphs, so none may read a tensor's values on the host. In each
    `ForwardContext` that it gets, `caches` are the tensors of its `caches` and then of its
    `target_caches`, and `cache` is the first.
    """

    kind: ClassVar[HeadKind]
    attends = Attends.NEVER
    # The layers in which each token of a block sees all of it. A window counts back from its end.
    bidirectional_specs: Collection[CacheSpec] = ()
    # As in `CausalLM`. A head with caches must name some: only those cover all of a prompt.
    aux_layers: Sequence[int] = ()
    feature_size = 0  # 0 if it does not read `Proposal.features`
    max_drafts: int | None = None
    # Whether the KV at a position comes from the token after it, as well as from its features.
    reads_next_token = False
    # Once loaded. They use the page ids of the target's cache group 0, with a window too.
    caches: Sequence[LayerCache] = ()
    # Once loaded. By index in the target's `caches`: the `cache` of the layers that read it.
    target_caches: Mapping[int, LayerCache] = {}

    def __init__(self, target: CausalLM) -> None:
        assert target.embed_tokens and target.lm_head, "a head needs the whole model"
        # They are private, so they are not loaded again with the head's own weights.
        self._target, self._target_embedding = target, target.embed_tokens
        self._target_lm_head = target.lm_head  # to wrap in a `DraftLMHead`

    def load_weights(self, weights: Weights) -> None:
        for attention in [one for one in self.modules() if isinstance(one, SelfAttention)]:
            attention.add_kv_projection()
        super().load_weights(weights)

    @abstractmethod
    def features(self, output: ModelOutput) -> Tensor:
        """A row for each of the tokens of `output.aux_hidden`, or else of `output.hidden`.

        It must not change `output`.
        """

    def write_kv(self, features: Tensor, ctx: ForwardContext) -> None:
        """Fills `caches` for the tokens of a pass of the target, and must not change `features`.

        With `reads_next_token`, `ctx.batch.tokens.ids` are the tokens after those positions.
        """
        raise NotImplementedError

    @abstractmethod
    def propose(self, proposal: Proposal) -> Tensor:
        """[rows, count]: the drafts, from `proposal.sample`."""

    def context(self, batch: ModelInput, caches: Sequence[Tensor]) -> ForwardContext:
        functions = self._position_functions
        ctx = ForwardContext(batch, {one: one(batch.tokens) for one in functions}, None, None)
        ctx.caches, ctx.cache = caches, caches[0]
        return ctx

    def cache_group_ids(self) -> dict[CacheSpec, int]:
        """The target's group whose page table each spec's layers use."""
        groups, caches = self._target.traits.cache_group_ids, self._target.caches
        shared = {one.spec: groups[caches[at].spec] for at, one in self.target_caches.items()}
        return {cache.spec: 0 for cache in self.caches} | shared

    @cached_property
    def _position_functions(self) -> list[PositionFunction]:
        attentions = (m for m in self.modules() if isinstance(m, SelfAttention | LatentAttention))
        return list(dict.fromkeys(one for m in attentions for one in m.position_functions))


class AutoregressiveHead(DraftHead):
    """MTP and EAGLE: from the features at a position and the next token, the next features."""

    attends = Attends.STEP_BY_STEP
    reads_next_token = True

    @abstractmethod
    def step(self, features: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The next features, and the logits, after `ctx.batch.tokens`. It may change `features`."""

    def token_ids(self) -> Tensor | None:
        """With a reduced vocabulary, the target's id for each column of the logits."""
        return None

    def propose(self, proposal: Proposal) -> Tensor:
        features, drafts = proposal.features, [proposal.last_tokens]
        for index in range(proposal.count):
            features, logits = self.step(features, proposal.step(drafts[-1], index))
            drafts.append(proposal.sample(logits, index, self.token_ids()))
        return torch.stack(drafts[1:], 1)


class LoadedHead(NamedTuple):
    """A draft head with its attention back ends."""

    head: DraftHead
    backend: AttentionBackends
