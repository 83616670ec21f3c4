"""What each kind of model supports. Start-up's refusals and the table in docs/models.md are this.

The launcher asks it too, so it imports no torch.
"""

import logging
from collections.abc import Callable, Collection
from enum import Enum
from typing import NamedTuple

from outrider_runtime.config import OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError

log = logging.getLogger(__name__)


class Kind(Enum):
    """What a model is. The values head the columns."""

    NATIVE = "`native`"
    ENCODER_DECODER = "`native` encoder-decoders"
    PAGED = "`transformers-paged`"
    OWN_LAYERS = "paged, on transformers' own layers"
    PLAIN = "`transformers`"


TIER_KINDS = {Tier.NATIVE: Kind.NATIVE, Tier.PAGED: Kind.PAGED, Tier.PLAIN: Kind.PLAIN}

_NOT_NATIVE = (Kind.PAGED, Kind.OWN_LAYERS, Kind.PLAIN)
_NOT_NATIVE_DECODERS = (Kind.ENCODER_DECODER, *_NOT_NATIVE)
_WITHOUT_OUR_LAYERS = (Kind.OWN_LAYERS, Kind.PLAIN)


class _Row(NamedTuple):
    label: str
    lacking: tuple[Kind, ...]
    # The flag is refused where the feature is lacking. Without one, the model is served without it.
    flag: str | None = None
    is_given: Callable[[OutriderConfig], object] = lambda _: False


class Feature(_Row, Enum):
    """A row of the table. Shards come last: a launcher tries again with fewer."""

    BATCHING = _Row("continuous batching", (Kind.PLAIN,))
    PREFIX_CACHING = _Row("prefix caching", (Kind.PLAIN,))
    DRAFTS = _Row("speculative decoding", (Kind.ENCODER_DECODER, Kind.PLAIN))
    IMAGES = _Row("images", _NOT_NATIVE_DECODERS)
    EXPERT_PARALLELISM = _Row(
        "expert parallelism",
        _NOT_NATIVE_DECODERS,
        None,
        lambda config: config.parallel.enable_expert_parallel,
    )
    STAGES = _Row(
        "pipeline parallelism",
        _NOT_NATIVE_DECODERS,
        "--pipeline-parallel-size",
        lambda config: config.parallel.pipeline_parallel_size > 1,
    )
    DETERMINISTIC = _Row(
        "batch invariance",
        _NOT_NATIVE,
        "--deterministic",
        lambda config: config.kernel.deterministic,
    )
    QUANTIZATION = _Row(
        "quantized weights", _WITHOUT_OUR_LAYERS, "--quantize", lambda config: config.model.quantize
    )
    ADAPTERS = _Row(
        "LoRA adapters",
        (Kind.ENCODER_DECODER, *_WITHOUT_OUR_LAYERS),
        "--lora-adapters",
        lambda config: config.lora.has_adapters,
    )
    FP8_CACHE = _Row(
        "an FP8 KV cache",
        (Kind.ENCODER_DECODER, Kind.PLAIN),
        "--kv-cache-dtype",
        lambda config: config.cache.kv_cache_dtype,
    )
    SHARDS = _Row("tensor parallelism", _WITHOUT_OUR_LAYERS, "--num-shard")

    def works_for(self, kind: Kind) -> bool:
        return kind not in self.lacking


def wanted_features(config: OutriderConfig, *, tp_size: int, is_quantized: bool) -> list[Feature]:
    """Those that the flags and the checkpoint ask for."""
    implied = {Feature.SHARDS: tp_size > 1, Feature.QUANTIZATION: is_quantized}
    return [feature for feature in Feature if implied.get(feature, feature.is_given(config))]


def check_supported(kind: Kind, wanted: Collection[Feature], reason: str) -> None:
    """`reason` says why the model is of this kind."""
    for feature in wanted:
        if feature.flag and not feature.works_for(kind):
            refusal = f"{reason}; so it cannot have {feature.label}"
            if feature is Feature.SHARDS:
                raise TooManyShardsError(refusal, 1)
            raise StartupError(f"{refusal} ({feature.flag})")


def warn_of_ignored(kind: Kind, config: OutriderConfig) -> None:
    for feature in Feature:
        if feature.is_given(config) and not feature.works_for(kind):
            log.warning("the model is served without %s, which its tier lacks", feature.label)


def as_markdown() -> str:
    """The table, as the docs have it."""
    rows = [["", *(kind.value for kind in Kind)]]
    for feature in Feature:
        lacking = "refused" if feature.flag else "no"
        label = f"{feature.label} (`{feature.flag}`)" if feature.flag else feature.label
        cells = ("yes" if feature.works_for(kind) else lacking for kind in Kind)
        rows.append([label, *cells])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
