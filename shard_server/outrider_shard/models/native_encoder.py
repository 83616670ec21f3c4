"""The base of every native encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.encoder.attention import EncoderAttention
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.encoder.head import ClassificationHead, HeadLinear
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.rope_settings import rope_switches
from outrider_shard.models.encoder import Encoder, EncoderInput
from outrider_shard.models.model import ModelTraits


class EncoderLayer(Module, ABC):
    """One block of an encoder."""

    self_attn: EncoderAttention

    @abstractmethod
    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:
        """[tokens, hidden_size], which it may change in place."""


class NativeEncoder(Encoder, Module):
    """Embeddings, layers, any final norm, and for a classifier a head.

    As with a `CausalLM`, constructing reads no checkpoint, and raises `UnsupportedError` for a
    config that transformers' code may serve.
    """

    fits_float16 = False  # whether its activations are known to

    def __init__(
        self, config: Any, layers: Sequence[EncoderLayer], *, hidden_size: int, max_positions: int
    ) -> None:
        check_positive(layers=len(layers), max_positions=max_positions)
        if rope_switches(config):
            raise UnsupportedError("config.json has a RoPE scaling that follows the length")
        self.hidden_size = hidden_size
        self.traits = ModelTraits(config.vocab_size, max_positions)
        self.layers = list(layers)
        self.classifier: ClassificationHead | HeadLinear | None = None
        self._ropes = {rope for layer in layers if (rope := layer.self_attn.cos_sin)}

    @abstractmethod
    def make_head(self, config: Any, build: BuildContext) -> ClassificationHead | HeadLinear:
        """That of the family's class for sequence classification, to be set as `classifier`."""

    @abstractmethod
    def embed(self, batch: EncoderInput) -> Tensor:
        """The first layer's input."""

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def encode(self, batch: EncoderInput) -> Tensor:
        tokens = cast(InputTokens, batch)  # a RoPE that ignores the length reads only `positions`
        ctx = EncoderContext(batch.starts, {rope: rope(tokens) for rope in self._ropes})
        hidden = self.embed(batch)
        for layer in self.layers:
            hidden = layer(hidden, ctx)
        return self.final_norm(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        assert self.classifier, "only a classifier has one"
        return self.classifier(hidden)
