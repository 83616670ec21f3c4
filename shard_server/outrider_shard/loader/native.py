"""The first tier: an architecture of the registry, constructed and then loaded."""

import logging
from dataclasses import replace
from typing import Any

import torch

from outrider_runtime.phases import phase
from outrider_shard.device.errors import DEVICE_ERRORS
from outrider_shard.device.memory import check_weights_fit
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import TooManyShardsError, UnsupportedError
from outrider_shard.layers.cache_spec import (
    AttentionCacheSpec,
    CompressedCacheSpec,
    LatentCacheSpec,
    StateCacheSpec,
)
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rope_settings import apply_rope_scaling, no_rope_to_scale
from outrider_shard.loader.adapters import loading_adapters
from outrider_shard.loader.support import Kind, check_supported, wanted_features
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.configs import config_errors, read_config
from outrider_shard.models.encoder_decoder import EncoderDecoderLM
from outrider_shard.models.registry import HEAD_IN_TEXT_MODEL, PREFIX_LMS, resolve_architecture
from outrider_shard.models.source import ModelSource
from outrider_shard.models.whisper_tokens import read_whisper_tokens
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.methods import QuantMethod, quant_method_for
from outrider_shard.quantization.scheme import bits_of
from outrider_shard.weights.readers import RandomWeights, Weights

_UNSTATED_POSITIONS = 1 << 17  # for a model without attention, which has no limit of its own
_UNSTATED_ENCODER_POSITIONS = 4096  # an input is not chunked

log = logging.getLogger(__name__)


def read_text_config(source: ModelSource) -> tuple[Any, int]:
    """The text model's config with the flags' RoPE scaling, and the length of its context."""
    outer = read_config(source.folder)
    config = outer.get_text_config()
    if hasattr(outer, "tie_word_embeddings") and outer.model_type not in HEAD_IN_TEXT_MODEL:
        config.tie_word_embeddings = outer.tie_word_embeddings
    if outer.model_type in PREFIX_LMS:
        config.use_bidirectional_attention = None
    unstated = _UNSTATED_ENCODER_POSITIONS if outer.is_encoder_decoder else _UNSTATED_POSITIONS
    positions = getattr(config, "max_position_embeddings", unstated)
    return config, apply_rope_scaling(config, source.config.model, positions)


def build_native(
    source: ModelSource, dtype: torch.dtype, quant_method: QuantMethod, min_positions: int = 0
) -> tuple[str, CausalLM]:
    """Its model_type, and the model without weights. `UnsupportedError` if another tier may do."""
    model_class = resolve_architecture(source.raw_config).load()
    with phase("reading the config"), config_errors(unless=DEVICE_ERRORS):
        config, positions = read_text_config(source)
        raw = source.raw_config.get("text_config") or source.raw_config
        overridden = {name for one in (raw.get("per_layer_config") or {}).values() for name in one}
        if unsupported := overridden - model_class.per_layer_settings:
            raise UnsupportedError(f"config.json sets per_layer_config, for {min(unsupported)}")
        build = BuildContext(
            source.ops,
            dtype,
            source.device,
            source.ranks,
            quant_method,
            max(positions, min_positions),
            source.fp8_cache,
            source.fast_paths,
            source.config.kernel.deterministic,
        )
        try:
            model = model_class(config, build)
        except TooManyShardsError:
            # A later layer may have fewer heads still, or be one that this tier cannot serve.
            whole = model_class(config, replace(build, ranks=ParallelState()))
        else:
            flags = source.config.model
            if (flags.rope_scaling or flags.rope_factor) and not build.ropes:
                raise no_rope_to_scale()  # Granite 4's config has a RoPE that no layer may use
            return config.model_type, model
    specs = whole.traits.cache_specs
    heads = min(
        [
            spec.query_heads
            for spec in specs
            if isinstance(spec, AttentionCacheSpec | LatentCacheSpec | CompressedCacheSpec)
        ]
        + [spec.value_heads for spec in specs if isinstance(spec, StateCacheSpec)]
    )
    reason = f"{heads} attention heads cannot be split {source.ranks.tp_size} ways"
    raise TooManyShardsError(reason, heads)


def load_native(
    source: ModelSource, dtype: torch.dtype, min_positions: int = 0, *, with_lm_head: bool = True
) -> CausalLM:
    """Raises `UnsupportedError` before it has read a weight."""
    resolve_architecture(source.raw_config)  # before --quantize is held against the checkpoint
    scheme, online = source.scheme, source.online_quantization
    quant_method = quant_method_for(scheme, online)
    model_type, model = build_native(source, dtype, quant_method, min_positions)
    if isinstance(model, EncoderDecoderLM):
        wanted = wanted_features(source.config, tp_size=1, is_quantized=bool(scheme))
        check_supported(Kind.ENCODER_DECODER, wanted, "the model is an encoder-decoder")
        model.encoder_info.decoder_start_ids.extend(source.first_decoder_ids or [0])
        if model_type == "whisper":
            tokens = read_whisper_tokens(source.folder, source.raw_config, model.traits.vocab_size)
            model.traits = model.traits._replace(whisper_tokens=tokens)
    if not with_lm_head:
        model.lm_head = None
    log.info("loading %s on %s in %s", model_type, source.device, dtype)
    checkpoint = source.checkpoint(dtype)
    weights = checkpoint or RandomWeights(source.device, dtype)
    text_config = source.raw_config.get("text_config") or source.raw_config
    if not text_config.get("num_nextn_predict_layers") and _has_more_layers(weights, model):
        count = len(model.layer_names)
        log.warning("the checkpoint has more layers than the %d in config.json", count)
    bits = bits_of(like) if (like := scheme.like if scheme else online) else None
    check_weights_fit(model.weight_count, dtype, source.device, source.ranks.world_size, bits=bits)
    with phase("loading the weights"), loading_adapters(source, model, dtype):
        if checkpoint and source.ranks.world_size == 1:  # it reads the scales of all ranks
            quant_method.check(checkpoint)
        model.load_weights(weights)
    if checkpoint and (unused := unused_tensors(checkpoint, scheme)) and source.ranks.tp_rank == 0:
        log.warning("%d stored weights are not used, such as %s", len(unused), min(unused))
    return model


def _has_more_layers(weights: Weights, model: CausalLM) -> bool:
    prefix = model.layer_names[0].removesuffix("0")
    names = (name.removeprefix(prefix) for name, _ in model.layers[-1].named_parameters())
    after_last = f"{prefix}{len(model.layer_names)}"
    return any(f"{after_last}.{name.partition('.')[2]}" in weights for name in names)
