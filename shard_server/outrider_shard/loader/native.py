"""The first tier: a native family, on the one decoder."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_runtime.phases import phase
from outrider_shard.device.memory import check_weights_fit
from outrider_shard.errors import TooManyShardsError, UnsupportedError
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.rotary import Rotary, load_rotary
from outrider_shard.lora.loading import loading_adapters
from outrider_shard.models.configs import blaming_the_config, read_config
from outrider_shard.models.decoder import Decoder
from outrider_shard.models.families import family_of
from outrider_shard.models.rope_settings import rescale, switches
from outrider_shard.models.source import Source
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.quantization.formats import unused_tensors
from outrider_shard.quantization.matrices import Matrices
from outrider_shard.quantization.scheme import bits_of
from outrider_shard.weights.readers import RandomWeights

log = logging.getLogger(__name__)


class NativeConfig(NamedTuple):
    """All that follows from a native model's config."""

    model_type: str
    spec: DecoderSpec
    rotaries: dict[str, Rotary]
    rope_switch: pb.RopeSwitch | None


def describe_native(source: Source, least_positions: int = 0) -> NativeConfig:
    """It needs no weights. Raises `UnsupportedError` if another tier may do."""
    with phase("reading the config"), blaming_the_config():
        hf_config, spec = _describe(source, least_positions)
        keys = {layer.rope for layer in spec.layers if layer.rope is not None}
        rotaries = {key: load_rotary(hf_config, key, spec, source.device) for key in sorted(keys)}
        if len(found := switches(hf_config)) > 1:
            raise UnsupportedError("config.json has two RoPE scalings that follow the length")
    if (stages := source.ranks.pp_size) > len(spec.layers):
        raise StartupError(
            f"{len(spec.layers)} layers cannot be split into {stages} stages; "
            "lower --pipeline-parallel-size"
        )
    heads = min(spec.query_heads, spec.linear.value_heads if spec.linear else spec.query_heads)
    if (shards := source.ranks.tp_size) > heads:
        raise TooManyShardsError(f"{heads} attention heads cannot be split {shards} ways", heads)
    return NativeConfig(hf_config.model_type, spec, rotaries, next(iter(found), None))


def load_native(source: Source, dtype: torch.dtype, least_positions: int = 0) -> Decoder:
    """Raises `UnsupportedError` before it has read a weight."""
    model_type, spec, rotaries, rope_switch = describe_native(source, least_positions)
    log.info("loading %s on %s in %s", model_type, source.device, dtype)
    checkpoint = source.checkpoint(dtype)
    weights = checkpoint or RandomWeights(source.device, dtype)
    if f"{spec.names.layers}.{len(spec.layers)}.{spec.names.mlp_norm}.weight" in weights:
        log.warning("the checkpoint has more layers than the %d in config.json", len(spec.layers))
    scheme, rounding = source.scheme, source.rounding
    bits = bits_of(like) if (like := scheme.like if scheme else rounding) else None
    check_weights_fit(
        spec.least_weight_count, dtype, source.device, source.ranks.world_size, bits=bits
    )
    with phase("loading the weights"), loading_adapters(source, spec, dtype) as adapters:
        matrices, sites = Matrices(weights, scheme, rounding), adapters.sites if adapters else None
        loader = Loader(spec, matrices, source.ranks, source.ops, sites, source.fp8_cache)
        decoder = Decoder(loader, rotaries, rope_switch, adapters)
    if checkpoint and (unused := unused_tensors(checkpoint, scheme)) and source.ranks.tp_rank == 0:
        log.warning("%d stored weights are not used, such as %s", len(unused), min(unused))
    return decoder


def _describe(source: Source, least_positions: int) -> tuple[Any, DecoderSpec]:
    family = family_of(source.raw_config)
    outer = read_config(source.folder)
    hf_config = outer.get_text_config()
    raw = source.raw_config.get("text_config") or source.raw_config
    if raw.get("per_layer_config"):
        raise UnsupportedError("config.json sets per_layer_config")
    spec = replace(family(hf_config), tied_head=outer.tie_word_embeddings)

    positions = rescale(hf_config, source.config, spec.max_positions)
    if positions < least_positions and spec.names.position_embedding:
        raise StartupError(f"it has fewer positions than the model's {least_positions}")
    spec = replace(spec, max_positions=max(positions, least_positions))
    if spec.window and spec.window >= spec.max_positions:
        spec = replace(spec, window=None)
    return hf_config, spec
