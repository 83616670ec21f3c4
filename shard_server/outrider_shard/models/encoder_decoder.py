"""The base of the native encoder-decoders."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.cross_attention import CrossAttention
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.model import ModelOutput


class EncoderBatch(NamedTuple):
    """The whole inputs of one pass of the encoder: token ids or clips."""

    lengths: npt.NDArray[np.int64]  # the tokens that the encoder gives for each
    starts: Tensor  # [inputs + 1]: the running sum of those, on the device
    token_ids: Tensor | None = None  # [all tokens], one input after another
    positions: Tensor | None = None  # of those, from 0 in each input
    samples: Tensor | None = None  # [clips, audio_samples] in float32, from -1 to 1, zero-padded


class EncoderDecoderLM(CausalLM):
    """A decoder whose layers have a `CrossAttention`, and an encoder whose output those cache.

    An architecture gives `make_layer` for the decoder, and `encode`. A row holds only the decoder's
    tokens.
    """

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        *,
        audio_samples: int = 0,
        audio_tokens: int = 0,
        **decoder: Any,
    ) -> None:
        """A speech model makes `audio_tokens` of a clip. The rest is as for `CausalLM`."""
        super().__init__(config, build, **decoder)
        self.encoder_info = pb.EncoderInfo(audio_samples=audio_samples, audio_tokens=audio_tokens)
        self.traits = self.traits._replace(is_encoder_decoder=True, encoder=self.encoder_info)

    @abstractmethod
    def encode(self, inputs: EncoderBatch) -> Tensor:
        """[all tokens, hidden_size], after the encoder's final norm. It is never captured."""

    def write_cross_kv(self, inputs: EncoderBatch, slots: Tensor, caches: Sequence[Tensor]) -> None:
        """Runs the encoder. `slots` has each of its tokens' place in the cross-attention caches."""
        encoded = Normed(self.encode(inputs), None)
        layers = (one for layer in self.layers for one in layer.caching_layers)
        for layer, cache in zip(layers, caches, strict=True):
            if isinstance(layer, CrossAttention):
                layer.write_kv(encoded, slots, cache)

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        """Cross-attention is planned for all tokens, so the last layer cannot drop any."""
        output = super().__call__(batch._replace(output_indices=None), caches)
        wanted = batch.output_indices
        return output if wanted is None else ModelOutput(output.hidden[wanted])
