"""From an encoder's folder to a model on its device: a native one, or else transformers'."""

import logging
import math
from typing import TYPE_CHECKING

import torch

from outrider_runtime.config import Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.device.memory import check_weights_fit
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.loader.assembly import assemble
from outrider_shard.loader.native import read_text_config
from outrider_shard.loader.support import Feature, Kind, check_supported, wanted_features
from outrider_shard.models.configs import config_errors
from outrider_shard.models.encoder import Encoder
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.native_encoder import NativeEncoder
from outrider_shard.models.registry import DUAL_ENCODERS, resolve_encoder
from outrider_shard.models.source import ModelSource
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import QuantMethod, quant_method_for
from outrider_shard.quantization.scheme import bits_of
from outrider_shard.weights.readers import RandomWeights

if TYPE_CHECKING:
    from outrider_shard.models.transformers.loading import TransformersConfig

log = logging.getLogger(__name__)


def load_encoder(source: ModelSource, *, has_head: bool) -> LoadedModel:
    """`has_head` is for a sequence classifier. Any other head in the checkpoint is left out."""
    if reason := _why_not_native(source, has_head):
        return _load_fallback(source, has_head, reason)
    return _load_native(source, has_head)


def check_encoder(source: ModelSource, *, has_head: bool) -> None:
    """Raises what `load_encoder` would before it reads a weight."""
    if reason := _why_not_native(source, has_head):
        _check_fallback(source, has_head, reason)


def _why_not_native(source: ModelSource, has_head: bool) -> str | None:
    for feature in (Feature.STAGES, Feature.ADAPTERS):
        if feature.is_given(source.config):
            raise StartupError(f"an encoder cannot have {feature.label} ({feature.flag})")
    if (forced := source.config.model.model_tier) == Tier.PAGED:
        raise StartupError(f"--model-tier {forced}: an encoder has no KV cache to page")
    if forced == Tier.PLAIN:
        return f"--model-tier is {forced}"
    try:
        _build(source, has_head, torch.float32, QuantMethod())
    except UnsupportedError as error:
        if forced:
            raise StartupError(f"--model-tier {forced}: {error.message}") from error
        return error.message
    return None


def _build(
    source: ModelSource, has_head: bool, dtype: torch.dtype, quant_method: QuantMethod
) -> NativeEncoder:
    model_class = resolve_encoder(source.raw_config).load()
    with config_errors(unless=DEVICE_ERRORS):
        if source.raw_config.get("per_layer_config"):
            raise UnsupportedError("config.json sets per_layer_config")
        config, positions = read_text_config(source)
        if window := source.raw_config.get("sliding_window"):
            config.sliding_window = window  # which each version of transformers halves in its way
        build = BuildContext(
            *(source.ops, dtype, source.device, source.ranks, quant_method, positions),
            fast_paths=source.fast_paths,
            invariant=source.config.kernel.deterministic,
        )
        model: NativeEncoder = model_class(config, build)
        if has_head:
            model.classifier = model.make_head(config, build)
    return model


def _native_dtype(source: ModelSource) -> torch.dtype:
    """On a GPU, float16 keeps three more bits of a float32 checkpoint than bfloat16 would."""
    dtype = source.dtype(uses_our_gemms=True)
    is_rounded = source.stored_dtype == "float32" and dtype == torch.bfloat16
    if is_rounded and not source.config.model.dtype:
        return torch.float16 if resolve_encoder(source.raw_config).load().fits_float16 else dtype
    return dtype


def _load_native(source: ModelSource, has_head: bool) -> LoadedModel:
    scheme, online, dtype = source.scheme, source.online_quantization, _native_dtype(source)
    quant_method = quant_method_for(scheme, online)
    model = _build(source, has_head, dtype, quant_method)
    log.info("loading %s on %s in %s", source.raw_config["model_type"], source.device, dtype)
    count = sum(math.prod(one.shape) for _, one in model.named_parameters())
    bits = bits_of(like) if (like := scheme.like if scheme else online) else None
    check_weights_fit(count, dtype, source.device, source.ranks.world_size, bits=bits)
    checkpoint = source.checkpoint(dtype)
    with phase("loading the weights"):
        if checkpoint and source.ranks.world_size == 1:  # it reads the scales of all ranks
            quant_method.check(checkpoint)
        model.load_weights(checkpoint or RandomWeights(source.device, dtype))
    if checkpoint and (unused := unused_tensors(checkpoint, scheme)) and source.ranks.tp_rank == 0:
        log.warning("%d stored weights are not used, such as %s", len(unused), min(unused))
    return assemble(model, source, dtype, Tier.NATIVE, "a native family")


def _check_fallback(source: ModelSource, has_head: bool, reason: str) -> "TransformersConfig":
    from outrider_shard.models.transformers.encoder import read_encoder_config  # it takes seconds

    checked = read_encoder_config(source, reason, has_head=has_head)
    is_quantized = bool(source.quantization)
    wanted = wanted_features(source.config, tp_size=source.ranks.tp_size, is_quantized=is_quantized)
    check_supported(Kind.PLAIN, wanted, reason)
    return checked


def _load_fallback(source: ModelSource, has_head: bool, reason: str) -> LoadedModel:
    from outrider_shard.models.transformers import dual_encoder, encoder, loading

    checked, dtype = _check_fallback(source, has_head, reason), source.dtype(uses_our_gemms=False)
    check_weights_fit(checked.meta_model.num_parameters(), dtype, source.device, 1)
    log.info("loading %s on %s in %s", checked.hf_config.model_type, source.device, dtype)
    with phase("loading the weights"), loading.transformers_errors(reason):
        # A masked language model's checkpoint lacks the pooler, which only a head reads.
        model = loading.build_model(checked, source, dtype, () if has_head else ("pooler.",))
        network: Encoder
        if checked.hf_config.model_type in DUAL_ENCODERS:
            network = dual_encoder.DualEncoder(model, checked.positions)
        else:
            network = encoder.TransformersEncoder(model, checked.positions, has_head=has_head)
    return assemble(network, source, dtype, Tier.PLAIN, reason)
