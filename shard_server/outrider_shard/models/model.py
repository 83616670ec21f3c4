"""A loaded model of any tier, as the rest of the shard sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.linear_attention import DeltaRuleSpec
from outrider_proto import generate_pb2 as pb
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.attention_backends import AttentionBackends
from outrider_shard.layers.cache_spec import PAGE_TOKENS, Cache
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.stage_input import StageInput
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.vision.loading import Vision


class ModelTraits(NamedTuple):
    vocab_size: int
    max_positions: int
    window: int | None = None
    has_state: bool = False
    rope_switch: pb.RopeSwitch | None = None
    has_own_cache: bool = False  # so pages only count its tokens
    is_encoder_decoder: bool = False
    can_be_captured: bool = True

    @property
    def cache_groups(self) -> list[pb.CacheGroup]:
        kinds = [pb.CacheGroup.KIND_PRIVATE if self.has_own_cache else pb.CacheGroup.KIND_FULL]
        if self.window or self.has_state:
            kinds.append(pb.CacheGroup.KIND_WINDOW if self.window else pb.CacheGroup.KIND_STATE)
        groups = [pb.CacheGroup(kind=kind, page_tokens=PAGE_TOKENS) for kind in kinds]
        groups[-1].window_tokens = self.window or 0
        return groups


class Network(ABC):
    traits: ModelTraits
    caches: Sequence[Cache]
    attention_specs: dict[int, AttentionSpec | DeltaRuleSpec]  # by cache group, if it has layers
    adapters: AdapterStore | None = None
    stage_input: StageInput | None = None

    @abstractmethod
    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> Tensor:
        """The wanted tokens' hidden states, for `head`. Writes what all tokens add to `caches`."""

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """The logits."""

    def release(self, rows: Iterable[int]) -> None:  # noqa: B027
        """For a network that keeps something by row."""


@dataclass(frozen=True)
class LoadedModel:
    decoder: Network
    backend: AttentionBackends
    ranks: ParallelState
    device: torch.device
    dtype: torch.dtype
    tier: str
    tier_reason: str
    fingerprint: str = ""  # of the checkpoint
    quantization: str = ""
    draft_tokens: int = 0  # the most in a pass
    draft: "LoadedModel | None" = None  # without one, drafts come from n-grams
    vision: Vision | None = None
    no_vision_reason: str = ""  # if the checkpoint has a tower

    @property
    def traits(self) -> ModelTraits:
        return self.decoder.traits
