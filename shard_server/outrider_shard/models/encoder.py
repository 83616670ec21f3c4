"""A pooling encoder of any tier, as the rest of the shard sees it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.model import ModelOutput, Network


class EncoderInput(NamedTuple):
    """Whole sequences, one after another. In a graph, zeros pad them, with any result."""

    ids: Tensor  # [tokens], int64, as are the next two
    positions: Tensor  # from 0 in each sequence
    token_types: Tensor
    starts: Tensor  # [sequences + 1]; in a graph the last entry is repeated
    images: Mapping[int, pb.Media] = MappingProxyType({})  # as in `pb.Sequences`


class Encoder(Network):
    """A network in which tokens see each other both ways, so that it keeps nothing of a sequence.

    Its `traits.max_positions` is the longest sequence. Only a classifier has a working `head`,
    which takes one pooled state for each sequence and gives [sequences, labels].
    """

    caches = ()
    hidden_size: int
    token_types = 0  # how many it has embeddings for
    head_pooling = "cls"  # what `head` takes: "cls", "mean" or "lasttoken"
    required_token_id: int | None = None  # `encode` fails on a sequence without it
    padded_tokens = 0  # as in `pb.PoolingInfo`
    vision_info: pb.VisionInfo | None = None  # if it embeds images too; it then pools by itself

    @abstractmethod
    def encode(self, batch: EncoderInput) -> Tensor:
        """[tokens, hidden_size]: what transformers calls the last hidden state."""

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        raise TypeError("an encoder has no rows")
