"""A loaded model of any tier, as the rest of the shard sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.attention_backends import AttentionBackends
from outrider_shard.layers.cache_spec import (
    CacheSpec,
    LayerCache,
    PrivateCacheSpec,
    StateCacheSpec,
    describe_group,
    group_specs,
)
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.stage_input import StageInput
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.pooling.pooler import Pooler
from outrider_shard.models.vision.loading import Vision
from outrider_shard.models.whisper_tokens import WhisperTokenIds

if TYPE_CHECKING:
    from outrider_shard.models.drafters.base import LoadedHead


class ModelTraits(NamedTuple):
    """What the runner and the router must know of a whole model."""

    vocab_size: int
    max_positions: int
    cache_specs: Sequence[CacheSpec] = ()  # of the whole model's layers, on every pipeline stage
    rope_switch: pb.RopeSwitch | None = None
    is_encoder_decoder: bool = False
    can_be_captured: bool = True
    is_draft: bool = False  # so all its layers use the page table of the target's group 0
    encoder: pb.EncoderInfo | None = None  # of an encoder-decoder with a cross-attention group
    whisper_tokens: WhisperTokenIds | None = None
    # These are known of native models only.
    has_experts: bool = False
    hidden_size: int | None = None

    @property
    def cache_groups(self) -> list[pb.CacheGroup]:
        return [describe_group(spec) for spec in group_specs(self.cache_specs)]

    @property
    def cache_group_ids(self) -> dict[CacheSpec, int]:
        """The group whose page table each spec's layers use."""
        specs = enumerate(group_specs(self.cache_specs))
        return {spec: 0 if self.is_draft else group for group, spec in specs if spec}

    def max_encoder_tokens(self, max_row_tokens: int) -> int:
        """The longest output of an encoder-decoder's encoder, or 0."""
        return 0 if self.encoder is None else self.encoder.audio_tokens or max_row_tokens

    @property
    def rows_hold_one_text(self) -> bool:
        """False if a row's prompt is an encoder's input, as on transformers' own code."""
        return self.encoder is not None or not self.is_encoder_decoder

    @property
    def has_own_cache(self) -> bool:
        return any(isinstance(spec, PrivateCacheSpec) for spec in self.cache_specs)

    @property
    def has_states(self) -> bool:
        return any(isinstance(spec, StateCacheSpec) for spec in self.cache_specs)


class ModelOutput(NamedTuple):
    """The result of a forward pass."""

    hidden: Tensor  # of the wanted tokens, for `Network.head`
    aux_hidden: Sequence[Tensor] = ()  # of all tokens, at each of `CausalLM.aux_layers`


class Network(ABC):
    """The forward pass of a model of any tier."""

    traits: ModelTraits
    caches: Sequence[LayerCache]  # of this stage's layers
    adapters: AdapterStore | None = None
    stage_input: StageInput | None = None

    @abstractmethod
    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        """Writes what the tokens add to `caches`."""

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """The logits."""

    def release(self, rows: Iterable[int]) -> None:  # noqa: B027
        """For a network that keeps something by row."""


@dataclass(frozen=True)
class LoadedModel:
    """A network with its attention back ends, its drafter and its vision tower."""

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
    draft: "LoadedModel | None" = None
    draft_head: "LoadedHead | None" = None  # with neither, drafts come from n-grams
    fixed_acceptance_length: float | None = None  # for benchmarks: the mean tokens a pass
    vision: Vision | None = None
    no_vision_reason: str = ""  # if the checkpoint has a tower
    pooler: Pooler | None = None  # with one, the model generates nothing

    @property
    def traits(self) -> ModelTraits:
        return self.decoder.traits

    @property
    def drafter_name(self) -> str:
        """As /info reports it. Empty if nothing drafts."""
        if self.draft_head:
            return self.draft_head.head.kind
        return "draft-model" if self.draft else "ngram" if self.draft_tokens else ""
