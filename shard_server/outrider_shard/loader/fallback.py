"""The tiers that run transformers' code: on our layers if it can, and otherwise on its own."""

import gc
import logging
from dataclasses import replace
from functools import partial

import torch

from outrider_runtime.config import Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.memory import check_weights_fit
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.loader.adapters import loading_adapters
from outrider_shard.loader.support import Feature, Kind, check_supported, wanted_features
from outrider_shard.models.model import Network
from outrider_shard.models.source import ModelSource
from outrider_shard.models.transformers import loading
from outrider_shard.models.transformers.layers import PassAdapters
from outrider_shard.models.transformers.loading import TransformersConfig, transformers_errors
from outrider_shard.models.transformers.paged import PagedTransformersModel
from outrider_shard.models.transformers.parallel import ParallelTransformersModel
from outrider_shard.models.transformers.replacing import build_with_our_layers
from outrider_shard.models.transformers.sharding import check_plan
from outrider_shard.models.transformers.unpaged import UnpagedTransformersModel
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import quant_method_for
from outrider_shard.quantization.scheme import bits_of

log = logging.getLogger(__name__)


def check_fallback(
    source: ModelSource, reason: str, wanted: list[Feature]
) -> tuple[TransformersConfig, Kind]:
    """Without weights: the best kind that the model may be. `reason` says why it is not native."""
    checked = loading.read_model_config(source, reason)
    model, kind = checked.meta_model, Kind.PAGED
    if source.config.model.model_tier == Tier.PLAIN:
        kind, reason = Kind.PLAIN, f"--model-tier is {Tier.PLAIN}"
    elif model.config.is_encoder_decoder:
        kind, reason = Kind.PLAIN, f"{reason}; it is an encoder-decoder"
    elif not (model.is_backend_compatible() or type(model).__module__.startswith("transformers.")):
        kind, reason = Kind.PLAIN, f"{reason}; it does not use transformers' attention interface"
    check_supported(kind, wanted, reason)
    if Feature.SHARDS in wanted:
        check_plan(model, source.ranks.tp_size)
    return checked, kind


def load_fallback(
    source: ModelSource, dtype: torch.dtype, reason: str
) -> tuple[Network, Tier, str]:
    """`reason` says why the model is not native. The one returned may say more."""
    config, is_quantized = source.config, bool(source.quantization)
    wanted = wanted_features(config, tp_size=source.ranks.tp_size, is_quantized=is_quantized)
    checked, kind = check_fallback(source, reason, wanted)
    build = BuildContext(
        *(source.ops, dtype, source.device, source.ranks),
        max_positions=checked.positions,
        fp8_cache=source.fp8_cache,
        fast_paths=source.fast_paths,
    )
    like = source.scheme.like if source.scheme else source.online_quantization
    count, bits = checked.meta_model.num_parameters(), bits_of(like) if like else None
    check_weights_fit(count, dtype, source.device, source.ranks.world_size, bits=bits)
    log.info("loading %s on %s in %s", checked.hf_config.model_type, source.device, dtype)
    obstacle = ""
    if kind is Kind.PAGED:
        try:
            return _on_our_layers(source, checked, build, reason), Tier.PAGED, reason
        except UnsupportedError as error:
            obstacle = error.message
        check_supported(Kind.OWN_LAYERS, wanted, f"{reason}; {obstacle}")
        gc.collect()  # the first model's memory

    with phase("loading the weights"), transformers_errors(reason):
        model = loading.build_model(checked, source, dtype)
    if config.model.model_tier != Tier.PLAIN:
        try:
            network = PagedTransformersModel(model, build)
            own_layers = f"; it keeps transformers' own layers, since {obstacle}" * bool(obstacle)
            return network, Tier.PAGED, reason + own_layers
        except UnsupportedError as error:
            if config.model.model_tier:
                raise StartupError(f"--model-tier {Tier.PAGED}: {error.message}") from error
            reason += f"; {error.message}"
    check_supported(Kind.PLAIN, wanted, reason)
    with transformers_errors(reason):
        first_ids = source.first_decoder_ids
        return UnpagedTransformersModel(model, checked.positions, first_ids), Tier.PLAIN, reason


def _on_our_layers(
    source: ModelSource, checked: TransformersConfig, build: BuildContext, reason: str
) -> Network:
    scheme, adapters = source.scheme, PassAdapters()
    build = replace(build, quant_method=quant_method_for(scheme, source.online_quantization))
    checkpoint = source.checkpoint(build.dtype)
    from_tensors = partial(loading.from_tensors, checked, source, build.dtype)
    with phase("loading the weights"), transformers_errors(reason):
        if checkpoint:
            build.quant_method.check(checkpoint)
        model = build_with_our_layers(checked.meta_model, checkpoint, build, adapters, from_tensors)
    if checkpoint and (unused := unused_tensors(checkpoint, scheme)) and source.ranks.tp_rank == 0:
        log.warning("%d stored weights are not used, such as %s", len(unused), min(unused))
    network = ParallelTransformersModel(model, build, adapters)
    with loading_adapters(source, network, build.dtype):
        return network
