"""How a model pools. The launcher reads this too, so it imports no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb

# sentence-transformers' names, and the keys that older files have. Results join in this order.
MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Dense(NamedTuple):
    """A linear layer, with its weights in a folder of its own."""

    path: str
    in_features: int
    out_features: int
    bias: bool
    activation: str  # a class of `torch.nn`
    has_residual: bool = False


class LayerNorm(NamedTuple):
    """With its weights in a folder of its own."""

    path: str


class Normalize(NamedTuple):
    """To length 1."""


class Truncate(NamedTuple):
    """Keeps the first values."""

    size: int


class ClassifierHead(NamedTuple):
    """That of a `...ForSequenceClassification` checkpoint."""


class LogitScore(NamedTuple):
    """The LM head's logit for one token, less that for another."""

    true_token_id: int
    false_token_id: int | None


Stage = Dense | LayerNorm | Normalize | Truncate | ClassifierHead | LogitScore


@dataclass
class PoolingConfig:
    """What the folder says. `info` still lacks what only the loaded model can tell."""

    info: pb.PoolingInfo
    stages: list[Stage] = field(default_factory=list)  # after the tokens are pooled

    def has(self, kind: type[Stage]) -> bool:
        return any(isinstance(stage, kind) for stage in self.stages)
